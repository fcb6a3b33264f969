"""Which part of a model each rank has. Shares may be uneven, so that none needs padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from wootz.checkpoint.files import CheckpointError
from wootz.formats import FORMATS

# What shares a scale in any format, and the K block of the fastest kernels.
UNITS = sorted({64, *(unit for format in FORMATS.values() for unit in format.block)}, reverse=True)


class Share(NamedTuple):
    """From `start` to `end`, of a dimension that has `whole` entries."""

    whole: int
    start: int
    end: int

    @staticmethod
    def of(extent: "Extent") -> "Share":
        return extent if isinstance(extent, Share) else Share(extent, 0, extent)

    @staticmethod
    def stacked(*parts: "Share") -> list["Share"]:
        """Their places in a dimension that has all of each in turn. Neighbours become one."""
        *firsts, whole = accumulate((part.whole for part in parts), initial=0)
        places: list[Share] = []
        for first, (_, start, end) in zip(firsts, parts, strict=True):
            joins = places and places[-1].end == first + start
            places.append(Share(whole, places.pop().start if joins else first + start, first + end))
        return places

    @property
    def size(self) -> int:
        return self.end - self.start

    def times(self, factor: int) -> "Share":
        return Share(self.whole * factor, self.start * factor, self.end * factor)

    def cut(self, tensor: Tensor, dim: int = 0) -> Tensor:
        return tensor.narrow(dim, self.start, self.size)


Extent = int | Share
Rows = Mapping[str, Extent | list[Share]]  # Of some linear layers, by their names.
Pieces = Sequence[tuple[str, Share]]  # The same, one by one.


def _deal(count: int, part: int, parts: int) -> Share:
    """The first parts get any that are left over."""
    start, end = (i * (count // parts) + min(i, count % parts) for i in (part, part + 1))
    return Share(count, start, end)


@dataclass(frozen=True)
class Split:
    rank: int = 0
    ranks: int = 1
    expert_parallel: bool = False  # Whether ranks have whole experts, or a part of each.

    def among(self, count: int, what: str) -> Share:
        if count < self.ranks:
            raise CheckpointError(f"{self.ranks} ranks cannot share {count} {what} without cutting one")
        return _deal(count, self.rank, self.ranks)

    def columns(self, width: int, what: str) -> Share:
        """In the largest units of which every rank gets one."""
        unit = next((unit for unit in UNITS if -(-width // unit) >= self.ranks), 1)
        _, start, end = self.among(-(-width // unit), what).times(unit)
        return Share(width, start, min(end, width))

    def heads(self, heads: int, kv_heads: int) -> tuple[Share, Share]:
        """Of queries, and of keys and values. Where ranks outnumber the latter, some have the same one."""
        self.among(heads, "attention heads")
        group = heads // kv_heads
        if kv_heads >= self.ranks:
            own = self.among(kv_heads, "key-value heads")
            return own.times(group), own
        holders = (_deal(self.ranks, head, kv_heads) for head in range(kv_heads))
        head, ranks = next((head, ranks) for head, ranks in enumerate(holders) if self.rank < ranks.end)
        _, start, end = _deal(group, self.rank - ranks.start, ranks.size)
        return Share(heads, head * group + start, head * group + end), Share(kv_heads, head, head + 1)
