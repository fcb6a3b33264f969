"""From prompts' tokens to new tokens: chunked prefill, then one decode step replayed from a CUDA graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from wootz.graphs import capture
from wootz.models.batch import PagedCache, Span
from wootz.models.llama import Llama
from wootz.ops.sample import sample

PREFILL_TOKENS = 2048


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


def chunks(lengths: Sequence[int], budget: int) -> Iterator[list[Span]]:
    """Cuts prompts of these lengths into batches of at most `budget` tokens."""
    spans: list[Span] = []
    room = budget
    for request, length in enumerate(lengths):
        start = 0
        while start < length:
            spans.append(Span(request, start, end := min(length, start + room)))
            start, room = end, room - (end - start)
            if room == 0:
                yield spans
                spans, room = [], budget
    if spans:
        yield spans


class Generation:
    """The state of some requests that advance together."""

    def __init__(self, model: Llama, lengths: Sequence[int], new_tokens: int, sampling: Sampling) -> None:
        self.model, self.lengths, self.new_tokens, self.sampling = model, lengths, new_tokens, sampling
        capacities = [length + new_tokens for length in lengths]
        self.cache = PagedCache(model.config, capacities, model.device, model.cache_dtype)
        self.cos_sin = model.rope_table.build(max(lengths) + new_tokens, model.device)
        # The prompts' last tokens, until the first step.
        self.batch, self.cursor = self.cache.decode([length - 1 for length in lengths])
        self.tokens = torch.zeros(len(lengths), dtype=torch.int64, device=model.device)

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Iterator[tuple[Span, Tensor]]:
        """Fills the cache, and gives the hidden states of each span on the way."""
        for spans in chunks(self.lengths, PREFILL_TOKENS):
            tokens = [token for span in spans for token in prompts[span.request][span.start : span.end]]
            hidden = self.model.hidden_states(
                torch.tensor(tokens, device=self.model.device), self.cache.prefill(spans), self.cache, self.cos_sin
            )
            yield from zip(spans, hidden.split([span.end - span.start for span in spans]), strict=True)

    def _draw(self, hidden: Tensor) -> None:
        s = self.sampling
        sample(
            self.model.logits(hidden), temperature=s.temperature, top_k=s.top_k, top_p=s.top_p, seeds=s.seed,
            offsets=self.batch.positions, out=self.tokens,
        )  # fmt: skip

    def step(self) -> None:
        """Replaces each request's token with its next. It reads nothing from the host."""
        self.cursor.add_(1)
        self._draw(self.model.hidden_states(self.tokens, self.batch, self.cache, self.cos_sin))

    def run(self, prompts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
        """Gives a token for every request, `new_tokens` times."""
        last = [hidden[-1].clone() for span, hidden in self.prefill(prompts) if span.end == self.lengths[span.request]]
        self._draw(torch.stack(last))
        if self.model.device.type == "cuda" and self.new_tokens > 1:
            yield from self._replay()
            return
        yield self.tokens.tolist()
        for _ in range(self.new_tokens - 1):
            self.step()
            yield self.tokens.tolist()

    def _replay(self) -> Iterator[list[int]]:
        """The GPU is kept one step ahead, so it never waits while the host deals with a token."""
        step, stream = capture(self.step, self.model.device), torch.cuda.current_stream(self.model.device)
        on_host, copied = torch.empty_like(self.tokens, device="cpu", pin_memory=True), torch.cuda.Event()
        try:
            for remaining in reversed(range(self.new_tokens)):
                with torch.cuda.stream(stream):
                    on_host.copy_(self.tokens, non_blocking=True)
                    copied.record(stream)
                    if remaining:
                        step()
                copied.synchronize()
                yield on_host.tolist()
        finally:
            stream.synchronize()  # The graph's memory must outlive its last replay.
