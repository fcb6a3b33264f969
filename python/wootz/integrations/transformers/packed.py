"""Modules whose weights stay packed."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

import wootz
from wootz.layers.projection import Projection

T = TypeVar("T")


class StandIn(nn.Module):
    """For a module with float parameters. Those are in its state dict, dequantised, so that no saver loses them."""

    def floats(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self.floats().items():  # A GPU may have no room for all of them.
            destination[prefix + name] = tensor.to("cpu", copy=True).contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if any(name.startswith(prefix) for name in state_dict):
            others[-1].append(f"{prefix[:-1]} is packed, expected weights to be loaded before they are packed")


class Packed(StandIn, Generic[T]):
    """Keeps a packed object's tensors as buffers, which follow `to`. Their layout is private, so they are not saved."""

    _count = 0

    def hold(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> None:
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"packed{index}", tensor, persistent=False)
        self._count, self._dtype = len(tensors), dtype
        self._built = self._from_buffers()

    def rebuild(self, tensors: Sequence[Any]) -> T:
        raise NotImplementedError

    @property
    def packed(self) -> T:
        """A compiler must meet the tensors as buffers, or its graphs would copy them for each replay."""
        return self._from_buffers() if torch.compiler.is_compiling() else self._built

    def _from_buffers(self) -> T:
        return self.rebuild([getattr(self, f"packed{index}") for index in range(self._count)])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self._count:
            self._built, self._dtype = self._from_buffers(), fn(torch.empty(0, dtype=self._dtype)).dtype
        return self


class PackedLinear(Packed[Projection]):
    """One layer, which may have had its weight `transposed`, or several that `Columns` stand in for."""

    def __init__(self, transposed: bool = False, fused: bool = False) -> None:
        super().__init__()
        self.transposed, self.fused = transposed, fused

    def take(self, projection: Projection, dtype: torch.dtype) -> None:
        self._layout = [(w.spec, len(w.tensors)) for w in projection.weights]
        self.hold([projection.bias, *(tensor for w in projection.weights for tensor in w.tensors)], dtype)

    def rebuild(self, tensors: Sequence[Any]) -> Projection:
        weights, at = [], 1
        for spec, count in self._layout:
            weights.append(wootz.PackedWeight(tuple(tensors[at : at + count]), spec))
            at += count
        return Projection(tuple(weights), tensors[0])

    def forward(self, x: Tensor, activation: str | None = None) -> Any:
        return self.packed.gated(x, None, None, activation=activation) if activation else self.packed(x)

    def rows(self, which: slice) -> dict[str, Tensor]:
        if not self._count:  # It is still to be loaded.
            return {}
        weight, bias = torch.cat([w.dequantize(dtype=self._dtype) for w in self.packed.weights]), self.packed.bias
        return {"weight": weight.T if self.transposed else weight[which]} | (
            {} if bias is None else {"bias": bias[which]}
        )

    def floats(self) -> dict[str, Tensor]:
        return {} if self.fused else self.rows(slice(None))


class Columns(StandIn):
    """Stands in for one layer of a `PackedLinear`, for code that still calls that alone."""

    def __init__(self, whole: PackedLinear, start: int, end: int) -> None:
        super().__init__()
        self._whole, self.start, self.end = (whole,), start, end  # It is no child of this module.

    def forward(self, x: Tensor) -> Any:
        return self._whole[0](x)[..., self.start : self.end]

    def floats(self) -> dict[str, Tensor]:
        return self._whole[0].rows(slice(self.start, self.end))


class Gate(NamedTuple):
    """What a layer of experts does between its two projections."""

    options: dict[str, Any]  # Of `moe`.
    interleaved: bool = False  # Whether it has biases, gates and values in turn, and weights as [experts, K, N].

    def parameters(self, gate_up: Tensor, down: Tensor, *biases: Any) -> dict[str, Tensor]:
        """As transformers has them, from those that `pack_experts` takes."""
        if not self.interleaved:
            return {"gate_up_proj": gate_up, "down_proj": down}
        gate_up, bias = (torch.stack(own.chunk(2, 1), 2).flatten(1, 2) for own in (gate_up, biases[0]))
        return {
            "gate_up_proj": gate_up.mT,
            "gate_up_proj_bias": bias,
            "down_proj": down.mT,
            "down_proj_bias": biases[1],
        }


class PackedMoe(Packed[wootz.PackedExperts]):
    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self.gate = gate

    def take(self, experts: wootz.PackedExperts, dtype: torch.dtype) -> None:
        self._spec = experts.spec
        self.hold(experts.tensors, dtype)

    def rebuild(self, tensors: Sequence[Any]) -> wootz.PackedExperts:
        return wootz.PackedExperts(tuple(tensors), self._spec)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        return wootz.moe(hidden_states, self.packed, top_k_weights.float(), top_k_index, **self.gate.options)

    def floats(self) -> dict[str, Tensor]:
        if not self._count:
            return {}
        gate_up, down = (own.dequantize(dtype=self._dtype) for own in (self.packed.gate_up, self.packed.down))
        return self.gate.parameters(gate_up, down, *self.packed.biases)
