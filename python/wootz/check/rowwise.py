"""The ops that take each token alone, against their oracles."""

from typing import Any

import torch
from torch import Tensor

import wootz
from wootz.check import oracles
from wootz.check.tensors import FLOAT32_STEP, assert_rounded, assert_same_bits, expect, nans, randn


def check_activation(name: str, x: Tensor, out: Tensor | None = None) -> None:
    # In float32, 1 + erf cancels, so the error follows the size of the factors rather than that of the result.
    first, second = (
        (x[..., ::2], x[..., 1::2]) if "swiglu" in name else x.tensor_split(2, -1) if "_and_" in name else (x, x * 0)
    )
    size, format = (first.double().abs() + 1) * (second.double().abs() + 1), torch.finfo(x.dtype)
    slack = (4 * FLOAT32_STEP + format.smallest_normal * format.eps) * size
    assert_rounded(
        getattr(wootz, name)(x, out=out),
        oracles.ACTIVATIONS[name](x.double()),
        slack,
        2 if name in oracles.AS_TORCH else 1,
    )


def check_gate(
    x: Tensor, gates: Tensor, activation: str, weight: Tensor | None = None, out: Tensor | None = None
) -> None:
    unit = (
        x.double() if weight is None else oracles.rms_norm(x.unflatten(-1, (-1, len(weight))), weight, 1e-5).flatten(-2)
    )
    wide = gates.double().reshape(x.shape)
    both = torch.cat([wide, unit], -1)
    exact = unit * wide.sigmoid() if activation == "sigmoid" else oracles.ACTIVATIONS[f"{activation}_and_mul"](both)
    got = wootz.gate(x, gates, activation, weight=weight, eps=1e-5, out=out)
    assert_rounded(got, exact, 16 * FLOAT32_STEP * (wide.abs() + 1) * unit.abs())


def check_norm(
    x: Tensor, weight: Tensor | None, residual: Tensor | None = None, out: Tensor | None = None, offset: float = 0
) -> None:
    summed = x.clone() if residual is None else residual + x
    exact = oracles.rms_norm(summed, None if weight is None else weight.double() + offset, 1e-5)
    got = wootz.rms_norm(x, weight, 1e-5, offset, residual=residual, out=out)
    assert_rounded(got, exact, 8 * FLOAT32_STEP * exact.abs())
    if residual is not None:
        assert_same_bits(residual, summed)


def check_branch_norm(x: Tensor, residual: Tensor, weights: Tensor, scale: Tensor | None, offset: float) -> None:
    """`weights` has the branch's, and then the sum's."""
    factor, wide = torch.ones(()) if scale is None else scale.double(), weights.double() + offset
    branch = oracles.rms_norm(x, wide[0], 1e-5)
    summed, step = (residual + branch) * factor, torch.finfo(x.dtype).eps / 2 + 8 * FLOAT32_STEP
    got = wootz.rms_norm(x, weights[1], 1e-5, offset, residual=residual, x_weight=weights[0], residual_scale=scale)
    assert_rounded(residual, summed, step * (branch.abs() * abs(factor) + 2**-14), roundings=1 + (scale is not None))
    exact = oracles.rms_norm(residual, wide[1], 1e-5)
    assert_rounded(got, exact, 8 * FLOAT32_STEP * exact.abs())


def check_rope(
    positions: Tensor,
    cos_sin: Tensor,
    dim: int,
    dtype: torch.dtype,
    layout: str,
    interleaved: bool,
    normed: bool,
    offset: float = 0,
) -> None:
    """With the cache write, for up to 12 tokens."""
    q, k, v = randn(len(positions), 7, dim, dtype=dtype, layout=layout).split([3, 2, 2], 1)
    weights = [randn(dim, dtype=dtype) if normed else None for _ in range(2)]
    k_cache, v_cache = (nans(4, 2, 3, dim, dtype=dtype, layout=layout).transpose(1, 2) for _ in range(2))
    slots = torch.randperm(12)[: len(positions)]
    inputs = [
        x if w is None else oracles.rms_norm(x, w.double() + offset, 1e-5) for x, w in zip((q, k), weights, strict=True)
    ]
    expected = [oracles.rope(x, cos_sin[positions], interleaved) for x in inputs]

    wootz.rope(
        positions, q, k, cos_sin, interleaved=interleaved, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots,
        q_weight=weights[0], k_weight=weights[1], eps=1e-5, offset=offset,
    )  # fmt: skip
    for got, (exact, size) in zip((q, k), expected, strict=True):
        assert_rounded(got, exact, 8 * FLOAT32_STEP * size)
    for cache, x in ((k_cache, k), (v_cache, v)):
        assert_same_bits(cache[slots // 3, slots % 3], x)
        expect(int((~cache.isnan()).sum()) == x.numel(), "other slots of the cache were written")


def check_route(logits: Tensor, top_k: int, **options: Any) -> None:
    weights, ids = wootz.route(logits, top_k, **options)
    exact, wanted, gaps = oracles.route(logits, top_k, **options)
    clear = gaps > (-1 if options["bias"] is None else 16 * FLOAT32_STEP)  # float32 cannot order closer scores.
    assert_same_bits(ids[clear].long(), wanted[clear])
    assert_rounded(weights[clear], exact[clear], (16 + top_k**0.5) * FLOAT32_STEP * exact[clear])


def check_merge(sides: Tensor, lses: Tensor) -> None:
    terms = lses.double().softmax(0).mT[..., None] * sides.double()
    out, lse = wootz.merge_attn_states(sides[0], lses[0], sides[1], lses[1], return_lse=True, out=sides[0])
    assert_rounded(out, terms.sum(0), 32 * FLOAT32_STEP * terms.abs().sum(0))
    assert_rounded(lse, lses.double().logsumexp(0), 4 * FLOAT32_STEP)


def check_draws(logits: Tensor, tokens: Tensor, draws: int = 2000, **settings: Any) -> None:
    """Only the `tokens`, of which there are up to 30, have finite logits."""
    counts = wootz.sample(logits.expand(draws, -1), seeds=11, **settings).bincount(minlength=len(logits))[tokens]
    expected = draws * oracles.probabilities(logits[tokens], **settings)
    expect(counts.sum() == draws and counts[expected == 0].sum() == 0, "a token was drawn that had no chance")
    # Chi-squared with at most 29 degrees of freedom passes 70 once in 30,000 tries.
    expect(((counts - expected).square() / expected)[expected > 0].sum() < 70, "the draws have another distribution")


def check_penalties(logits: Tensor, history: Tensor, lengths: Tensor, prompts: Tensor, *penalties: float) -> None:
    """`penalties` are those of repetition, presence and frequency."""
    exact, rows = logits.double(), len(logits) // max(len(history), 1)
    for row, length in enumerate(lengths.tolist()):
        prompt, new = history[row // rows, :length].tensor_split([int(prompts[row // rows])])
        exact[row] = oracles.penalized(logits[row], prompt, new, *penalties)
    slack = 4 * FLOAT32_STEP * (exact.abs() + 2 * logits.abs() + abs(penalties[1]))
    named = dict(zip(("repetition_penalty", "presence_penalty", "frequency_penalty"), penalties, strict=True))
    assert_rounded(wootz.penalize(logits, history, lengths, prompt_lengths=prompts, **named), exact, slack)
