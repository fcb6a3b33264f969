"""What a forward pass needs besides weights. The engine owns all of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from wootz.ops.attention import UNPLANNED_REQUESTS, attention_plan


class CacheSpec(NamedTuple):
    """What a layer keeps of each token, on one rank."""

    shapes: tuple[tuple[int, ...], ...]  # Each has a tensor [pages, page_size, *shape], whose last dimension is dense.
    window: int | None = None  # Tokens that lie further back are never read.


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokens:
    """One entry for each."""

    positions: Tensor
    slots: Tensor
    adapters: Tensor | None = None  # Unless none has one.
    padding: Tensor | None = None  # Those that only fill a captured graph's batch.


@dataclass(frozen=True, kw_only=True, eq=False)
class Requests:
    """Those that one call of attention takes."""

    page_table: Tensor
    kv_lens: Tensor
    q_starts: Tensor | None = None  # Absent when each request has one token.
    max_q_len: int = 1
    keys: int | None = None  # The sum of `kv_lens`, where the host knows it.

    def plan(self, window: int | None) -> Tensor | None:
        """For all the layers of that window, if they gain from one."""
        many = len(self.kv_lens) > UNPLANNED_REQUESTS
        return attention_plan(self.kv_lens, q_starts=self.q_starts, window=window) if many else None


Cache = tuple[Tensor, ...]  # As a `CacheSpec` says, in any strides.
Attend = Callable[[Tensor, Cache, Requests, Tensor | None, Tensor], object]  # Takes q, cache, requests, plan and out.


class Step(Protocol):
    """Layers ask by their index, because each may have a page table and slots of its own."""

    @property
    def cos_sin(self) -> Tensor: ...

    def tokens(self, layer: int) -> Tokens: ...

    def cache(self, layer: int) -> Cache: ...

    def attend(self, layer: int, kernel: Attend, q: Tensor, out: Tensor) -> None:
        """Calls `kernel` on the rows of all the requests, at once or in groups. It may do so between two graphs."""

    def own_attention(self, layer: int) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """Where the engine writes the cache and attends by itself, its function of q, k and v."""
