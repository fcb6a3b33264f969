"""Linear layers that share an input, as one GEMM.

They stay separate modules, whose parameters lie end to end in one tensor. Each call looks whether they still do, so
whatever a user does to them can cost speed, but not correctness.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

import wootz
from wootz.ops.weights import prefetchable

GATES = {"silu": wootz.silu_and_mul, "gelu": wootz.gelu_and_mul, "gelu_tanh": wootz.gelu_tanh_and_mul}


def _part_storages(layer: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """Gives each tensor a storage of its own, over the same memory. Savers keep only one tensor of each storage."""
    for name in (f"{prefix}weight", f"{prefix}bias"):
        tensor = state.get(name)
        if type(tensor) is Tensor and not tensor.is_meta and tensor.nbytes < tensor.untyped_storage().nbytes():
            state[name] = from_dlpack(tensor)


def join(layers: Sequence[nn.Module]) -> None:
    for layer in layers:
        if _part_storages not in layer._state_dict_hooks.values():
            layer.register_state_dict_post_hook(_part_storages)
    for role in ("weight", "bias"):
        parameters = [getattr(layer, role) for layer in layers]
        if any(type(p) is not nn.Parameter for p in parameters) or len({(p.dtype, p.device) for p in parameters}) > 1:
            continue
        if len(set(parameters)) == len(parameters) and _whole(parameters) is None:
            parts = torch.cat([p.data for p in parameters]).split([len(p) for p in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.data = part


def _whole(parts: Sequence[Tensor]) -> Tensor | None:
    first, rows = parts[0], 0
    end = first.data_ptr()
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous():
            return None
        end, rows = end + part.nbytes, rows + part.shape[0]
    storage = first.untyped_storage()
    return (
        first.as_strided((rows, *first.shape[1:]), first.stride())
        if end <= storage.data_ptr() + storage.nbytes()
        else None
    )


def _project(x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str | None) -> Tensor:
    y: Tensor
    weight, bias = _whole(weights), _whole(biases) if biases else None
    if weight is not None and (bias is not None or not biases):
        y = wootz.linear(x, prefetchable(weight, bool(activation)), bias=bias, activation=activation)
    else:
        y = torch.cat([wootz.linear(x, w, bias=biases[i] if biases else None) for i, w in enumerate(weights)], -1)
        y = GATES[activation](y) if activation else y
    return y


# A compiler's tensors have no addresses.
_opaque_project = torch.library.custom_op("wootz_transformers::project", _project, mutates_args=())
_opaque_project.register_fake(
    lambda x, weights, _, gate: x.new_empty((*x.shape[:-1], sum(w.shape[0] for w in weights) // (2 if gate else 1)))
)


def project(x: Tensor, layers: Sequence[Any], activation: str | None = None) -> Tensor:
    """Their results side by side, or activation(the first half of those) * the second."""
    weights, biases = [own.weight for own in layers], [own.bias for own in layers if own.bias is not None]
    y: Tensor = (_opaque_project if torch.compiler.is_compiling() else _project)(x, weights, biases, activation)
    return y
