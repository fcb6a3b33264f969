"""Modules whose weights stay packed."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

import wootz
from wootz.layers.projection import Projection

T = TypeVar("T")


class Packed(nn.Module, Generic[T]):
    """Keeps a packed object's tensors as buffers, which follow `to`. Their layout is private, so they are not saved."""

    def hold(self, tensors: Sequence[Tensor | None]) -> None:
        for index, tensor in enumerate(tensors):
            self.register_buffer(f"packed{index}", tensor, persistent=False)
        self._count = len(tensors)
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
        if self._buffers:
            self._built = self._from_buffers()
        return self


class PackedLinear(Packed[Projection]):
    """One layer, or several that share an input."""

    def take(self, projection: Projection) -> None:
        self._layout = [(w.spec, len(w.tensors)) for w in projection.weights]
        self.hold([projection.bias, *(tensor for w in projection.weights for tensor in w.tensors)])

    def rebuild(self, tensors: Sequence[Any]) -> Projection:
        weights, at = [], 1
        for spec, count in self._layout:
            weights.append(wootz.PackedWeight(tuple(tensors[at : at + count]), spec))
            at += count
        return Projection(tuple(weights), tensors[0])

    def forward(self, x: Tensor, gated: bool = False) -> Any:
        return self.packed.gated(x, None, None) if gated else self.packed(x)


class Columns(nn.Module):
    """Stands in for one layer of a `PackedLinear`, for code that still calls that alone."""

    def __init__(self, whole: PackedLinear, start: int, end: int) -> None:
        super().__init__()
        self._whole, self.start, self.end = (whole,), start, end  # It is no child of this module.

    def forward(self, x: Tensor) -> Any:
        return self._whole[0](x)[..., self.start : self.end]


class PackedMoe(Packed[wootz.PackedExperts]):
    def take(self, experts: wootz.PackedExperts) -> None:
        self._spec = experts.spec
        self.hold(experts.tensors)

    def rebuild(self, tensors: Sequence[Any]) -> wootz.PackedExperts:
        return wootz.PackedExperts(tuple(tensors), self._spec)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        return wootz.moe(hidden_states, self.packed, top_k_weights.float(), top_k_index)
