"""The hidden states, which each half of a layer reads through a norm and then adds to."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from wootz.formats.quantize import Quantizer
from wootz.ops.collective import Reduction
from wootz.ops.norm import Norm, rms_norm
from wootz.ranks.peers import Peers


class Hidden:
    """On several ranks an addition is put off until the next read, whose norm and quantiser join its all-reduce."""

    def __init__(self, states: Tensor, peers: Peers | None) -> None:
        self._states, self._peers = states, peers
        self._pending: Callable[..., Any] | None = None

    def add(self, op: Callable[..., Any]) -> None:
        """`op` takes either `residual=` and `out=`, or `reduce=`, as `linear` does."""
        if self._peers:
            self._pending = op
        else:
            op(residual=self._states, out=self._states)

    def read(self, norm: Norm | None = None, quantizer: Quantizer | None = None) -> tuple[Any, Norm | None]:
        """The input of an op, and the norm if that op has still to apply it."""
        op, self._pending = self._pending, None
        if op is None or self._peers is None:
            return self._states, norm
        return op(reduce=Reduction(self._peers, self._states, norm, quantizer)), None

    def normalized(self, norm: Norm) -> Tensor:
        states, undone = self.read(norm)
        result: Tensor = rms_norm(states, *undone) if undone else states
        return result

    def settled(self) -> Tensor:
        self.read()
        return self._states
