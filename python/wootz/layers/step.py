"""What a forward pass needs besides weights. The engine owns all of it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


class CacheSpec(NamedTuple):
    """What a layer keeps of each token, on one rank."""

    shapes: tuple[tuple[int, ...], ...]  # Each has a tensor [pages, page_size, *shape], whose last dimension is dense.
    window: int | None = None  # Tokens that lie further back are never read.


@dataclass(frozen=True)
class Batch:
    positions: Tensor
    slots: Tensor
    page_table: Tensor
    kv_lens: Tensor
    q_starts: Tensor | None = None  # Absent when each request has one token.
    max_q_len: int = 1
    keys: int | None = None  # The sum of `kv_lens`, where the host knows it.
    adapters: Tensor | None = None  # Each token's, unless none has one.


class Step(Protocol):
    """Layers ask by their index, because each may have a page table and slots of its own."""

    @property
    def cos_sin(self) -> Tensor: ...

    def batch(self, layer: int) -> Batch: ...

    def cache(self, layer: int) -> tuple[Tensor, ...]:
        """As its `CacheSpec` says, in any strides."""

    def plan(self, layer: int) -> Tensor | None:
        """An `attention_plan` for its batch and window, if the batch gains from one."""
