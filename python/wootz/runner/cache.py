"""The runner's paged cache, and where the tokens of a batch belong in it."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.layers.step import Batch, CacheSpec
from wootz.memory import require_memory
from wootz.ops.attention import UNPLANNED_REQUESTS, attention_plan

PAGE_SIZE = 16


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
        return Batch(cursor[0], cursor[1], self._page_table, cursor[2], adapters=self._adapters), cursor

    def following(self, positions: Tensor, count: int = 1) -> Batch:
        """The batch for `count` tokens of every request, from int32 `positions` on. The host need not know them."""
        arange = functools.partial(torch.arange, dtype=torch.int32, device=positions.device)
        places = positions[:, None] + arange(count) if count > 1 else positions[:, None]
        q_starts = arange(0, (len(positions) + 1) * count, count) if count > 1 else None
        slots = (places + self._first_slots).flatten()
        adapters = None if self._adapters is None else self._adapters[:, None].expand(-1, count).flatten()
        return Batch(places.flatten(), slots, self._page_table, positions + count, q_starts, count, adapters=adapters)


class PagedStep:
    """The runner's `Step`. All layers have one batch, and those with the same window one plan."""

    def __init__(self, cache: PagedCache, batch: Batch, cos_sin: Tensor) -> None:
        self._cache, self._batch, self.cos_sin = cache, batch, cos_sin
        self._plans: dict[int | None, Tensor] = {}

    def batch(self, layer: int) -> Batch:
        return self._batch

    def cache(self, layer: int) -> tuple[Tensor, ...]:
        return self._cache.layers[layer]

    def plan(self, layer: int) -> Tensor | None:
        batch, window = self._batch, self._cache.specs[layer].window
        if len(batch.kv_lens) > UNPLANNED_REQUESTS and window not in self._plans:
            self._plans[window] = attention_plan(batch.kv_lens, q_starts=batch.q_starts, window=window)
        return self._plans.get(window)
