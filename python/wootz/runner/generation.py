"""From prompts' tokens to new tokens: chunked prefill, then one decode step replayed from a CUDA graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from wootz.graphs import capture
from wootz.layers.transformer import Transformer
from wootz.ops.sample import penalize, sample
from wootz.runner.cache import Batch, PagedCache, PagedStep, Span
from wootz.runner.logprobs import Logprobs
from wootz.runner.pages import Plan
from wootz.runner.sampling import Sampling

PREFILL_TOKENS = 2048


def chunks(lengths: Sequence[int], budget: int, first: int = 0) -> Iterator[list[Span]]:
    """Cuts prompts of these lengths, from position `first` on, into batches of at most `budget` tokens."""
    spans: list[Span] = []
    room = budget
    for request, length in enumerate(lengths):
        start = first
        while start < length:
            spans.append(Span(request, start, end := min(length, start + room)))
            start, room = end, room - (end - start)
            if room == 0:
                yield spans
                spans, room = [], budget
    if spans:
        yield spans


class Generation:
    """The state of some requests that advance together, by a token each step.

    `drafts` and `predicting` enlarge the cache. `adapters` has each request's id, or -1.

    Attributes:
        chunks: What `prefill` reads, by default all of the prompts.
        on_layer: Is told the size of a chunk as each layer takes it.
    """

    def __init__(
        self,
        model: Transformer,
        lengths: Sequence[int],
        new_tokens: int,
        sampling: Sampling,
        drafts: int = 0,
        predicting: bool = False,
        adapters: Sequence[int] = (),
    ) -> None:
        self.model, self.lengths, self.new_tokens, self.sampling = model, lengths, new_tokens, sampling
        plan = Plan(lengths, PREFILL_TOKENS, new_tokens, drafts)
        self.cache, self.capacity = PagedCache(model, plan, predicting, adapters), max(plan.capacities)
        self.cos_sin = {rope: rope.table(self.capacity, model.device, min(lengths)) for rope in model.config.ropes}
        # The prompts' last tokens, until the first step.
        self.batch, self.cursor = self.cache.decode([length - 1 for length in lengths])
        self.tokens = torch.zeros(len(lengths), dtype=torch.int64, device=model.device)
        # Penalties need every token, by its request and position.
        self._history = self.tokens.new_empty((len(lengths), self.capacity if sampling.penalties else 0))
        self.prompt_lengths = self.batch.kv_lens.clone()
        count = sampling.logprobs
        self.logprobs = None if count is None else Logprobs(len(lengths), self.capacity, count, model.device)
        self.chunks: Iterable[list[Span]] = list(chunks(lengths, plan.chunk))
        self.on_layer: Callable[[int], object] | None = None

    def hidden_states(self, tokens: Tensor, batch: Batch, on_layer: Callable[[int], object] | None = None) -> Tensor:
        return self.model.hidden_states(tokens, PagedStep(self.cache, batch, self.cos_sin, on_layer))

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Iterator[tuple[Span, Tensor]]:
        """Fills the cache, and gives the hidden states of each span on the way."""
        for spans in self.chunks:
            hidden = self._prefill_chunk(prompts, spans, self.cache.prefill(spans))
            yield from zip(spans, hidden.split([span.end - span.start for span in spans]), strict=True)

    def _prefill_chunk(self, prompts: Sequence[Sequence[int]], spans: Sequence[Span], batch: Batch) -> Tensor:
        tokens = [token for span in spans for token in prompts[span.request][span.start : span.end]]
        return self.hidden_states(torch.tensor(tokens, device=self.model.device), batch, self.on_layer)

    def _forward(self, batch: Batch) -> Tensor:
        """The hidden states of `tokens`, which are at the batch's positions."""
        if self.sampling.penalties:
            by_request = len(self.lengths), -1
            self._history.scatter_(1, batch.positions.view(by_request).long(), self.tokens.view(by_request))
        return self.hidden_states(self.tokens.flatten(), batch)

    def _draw(self, hidden: Tensor, batch: Batch, seeds: int | Tensor, out: Tensor | None = None) -> Tensor:
        """A token's random number depends only on its request's seed and its position. NaN logits give -1."""
        s, logits = self.sampling, self.model.logits(hidden, batch.adapters)
        scores = logits.log_softmax(1) if self.logprobs else logits  # Before the penalties change them.
        if s.penalties:
            penalize(logits, self._history, batch.positions + 1, prompt_lengths=self.prompt_lengths, **s.penalties)
        drawn = sample(
            logits, temperature=s.temperature, top_k=s.top_k, top_p=s.top_p, min_p=s.min_p, seeds=seeds,
            offsets=batch.positions, strict=True, out=out,
        )  # fmt: skip
        if self.logprobs:
            self.logprobs.write(scores, drawn, batch.positions)
        return drawn

    def recall(self, tokens: Sequence[int]) -> None:
        """Is told the first request's first tokens, if they are in the cache without `prefill`."""

    def _begin(self, hidden: Tensor) -> Tensor:
        """Draws the first tokens. Gives the tensor in which each step leaves what it has for the host."""
        return self._draw(hidden, self.batch, self.sampling.seed, self.tokens)

    def step(self) -> None:
        """Replaces each request's token with its next. It reads nothing from the host."""
        self.cursor.add_(1)
        self._begin(self._forward(self.batch))

    def run(self, prompts: Sequence[Sequence[int]]) -> Iterator[list[list[int]]]:
        """Gives every request's new tokens, step by step, until all have `new_tokens`."""
        return ([[token] for token in tokens] for tokens in self._reports(prompts))

    def _reports(self, prompts: Sequence[Sequence[int]]) -> Iterator[list[Any]]:
        for row, prompt in zip(self._history, prompts, strict=True) if self.sampling.penalties else ():
            row[: len(prompt)] = torch.tensor(prompt, device="cpu")
        last = [hidden[-1].clone() for span, hidden in self.prefill(prompts) if span.end == self.lengths[span.request]]
        report = self._begin(torch.stack(last))
        if self.model.device.type == "cuda" and self.new_tokens > 1:
            yield from self._replay(report)
            return
        self.model.wait()
        yield report.tolist()
        for _ in range(self.new_tokens - 1):
            self.step()
            yield report.tolist()

    def _replay(self, report: Tensor) -> Iterator[list[Any]]:
        """The GPU is kept one step ahead, so it never waits while the host deals with a token."""
        step, stream = capture(self.step, self.model.device), torch.cuda.current_stream(self.model.device)
        on_host, copied = torch.empty_like(report, device="cpu", pin_memory=True), torch.cuda.Event()
        try:
            for remaining in reversed(range(self.new_tokens)):
                with torch.cuda.stream(stream):
                    on_host.copy_(report, non_blocking=True)
                    copied.record(stream)
                    if remaining:
                        step()
                self.model.wait(copied)
                yield on_host.tolist()
        finally:
            stream.synchronize()  # The graph's memory must outlive its last replay.
