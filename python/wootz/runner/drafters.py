"""Guesses at the tokens that come next. They are made on the device, with shapes that never change."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from wootz.checkpoint.rope import Rope
from wootz.layers.predictor import Predictor
from wootz.ops.norm import rms_norm
from wootz.ops.sample import sample
from wootz.runner.cache import Batch, PagedCache, PagedStep, Span

LONGEST_NGRAM = 4


class Verdict(NamedTuple):
    """What the model made of some positions of every request."""

    batch: Batch
    hidden: Tensor  # [requests * positions, hidden]
    drawn: Tensor  # [requests, positions]: the token after each.
    last: Tensor  # [requests, 1]: the index of the last whose token is kept.


class Drafter(Protocol):
    def absorb(self, prompts: Sequence[Sequence[int]], spans: Sequence[Span], batch: Batch, hidden: Tensor) -> None:
        """Sees a chunk of the prompts."""

    def propose(self, verdict: Verdict, positions: Tensor, out: Tensor) -> None:
        """Writes [requests, count] drafts. They follow the last kept tokens, which are at `positions`."""


class NgramDrafter:
    """Continues the longest earlier occurrence of a request's last few tokens, and of equals the latest."""

    def __init__(self, requests: int, capacity: int, device: torch.device) -> None:
        # Margins let every position have tokens before it, and one after.
        self._history = torch.full((requests, LONGEST_NGRAM + capacity + 1), -1, device=device)

    def note(self, request: int, start: int, tokens: Sequence[int]) -> None:
        self._history[request].narrow(0, LONGEST_NGRAM + start, len(tokens)).copy_(torch.tensor(tokens, device="cpu"))

    def absorb(self, prompts: Sequence[Sequence[int]], spans: Sequence[Span], batch: Batch, hidden: Tensor) -> None:
        for request, start, end in spans:
            self.note(request, start, prompts[request][start:end])

    def propose(self, verdict: Verdict, positions: Tensor, out: Tensor) -> None:
        tokens, end = self._history[:, LONGEST_NGRAM:], positions[:, None].long()
        tokens.scatter_(1, verdict.batch.positions.view_as(verdict.drawn).long() + 1, verdict.drawn)
        ngrams = self._history[:, 1:].unfold(1, LONGEST_NGRAM, 1)  # By the position of their last token.
        matches = ngrams == ngrams.gather(1, end[..., None].expand(-1, 1, LONGEST_NGRAM))
        lengths, places = matches.flip(2).cumprod(2).sum(2), torch.arange(ngrams.shape[1], device=end.device)
        best = ((lengths * len(places) + places) * (places < end)).argmax(1, keepdim=True)
        # Where the continuation runs into the end, it repeats.
        out.copy_(tokens.gather(1, best + 1 + places[: out.shape[1]] % (end - best)))


class PredictorDrafter:
    """Runs the prediction layer once for each draft. It has the cache's last layer."""

    def __init__(self, predictor: Predictor, cache: PagedCache, cos_sin: Mapping[Rope, Tensor]) -> None:
        self._predictor, self._model, self._cache, self._cos_sin = predictor, predictor.model, cache, cos_sin

    def _predict(self, states: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        return self._predictor(states, tokens, PagedStep(self._cache, batch, self._cos_sin))

    def _follow(self, hidden: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        return self._predict(rms_norm(hidden, *self._model.norm), tokens, batch)

    def absorb(self, prompts: Sequence[Sequence[int]], spans: Sequence[Span], batch: Batch, hidden: Tensor) -> None:
        # The token after a prompt is not known yet. `propose` comes back to that position.
        after = [[*prompts[request][start + 1 : end + 1], 0][: end - start] for request, start, end in spans]
        self._follow(hidden, torch.tensor([token for own in after for token in own], device=hidden.device), batch)

    def propose(self, verdict: Verdict, positions: Tensor, out: Tensor) -> None:
        states = self._follow(verdict.hidden, verdict.drawn.flatten(), verdict.batch).unflatten(0, verdict.drawn.shape)
        states = states.gather(1, verdict.last[..., None].expand(-1, 1, states.shape[2]))[:, 0]
        for index in range(out.shape[1]):
            out[:, index] = draft = sample(self._model.vocabulary.logits(states), temperature=0)
            if index + 1 < out.shape[1]:
                states = self._predict(states, draft, self._cache.following(positions + index))
