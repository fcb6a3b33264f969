"""Choosing tokens: penalties on the logits, and the draw."""

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import copy_back, dense, result


def _per_row(setting: float | Tensor) -> tuple[float, Tensor | None]:
    return (0, dense(setting)) if isinstance(setting, Tensor) else (setting, None)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seeds: int | Tensor | None = None,
    offsets: int | Tensor = 0,
    strict: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Draws a token (int64) for each row of `logits` [rows, vocabulary], where NaN counts as -inf.

    Each setting is a number or a [rows] tensor: float32 for real numbers, int32 or int64 for whole ones.

    Args:
        temperature: 0 takes the largest logit, and of equals the first.
        top_k: Keeps the k likeliest tokens and their equals. 0 keeps all.
        top_p: Of those, keeps the fewest that hold this share, and their equals.
        min_p: Of those, drops any whose chance is under this share of the likeliest's.
        seeds: One number gives row r the seed `seeds + r`. By default torch's generator gives new ones to each call.
        offsets: Which of its seed's random numbers a row uses. Advance it with every token.
        strict: A row gets -1 if it has NaN or +inf, or nothing but -inf.
    """
    out = result("sample", out, logits, logits.shape[:1], torch.int64)
    if seeds is None:
        greedy = not isinstance(temperature, Tensor) and temperature == 0
        seeds = 0 if greedy else torch.randint(2**62, logits.shape[:1], device=logits.device)
    call(
        native.sample,
        written := dense(out), dense(logits),
        *_per_row(temperature), *_per_row(top_k), *_per_row(top_p), *_per_row(seeds), *_per_row(offsets),
        *_per_row(min_p), strict,
    )  # fmt: skip
    return copy_back(out, written)


def penalize(
    logits: Tensor,
    history: Tensor,
    lengths: Tensor,
    *,
    prompt_lengths: Tensor | None = None,
    repetition_penalty: float | Tensor = 1.0,
    presence_penalty: float | Tensor = 0.0,
    frequency_penalty: float | Tensor = 0.0,
) -> Tensor:
    """Lowers, in place, the `logits` [rows, vocabulary] of tokens that came before.

    Each penalty is a number or a float32 [rows] tensor. The other tensors are int32 or int64.

    Args:
        history: [requests, capacity]: a prompt, and then its new tokens. Those outside the vocabulary are padding.
            Each request has rows / requests consecutive rows, as it has when drafts are checked.
        lengths: [rows]: how many of its request's tokens come before each row's.
        prompt_lengths: [requests]. By default all tokens are new.
        repetition_penalty: Divides the logit of any token that came before, or multiplies it if it is negative.
        presence_penalty: Is then taken from the logit of each new token.
        frequency_penalty: Likewise, once for each time that the token came.
    """
    call(
        native.penalize,
        written := dense(logits), dense(history), dense(lengths), dense(prompt_lengths),
        *_per_row(repetition_penalty), *_per_row(presence_penalty), *_per_row(frequency_penalty),
    )  # fmt: skip
    return copy_back(logits, written)
