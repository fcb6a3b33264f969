"""The log probabilities of drawn tokens. They stay on the device until the end, so a step has no more to report."""

import torch
from torch import Tensor

Scores = list[tuple[int, float]]  # Tokens and their log probabilities: the drawn one, and then the likeliest.


class Logprobs:
    """They lie by position, so that a later step overwrites those of rejected drafts."""

    def __init__(self, requests: int, capacity: int, alternatives: int, device: torch.device) -> None:
        self._tokens = torch.zeros((requests, capacity, 1 + alternatives), dtype=torch.int64, device=device)
        self._values = torch.zeros_like(self._tokens, dtype=torch.float32)

    def write(self, scores: Tensor, drawn: Tensor, positions: Tensor) -> None:
        """`scores` is [rows, vocabulary], with as many rows for each request. A token of -1 is an error anyway."""
        requests, _, width = self._tokens.shape
        tokens = torch.cat([drawn[:, None].clamp(min=0), scores.topk(width - 1).indices], 1)
        places = positions.view(requests, -1, 1).long().expand(-1, -1, width)
        self._tokens.scatter_(1, places, tokens.view(places.shape))
        self._values.scatter_(1, places, scores.gather(1, tokens).view(places.shape))

    def read(self, request: int, start: int, end: int) -> list[Scores]:
        """For the tokens at those positions, each of which was drawn at the one before."""
        tokens, values = (own[request, start - 1 : end - 1].tolist() for own in (self._tokens, self._values))
        return [list(zip(*row, strict=True)) for row in zip(tokens, values, strict=True)]
