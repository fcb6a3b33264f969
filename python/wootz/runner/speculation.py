"""Generation with draft tokens, which the model checks all at once.

At each position the model draws the token that plain decoding would, from the same random number. A draft is kept if it
is that token. So the text does not depend on the drafts, and sampling keeps its distribution. The cache is rolled back
by not moving on: the next step overwrites what rejected drafts left there. A layer that has a state keeps one after
each draft, and resumes from that of the last accepted.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from wootz.layers.predictor import Predictor
from wootz.layers.transformer import Transformer
from wootz.runner.cache import Batch, Span
from wootz.runner.drafters import Drafter, NgramDrafter, PredictorDrafter, Verdict
from wootz.runner.generation import Generation
from wootz.runner.sampling import Sampling


class Speculation(Generation):
    def __init__(
        self,
        model: Transformer,
        lengths: Sequence[int],
        new_tokens: int,
        sampling: Sampling,
        drafts: int,
        predictor: Predictor | None,
        adapters: Sequence[int] = (),
    ) -> None:
        super().__init__(model, lengths, new_tokens, sampling, drafts, predictor is not None, adapters)
        requests, device = len(lengths), model.device
        self.drafter: Drafter = (
            PredictorDrafter(predictor, self.cache, self.cos_sin)
            if predictor
            else NgramDrafter(requests, self.capacity, device)
        )
        # Each request's latest token, which is not in the cache yet, and its drafts.
        self.tokens = torch.zeros((requests, 1 + drafts), dtype=torch.int64, device=device)
        self.positions = self.batch.positions.clone()
        self._accepted = torch.ones_like(self.positions)
        self._last_positions = self.positions + new_tokens  # A request that is done waits there for the others.
        self._seeds = (sampling.seed + torch.arange(requests, device=device)).repeat_interleave(1 + drafts)
        self._report = torch.zeros((requests, 2 + drafts), dtype=torch.int64, device=device)

    def recall(self, tokens: Sequence[int]) -> None:
        if isinstance(self.drafter, NgramDrafter):  # All that the other knows is in the cache.
            self.drafter.note(0, 0, tokens)

    def _prefill_chunk(self, prompts: Sequence[Sequence[int]], spans: Sequence[Span], batch: Batch) -> Tensor:
        hidden = super()._prefill_chunk(prompts, spans, batch)
        self.drafter.absorb(prompts, spans, batch, hidden)
        return hidden

    def _begin(self, hidden: Tensor) -> Tensor:
        drawn = self._draw(hidden, self.batch, self.sampling.seed)[:, None]
        self._move_on(Verdict(self.batch, hidden, drawn, torch.zeros_like(drawn)))
        return self._report

    def step(self) -> None:
        batch = self.cache.following(self.positions, self.tokens.shape[1], self._accepted)
        hidden = self._forward(batch)
        drawn = self._draw(hidden, batch, self._seeds).view_as(self.tokens)
        accepted = (drawn[:, :-1] == self.tokens[:, 1:]).cumprod(1).sum(1, keepdim=True)
        self._move_on(Verdict(batch, hidden, drawn, accepted))

    def _move_on(self, verdict: Verdict) -> None:
        self._report[:, : 1 + verdict.drawn.shape[1]] = torch.cat([verdict.last, verdict.drawn], 1)
        self.tokens[:, :1] = verdict.drawn.gather(1, verdict.last)
        self.positions.add_(torch.add(verdict.last[:, 0], 1, out=self._accepted)).clamp_(max=self._last_positions)
        self.drafter.propose(verdict, self.positions, self.tokens[:, 1:])

    def run(self, prompts: Sequence[Sequence[int]]) -> Iterator[list[list[int]]]:
        """A step gives a request its accepted drafts and one token more. Any past `new_tokens` are to be dropped."""
        return ([drawn[: last + 1] for last, *drawn in rows] for rows in self._reports(prompts))
