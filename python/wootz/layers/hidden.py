"""The hidden states, which each block of a layer reads through a norm and then adds to."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from wootz.formats.quantize import Quantizer
from wootz.ops.collective import Reduction
from wootz.ops.norm import Norm, rms_norm
from wootz.ranks.peers import Peers

Addend = Callable[..., Any]  # An op that has still to run. It takes `residual=` and `out=`, or `reduce=`, as `linear`.


class Hidden:
    """An addition is put off until the next read, if that can share its launch: an all-reduce, or a norm of its own.

    Attributes:
        layer_inputs: [tokens, layers, width], for a model that gives each layer an embedding.
    """

    layer_inputs: Tensor

    def __init__(self, states: Tensor, peers: Peers | None) -> None:
        self._states, self.peers = states, peers
        self._pending: tuple[Addend, Norm | None, Tensor | None] | None = None

    def add(self, addend: Addend, norm: Norm | None = None, scale: Tensor | None = None) -> None:
        """With `norm`, the addend goes through that first, and the sum may be multiplied by `scale`."""
        if self.peers or norm:
            self._pending = addend, norm, scale
        else:
            addend(residual=self._states, out=self._states)

    def total(self, addend: Addend) -> Tensor:
        """Its own result, over all the ranks."""
        result: Tensor = addend(reduce=Reduction(self.peers)) if self.peers else addend()
        return result

    def read(self, norm: Norm | None = None, quantizer: Quantizer | None = None) -> tuple[Any, Norm | None]:
        """The input of an op, and the norm if that op has still to apply it."""
        if self._pending is None:
            return self._states, norm
        (addend, own, scale), self._pending = self._pending, None
        if own is None:
            assert self.peers
            return addend(reduce=Reduction(self.peers, self._states, norm, quantizer)), None
        result = rms_norm(
            self.total(addend), *(norm or own), residual=self._states, x_weight=own.weight, residual_scale=scale,
            quantize=norm and quantizer,
        )  # fmt: skip
        return result if norm else self._states, None

    def normalized(self, norm: Norm) -> Tensor:
        states, undone = self.read(norm)
        result: Tensor = rms_norm(states, *undone) if undone else states
        return result

    def settled(self) -> Tensor:
        self.read()
        return self._states
