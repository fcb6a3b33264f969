"""Quantises the weights of a model that is in memory, as the runner does those of a checkpoint."""

import collections
import re
from typing import Any

import torch
from transformers import PreTrainedModel

from wootz.checkpoint.tensors import HeldTensors
from wootz.checkpoint.weights import WeightReader
from wootz.formats import BY_NAME
from wootz.formats.lossless import LOSSLESS
from wootz.integrations.transformers.attention import has_kernels
from wootz.integrations.transformers.places import Place, ancestors, places

# The layers that the runner keeps too: routers, the gates of the delta rule, and MLA's expansion.
_SENSITIVE = re.compile(r"\.(router|gate|shared_expert_gate|in_proj_(a|b|ba)|kv_b_proj)(\.|$)")


def _weights(place: Place) -> dict[str, Any]:
    return {f"{name}.{role}": own for name, module in place.modules.items() for role, own in module.named_parameters()}


def _chosen(model: Any) -> list[Place]:
    """Those in the decoder's stack of layers, unless an adapter wraps them or their weights are tied."""
    decoder = own if isinstance(own := model.get_decoder(), PreTrainedModel) else model
    within = set(decoder.modules())
    uses = collections.Counter(id(own) for _, own in model.named_parameters(remove_duplicate=False))

    def is_chosen(place: Place) -> bool:
        weights, around = _weights(place), ancestors(model, next(iter(place.modules)))
        kinds = {(own.dtype, own.device) for own in weights.values()}
        return (
            any(isinstance(own, torch.nn.ModuleList) and own in within for own in around)
            and not any("base_layer" in own._modules for own in around)
            and not any(_SENSITIVE.search(name) or uses[id(own)] > 1 for name, own in weights.items())
            and len(kinds) == 1
            and has_kernels(*kinds.pop())
        )

    return list(filter(is_chosen, places(model)))


def _check(chosen: list[Place], format: str) -> None:
    if not chosen:
        raise ValueError(
            "patch: quantize is given, but no layer can be packed. Expected linear layers or experts that are not yet "
            "quantised, hooked or offloaded, in bfloat16, float16 or, on the CPU, float32"
        )
    for name, weight in (pair for place in chosen for pair in _weights(place).items()):
        if format in LOSSLESS.names and weight.dtype != torch.bfloat16:
            raise ValueError(f"patch: {name} has dtype {weight.dtype}, expected torch.bfloat16 for {format!r}")
        if weight.numel() and not all(bound.isfinite() for bound in torch.aminmax(weight)):
            raise ValueError(f"patch: {name} holds NaN or infinity, which cannot be quantised")


def _pack(model: Any, place: Place, format: str, activations: str) -> None:
    def stored(name: str) -> str:
        return f"{name}.experts" if place.gate else name  # By that, a stack of experts is known.

    held = HeldTensors(interleaved=bool(place.gate and place.gate.interleaved))
    for name, weight in _weights(place).items():
        module, _, role = name.rpartition(".")
        held.add(f"{stored(module)}.{role}", weight.data.t() if place.transposed else weight.data)
    reader = WeightReader(held, weight.device, weight.dtype, format, activations=activations)
    (packed := place.empty()).take(place.weights(reader, stored).read(), weight.dtype)
    place.install(model, packed)


@torch.no_grad()
def pack_weights(model: Any, format: str, activations: str) -> None:
    """Checks all of them first. Each is freed as soon as it has been packed."""
    if format not in BY_NAME:
        raise ValueError(f"patch: quantize is {format!r}, expected one of {', '.join(BY_NAME)}")
    _check(chosen := _chosen(model), format)
    while chosen:
        _pack(model, chosen.pop(), format, activations)
