"""The runner's paged cache, and where the tokens of a batch belong in it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.layers.step import Attend, Cache, CacheSpec, Requests, Tokens
from wootz.memory import require_memory

PAGE_SIZE = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch(Tokens, Requests):
    pass


class Span(NamedTuple):
    """Consecutive positions of one request."""

    request: int
    start: int
    end: int


class PagedCache:
    """Keys and values for a fixed set of requests. Each has consecutive pages, so its slots count up by one.

    Keys depend on a request's adapter, so that is fixed here too: an id, or -1 for none.
    """

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        capacities: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
        adapters: Sequence[int] = (),
    ) -> None:
        pages = [-(-capacity // PAGE_SIZE) for capacity in capacities]
        *self._first_pages, total = accumulate(pages, initial=0)
        # A head's keys lie together within a page, which is how attention reads them.
        shapes = [torch.Size((total, *own[:-1], PAGE_SIZE, own[-1])) for spec in specs for own in spec.shapes]
        sizes = [shape.numel() for shape in shapes]
        require_memory(f"the cache for {sum(capacities):,} tokens", sum(sizes) * dtype.itemsize, device)
        self.specs, self.storage = specs, torch.empty(sum(sizes), dtype=dtype, device=device)
        views = (own.view(shape).movedim(-2, 1) for own, shape in zip(self.storage.split(sizes), shapes, strict=True))
        self.layers = [tuple(next(views) for _ in spec.shapes) for spec in specs]
        self._page_table = (torch.tensor(self._first_pages)[:, None] + torch.arange(max(pages))).to(device, torch.int32)
        self._first_slots = self._page_table[:, :1] * PAGE_SIZE
        self._adapters = self._indices(adapters) if max(adapters, default=-1) >= 0 else None

    def _indices(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.storage.device)

    def _slot(self, request: int, position: int) -> int:
        return self._first_pages[request] * PAGE_SIZE + position

    def prefill(self, spans: Sequence[Span]) -> Batch:
        """The batch for one span each of consecutive requests."""
        lengths = [span.end - span.start for span in spans]
        places = [(span.request, position) for span in spans for position in range(span.start, span.end)]
        return Batch(
            positions=self._indices([position for _, position in places]),
            slots=self._indices([self._slot(*place) for place in places]),
            page_table=self._page_table[spans[0].request : spans[-1].request + 1],
            kv_lens=self._indices([span.end for span in spans]),
            q_starts=self._indices(list(accumulate(lengths, initial=0))),
            max_q_len=max(lengths),
            keys=sum(span.end for span in spans),
            adapters=None if self._adapters is None else self._adapters[self._indices([own for own, _ in places])],
        )

    def decode(self, positions: Sequence[int]) -> tuple[Batch, Tensor]:
        """The batch for one token of every request, and a tensor to add 1 to for the batch to move on by a token."""
        slots = [self._slot(*place) for place in enumerate(positions)]
        cursor = self._indices([positions, slots, [position + 1 for position in positions]])
        batch = Batch(
            positions=cursor[0],
            slots=cursor[1],
            kv_lens=cursor[2],
            page_table=self._page_table,
            adapters=self._adapters,
        )
        return batch, cursor

    def following(self, positions: Tensor, count: int = 1) -> Batch:
        """The batch for `count` tokens of every request, from int32 `positions` on. The host need not know them."""
        arange = functools.partial(torch.arange, dtype=torch.int32, device=positions.device)
        places = positions[:, None] + arange(count) if count > 1 else positions[:, None]
        q_starts = arange(0, (len(positions) + 1) * count, count) if count > 1 else None
        slots = (places + self._first_slots).flatten()
        adapters = None if self._adapters is None else self._adapters[:, None].expand(-1, count).flatten()
        return Batch(
            positions=places.flatten(), slots=slots, adapters=adapters, page_table=self._page_table,
            kv_lens=positions + count, q_starts=q_starts, max_q_len=count,
        )  # fmt: skip


class PagedStep:
    """The runner's `Step`. All layers have one batch, and those with the same window one plan."""

    def __init__(self, cache: PagedCache, batch: Batch, cos_sin: Tensor) -> None:
        self._cache, self._batch, self.cos_sin = cache, batch, cos_sin
        self._plan = functools.cache(batch.plan)

    def tokens(self, layer: int) -> Tokens:
        return self._batch

    def cache(self, layer: int) -> Cache:
        return self._cache.layers[layer]

    def attend(self, layer: int, kernel: Attend, q: Tensor, out: Tensor) -> None:
        kernel(q, self.cache(layer), self._batch, self._plan(self._cache.specs[layer].window), out)

    def own_attention(self, layer: int) -> None:
        return None
