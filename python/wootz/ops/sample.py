import torch
from torch import Tensor

from wootz._library import call, native
from wootz.ops._tensors import copy_back, dense, result


def _per_row(setting: float | Tensor) -> tuple[float, Tensor | None]:
    return (0, dense(setting)) if isinstance(setting, Tensor) else (setting, None)


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    seeds: int | Tensor = 0,
    offsets: int | Tensor = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Draws a token (int64) for each row of `logits` [rows, vocabulary], where NaN counts as -inf.

    Each setting is a number or a [rows] tensor: float32 for real numbers, int32 or int64 for whole ones.

    Args:
        temperature: 0 takes the largest logit, and of equals the first.
        top_k: Keeps the k likeliest tokens and their equals. 0 keeps all.
        top_p: Of those, keeps the fewest that hold this share, and their equals.
        seeds: One number gives row r the seed `seeds + r`.
        offsets: Which of its seed's random numbers a row uses. Advance it with every token.
    """
    out = result("sample", out, logits, logits.shape[:1], torch.int64)
    call(
        native.sample,
        written := dense(out), dense(logits),
        *_per_row(temperature), *_per_row(top_k), *_per_row(top_p), *_per_row(seeds), *_per_row(offsets),
    )  # fmt: skip
    return copy_back(out, written)
