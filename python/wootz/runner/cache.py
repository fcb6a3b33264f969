"""The runner's caches, and where the tokens of a batch belong in them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.checkpoint.rope import Rope
from wootz.layers.step import Attend, Cache, CacheSpec, Recur, Requests, StateSpec, Tokens
from wootz.layers.transformer import Transformer
from wootz.memory import require_memory
from wootz.runner.pages import PAGE_SIZE, Plan, pages_of, recycled_pages


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch(Tokens, Requests):
    rows: slice = field(default_factory=lambda: slice(None))  # Which requests it has.


class Span(NamedTuple):
    """Consecutive positions of one request."""

    request: int
    start: int
    end: int


class PagedCache:
    """Keys, values and states for a fixed set of requests. Each has consecutive pages, so its slots count up by one.

    A layer with a window maps those to fewer. Keys depend on a request's adapter, so that is fixed here too: an id, or
    -1 for none.
    """

    def __init__(self, model: Transformer, plan: Plan, predicting: bool = False, adapters: Sequence[int] = ()) -> None:
        self.specs, self._device = model.config.cache_specs(model.split, predicting), model.device
        self.plan = plan
        *self._first_pages, total = accumulate(pages := [pages_of(own) for own in plan.capacities], initial=0)
        table = torch.tensor(self._first_pages, device="cpu")[:, None] + torch.arange(max(pages), device="cpu")
        self._page_table = table.to(model.device, torch.int32)
        self._first_slots = self._page_table[:, :1] * PAGE_SIZE
        self._adapters = self._indices(adapters) if max(adapters, default=-1) >= 0 else None
        self.state_slots = self._indices(range(len(pages) * (1 + plan.drafts))).view(len(pages), -1)

        counts: dict[int | None, int] = {None: total}
        self._recycled: dict[int, tuple[Tensor, Tensor]] = {}  # By window: the page table, and each slot's place.
        for window in {spec.window for spec in self.specs if isinstance(spec, CacheSpec) and spec.window}:
            places, count = recycled_pages(plan, window)
            counts[window] = min(count, total)
            if count < total:
                own = self._indices(places)
                slots = own[:, None] * PAGE_SIZE + self._indices(range(PAGE_SIZE))
                self._recycled[window] = own[self._page_table.clamp(max=total - 1)], slots.flatten()

        def parts(spec: CacheSpec | StateSpec) -> list[tuple[tuple[int, ...], torch.dtype]]:
            if isinstance(spec, StateSpec):
                return [
                    ((self.state_slots.numel(), *own), dtype) for own, dtype in spec.parts(model.dtype, plan.drafts)
                ]
            # A head's keys lie together within a page, which is how attention reads them.
            shapes = spec.shapes if spec.source is None else ()
            return [((counts[spec.window], *own[:-1], PAGE_SIZE, own[-1]), model.cache_dtype) for own in shapes]

        self.nbytes = sum(math.prod(shape) * dtype.itemsize for spec in self.specs for shape, dtype in parts(spec))
        require_memory(f"the cache for {sum(plan.capacities):,} tokens", self.nbytes, model.device)
        self.layers: list[Cache] = []
        for spec in self.specs:
            tensors = tuple(torch.empty(shape, dtype=dtype, device=model.device) for shape, dtype in parts(spec))
            if isinstance(spec, CacheSpec):
                tensors = (
                    tuple(own.movedim(-2, 1) for own in tensors) if spec.source is None else self.layers[spec.source]
                )
            self.layers.append(tensors)

    def _indices(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def _slot(self, request: int, position: int) -> int:
        return self._first_pages[request] * PAGE_SIZE + position

    def prefill(self, spans: Sequence[Span]) -> Batch:
        """The batch for one span each of consecutive requests."""
        lengths, rows = [span.end - span.start for span in spans], slice(spans[0].request, spans[-1].request + 1)
        places = [(span.request, position) for span in spans for position in range(span.start, span.end)]
        return Batch(
            positions=self._indices([position for _, position in places]),
            slots=self._indices([self._slot(*place) for place in places]),
            rows=rows,
            page_table=self._page_table[rows],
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

    def following(self, positions: Tensor, count: int = 1, accepted: Tensor | None = None) -> Batch:
        """The batch for `count` tokens of every request, from int32 `positions` on. The host need not know them."""
        arange = functools.partial(torch.arange, dtype=torch.int32, device=positions.device)
        places = positions[:, None] + arange(count) if count > 1 else positions[:, None]
        q_starts = arange(0, (len(positions) + 1) * count, count) if count > 1 else None
        slots = (places + self._first_slots).flatten()
        adapters = None if self._adapters is None else self._adapters[:, None].expand(-1, count).flatten()
        return Batch(
            positions=places.flatten(), slots=slots, adapters=adapters, page_table=self._page_table,
            kv_lens=positions + count, q_starts=q_starts, max_q_len=count, accepted=accepted,
        )  # fmt: skip

    def within(self, batch: Batch, window: int | None) -> Batch:
        """As the layers with that window see it."""
        if window is None or window not in self._recycled:
            return batch
        table, slots = self._recycled[window]
        return dataclasses.replace(batch, page_table=table[batch.rows], slots=slots.index_select(0, batch.slots))

    def forgets(self, layer: int, start: int) -> bool:
        """Whether the layer will lack something of earlier tokens, if it was given only its `places` at `start`."""
        spec = self.specs[layer]
        return isinstance(spec, StateSpec) or spec.window in self._recycled or start > (spec.window or math.inf)

    def places(self, layer: int, length: int) -> Tensor:
        """The pages, or the slot, from which the layer goes on after `length` tokens of the first request."""
        if isinstance(spec := self.specs[layer], StateSpec):
            return self.state_slots[0, :1]
        table = self._recycled[spec.window][0] if spec.window in self._recycled else self._page_table
        return table[0, max(length - (spec.window or length), 0) // PAGE_SIZE : pages_of(length)]


class PagedStep:
    """The runner's `Step`. Layers with the same window have one batch and one plan."""

    is_unbroken = True

    def __init__(
        self,
        cache: PagedCache,
        batch: Batch,
        tables: Mapping[Rope, Tensor],
        on_layer: Callable[[int], object] | None = None,
    ) -> None:
        self._cache, self._tables, self._on_layer = cache, tables, on_layer or (lambda tokens: None)
        self._batch, self._plan = functools.cache(functools.partial(cache.within, batch)), functools.cache(batch.plan)

    def cos_sin(self, rope: Rope) -> Tensor:
        return self._tables[rope]

    def tokens(self, layer: int) -> Batch:
        return self._batch(self._cache.specs[layer].window)

    def cache(self, layer: int) -> Cache:
        return self._cache.layers[layer]

    def attend(self, layer: int, kernel: Attend, q: Tensor, out: Tensor) -> None:
        kernel(q, self.cache(layer), self.tokens(layer), self._plan(self._cache.specs[layer].window), out)
        self._on_layer(len(q))

    def recur(self, layer: int, kernel: Recur, *tensors: Tensor) -> None:
        batch = self.tokens(layer)
        kernel(self.cache(layer), dataclasses.replace(batch, page_table=self._cache.state_slots[batch.rows]), *tensors)
        self._on_layer(len(batch.positions))

    def own_attention(self, layer: int) -> None:
        return None
