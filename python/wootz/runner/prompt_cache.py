"""A request's cache, kept for the next one that starts with the same tokens.

Keys of a layer that attends to all tokens serve any common prefix. A layer with a state, or with a window that has
dropped keys, cannot go back. So those are copied at one point of each prompt, up to which the next is expected to
agree. If it does not, it is read from the start.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.layers.step import CacheSpec
from wootz.runner.cache import PagedCache, Span
from wootz.runner.generation import Generation, chunks


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _own_layers(cache: PagedCache) -> list[int]:
    """Those that do not read another's keys."""
    return [layer for layer, spec in enumerate(cache.specs) if not isinstance(spec, CacheSpec) or spec.source is None]


def _bytes(cache: PagedCache, layer: int) -> list[Tensor]:
    return [own.view(torch.uint8) for own in cache.layers[layer]]  # torch cannot index FP8 everywhere.


def _copy(cache: PagedCache, layer: int, length: int) -> list[Tensor]:
    return [own[cache.places(layer, length)] for own in _bytes(cache, layer)]


class _Kept(NamedTuple):
    kind: object
    tokens: Sequence[int]
    cache: PagedCache
    mark: int
    copies: dict[int, list[Tensor]]  # Of the layers that forget, after `mark` tokens.

    def reusable(self, tokens: Sequence[int], most: int) -> int:
        # The last new token was never read, and what a prediction layer keeps of a token depends on the next.
        length = max(min(common_length(self.tokens, tokens) - 1, most), 0)
        return length if not self.copies else self.mark if self.mark <= length else 0

    def restore(self, cache: PagedCache, length: int) -> None:
        for layer in _own_layers(cache):
            copies = self.copies.get(layer) or _copy(self.cache, layer, length)
            for own, copy in zip(_bytes(cache, layer), copies, strict=True):
                if cache.specs[layer].window:  # A kernel's first tile may start before the window, and must be finite.
                    own.zero_()
                own[cache.places(layer, length)] = copy


class PromptCache:
    """Keeps what a model has computed for one conversation. Pass it to each call of `Model.chat` as `cache=`.

    A call reads only the tokens that differ from the last call's prompt and reply, and gives what it would without the
    cache, to within rounding. Any messages may follow any others. The memory is freed with this object.
    """

    def __init__(self) -> None:
        self._kept: _Kept | None = None

    def resume(self, state: Generation, tokens: list[int], lasting: int, kind: object) -> int:
        """Lets the one request of `state` skip a prefix, and gives its length.

        Args:
            tokens: Its prompt. The caller appends each new token.
            lasting: How many of those the next prompt is expected to start with.
            kind: All else that the cache's contents depend on.
        """
        start, mark = 0, max(min(lasting, len(tokens) - 1), 0)
        if (kept := self._kept) and kept.kind == kind and (start := kept.reusable(tokens, mark)):
            kept.restore(state.cache, start)
            state.recall(tokens[:start])
        # MLA gives a token other bits in a prompt than in a step, so a batch-invariant model reads its replies again.
        known = list(tokens) if state.model.batch_invariant else tokens
        state.chunks = self._chunks(_Kept(kind, known, state.cache, mark, {}), start, len(tokens))
        return start

    def _chunks(self, new: _Kept, start: int, end: int) -> Iterator[list[Span]]:
        """Each has been read when the next is asked for. Until the last has, an interruption loses nothing."""
        cache = new.cache
        if forgetting := [layer for layer in _own_layers(cache) if cache.forgets(layer, start)]:
            yield from chunks([new.mark], cache.plan.chunk, start)
            new.copies.update({layer: _copy(cache, layer, new.mark) for layer in forgetting})
            start = new.mark
        yield from chunks([end], cache.plan.chunk, start)
        self._kept = new
