"""Which pages a layer with a sliding window can use again."""

from collections.abc import Sequence
from typing import NamedTuple

PAGE_SIZE = 16


class Plan(NamedTuple):
    """What some requests are going to write."""

    prompts: Sequence[int]  # Their lengths. They are read in this order, `chunk` tokens at a time.
    chunk: int
    new_tokens: int
    drafts: int = 0

    @property
    def spare(self) -> int:
        """How far beyond its last token a request may write: drafts, and those that the drafter makes after them."""
        return 2 * self.drafts

    @property
    def capacities(self) -> list[int]:
        return [length + self.new_tokens + self.spare for length in self.prompts]


def pages_of(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def recycled_pages(plan: Plan, window: int) -> tuple[list[int], int]:
    """The place of each page of each request in turn, and how many places there are.

    A request goes round a ring that holds its window. The pages of a prompt that the window will have passed by its end
    go round another, which all share. That holds a window and a chunk.
    """
    passed = [max(length - window, 0) // PAGE_SIZE for length in plan.prompts]
    count = shared = min(sum(passed), pages_of(window + plan.chunk) + 1)
    places: list[int] = []
    turn = 0
    for first, capacity in zip(passed, plan.capacities, strict=True):
        kept = pages_of(capacity) - first
        ring = min(kept, pages_of(window + plan.spare) + 1)
        places += [(turn + page) % shared for page in range(first)] + [count + page % ring for page in range(kept)]
        turn, count = turn + first, count + ring
    return places, count
