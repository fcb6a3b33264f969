"""What a forward pass needs besides weights. The engine owns all of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from wootz.checkpoint.rope import Rope
from wootz.ops.attention import UNPLANNED_REQUESTS, attention_plan


class CacheSpec(NamedTuple):
    """What a layer keeps of each token, on one rank."""

    shapes: tuple[tuple[int, ...], ...]  # Each has a tensor [pages, page_size, *shape], whose last dimension is dense.
    window: int | None = None  # Tokens that lie further back are never read.
    source: int | None = None  # The earlier layer whose cache it reads, if it has none of its own.


@dataclass(frozen=True)
class StateSpec:
    """What a layer keeps of each request, on one rank. Checking drafts takes a slot more for each."""

    history: int  # The tokens whose inputs it keeps.
    channels: int
    state: tuple[int, ...]
    window = None

    def parts(self, dtype: torch.dtype, drafts: int = 0) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Of one slot."""
        return [((self.history + drafts, self.channels), dtype), (self.state, torch.float32)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokens:
    """One entry for each."""

    positions: Tensor
    slots: Tensor
    adapters: Tensor | None = None  # Unless none has one.
    padding: Tensor | None = None  # Those that only fill a captured graph's batch.


@dataclass(frozen=True, kw_only=True, eq=False)
class Requests:
    """Those that one call of attention takes, or of the delta rule."""

    page_table: Tensor  # For the latter, their slots.
    kv_lens: Tensor
    q_starts: Tensor | None = None  # Absent when each request has one token.
    max_q_len: int = 1
    keys: int | None = None  # The sum of `kv_lens`, where the host knows it.
    accepted: Tensor | None = None  # This and the next are as `delta_rule` takes them.
    checkpoints: Tensor | None = None

    def plan(self, window: int | None) -> Tensor | None:
        """For all the layers of that window, if they gain from one."""
        many = len(self.kv_lens) > UNPLANNED_REQUESTS
        return attention_plan(self.kv_lens, q_starts=self.q_starts, window=window) if many else None


Cache = tuple[Tensor, ...]  # As its spec says, in any strides.
Attend = Callable[[Tensor, Cache, Requests, Tensor | None, Tensor], object]  # Takes q, cache, requests, plan and out.
Recur = Callable[..., object]  # Takes cache, requests and some tensors.


class Step(Protocol):
    """Layers ask by their index, because each may have a page table and slots of its own."""

    @property
    def is_unbroken(self) -> bool:
        """Whether nothing of the engine's comes between the layers' ops: no attention, and no end of a graph."""

    def cos_sin(self, rope: Rope) -> Tensor:
        """The table that the tokens' positions are rows of."""

    def tokens(self, layer: int) -> Tokens: ...

    def cache(self, layer: int) -> Cache: ...

    def attend(self, layer: int, kernel: Attend, q: Tensor, out: Tensor) -> None:
        """Calls `kernel` on the rows of all the requests, at once or in groups. It may do so between two graphs."""

    def recur(self, layer: int, kernel: Recur, *tensors: Tensor) -> None:
        """Calls `kernel` once, for all the requests. It too may do so between two graphs."""

    def own_attention(self, layer: int) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """Where the engine writes the cache and attends by itself, its function of q, k and v."""
