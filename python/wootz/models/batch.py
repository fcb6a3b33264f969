"""What a forward pass needs besides weights: the paged cache, and where the tokens of a batch belong in it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.checkpoint.config import ModelConfig
from wootz.memory import require_memory
from wootz.ops.attention import UNPLANNED_REQUESTS, attention_plan

PAGE_SIZE = 16


class Span(NamedTuple):
    """Consecutive positions of one request."""

    request: int
    start: int
    end: int


@dataclass(frozen=True)
class Batch:
    positions: Tensor
    slots: Tensor
    page_table: Tensor
    kv_lens: Tensor
    q_starts: Tensor | None = None  # Absent when each request has one token.
    max_q_len: int = 1

    def plans(self, windows: Iterable[int | None]) -> dict[int | None, Tensor]:
        """By window, for a batch that is large enough to gain from them."""
        if len(self.kv_lens) <= UNPLANNED_REQUESTS:
            return {}
        return {window: attention_plan(self.kv_lens, q_starts=self.q_starts, window=window) for window in windows}


class PagedCache:
    """Keys and values for a fixed set of requests. Each has consecutive pages, so its slots count up by one."""

    def __init__(
        self, config: ModelConfig, capacities: Sequence[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        pages = [-(-capacity // PAGE_SIZE) for capacity in capacities]
        *self._first_pages, total = accumulate(pages, initial=0)
        shape = torch.Size((config.layers, 2, total, config.kv_heads, PAGE_SIZE, config.head_dim))
        require_memory(f"the cache for {sum(capacities):,} tokens", shape.numel() * dtype.itemsize, device)
        # A head's keys lie together within a page, which is how attention reads them.
        self.storage = torch.empty(shape, dtype=dtype, device=device).transpose(3, 4)
        self.layers = [(layer[0], layer[1]) for layer in self.storage]
        self._page_table = (torch.tensor(self._first_pages)[:, None] + torch.arange(max(pages))).to(device, torch.int32)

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
        )

    def decode(self, positions: Sequence[int]) -> tuple[Batch, Tensor]:
        """The batch for one token of every request, and a tensor to add 1 to for the batch to move on by a token."""
        slots = [self._slot(*place) for place in enumerate(positions)]
        cursor = self._indices([positions, slots, [position + 1 for position in positions]])
        return Batch(cursor[0], cursor[1], self._page_table, cursor[2]), cursor
