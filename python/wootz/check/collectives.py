"""All-reduces against their oracle. Every process has the same seed, and so knows the parts of all ranks."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz.check import moe_layers, oracles
from wootz.check.tensors import FLOAT32_STEP, FLOATS, HALVES, assert_rounded, assert_same_bits, laid_out, randn
from wootz.ranks.local import LocalRanks

EPS = 1e-5
ONE_SHOT_BYTES = (1 << 30, 0)  # For one hop wherever there is room, and for two.


def ordered_sum(parts: Tensor) -> Tensor:
    return functools.reduce(torch.add, parts.float().unbind()).to(parts.dtype)


def check_sum(ranks: LocalRanks, parts: Tensor) -> None:
    for got in ranks.run(lambda own: wootz.all_reduce(parts[own.rank], own)):
        assert_same_bits(got, ordered_sum(parts))


def check_finish(
    ranks: LocalRanks,
    parts: Tensor,
    reduce: Callable[[wootz.Reduction], Any] | None = None,
    *,
    normalizes: bool = True,
    offset: float = 0,
    quantizer: wootz.Quantizer | None = None,
    layout: str = "dense",
) -> None:
    """With a residual. `reduce` makes a rank's part itself, with the bits that `parts` has."""
    residual, weight = randn(*parts.shape[1:], dtype=parts.dtype), randn(parts.shape[-1], dtype=parts.dtype)
    norm, summed = wootz.Norm(weight, EPS, offset) if normalizes else None, residual + ordered_sum(parts)

    def finish(quantize: wootz.Quantizer | None) -> list[Any]:
        residuals = {own.rank: laid_out(residual, layout) for own in ranks.peers}

        def work(own: wootz.Peers) -> Any:
            reduction = wootz.Reduction(own, residuals[own.rank], norm, quantize)
            return reduce(reduction) if reduce else wootz.all_reduce(parts[own.rank], **reduction._asdict())

        results = ranks.run(work)
        for own in residuals.values():
            assert_same_bits(own, summed)
        return results

    exact = oracles.rms_norm(summed, weight.double() + offset, EPS) if norm else summed.double()
    for got in (floats := finish(None)):
        assert_rounded(got, exact, 8 * FLOAT32_STEP * exact.abs())
        assert_same_bits(got, floats[0])
    for got in finish(quantizer) if quantizer else ():
        for own, alone in zip(got, wootz.quantize(floats[0], quantizer), strict=True):  # type: ignore[arg-type]
            assert_same_bits(own, alone)


def check_behind(ranks: LocalRanks, op: Callable[..., Any], **options: Any) -> None:
    """`op(rank, reduce=)` against the same alone."""
    with wootz.settings(max_sms=ranks.max_sms()):
        parts = torch.stack([op(rank) for rank in range(ranks.count)])
    check_finish(ranks, parts, lambda reduction: op(reduction.peers.rank, reduce=reduction), **options)


def check_linear(ranks: LocalRanks, format: str | None, tokens: int, n: int, k: int) -> None:
    x, w = randn(ranks.count, tokens, k), wootz.pack(randn(n, k, scale=k**-0.5), format)
    bias = randn(n)
    check_behind(ranks, lambda rank, **reduce: wootz.linear(x[rank], w, bias=None if rank else bias, **reduce))


def check_experts(ranks: LocalRanks, format: str, tokens: int, hidden: int = 384) -> None:
    experts = moe_layers.random_moe(format, 6, hidden, 128, shared=True).packed
    (x, shared), routing = randn(2, ranks.count, tokens, hidden), moe_layers.random_routing(tokens, 6, 2)
    check_behind(ranks, lambda rank, **reduce: wootz.moe(x[rank], experts, *routing, residual=shared[rank], **reduce))


def quantizers() -> list[wootz.Quantizer]:
    scale = torch.tensor([[0.02]])
    measured = [wootz.Quantizer(format) for format in ("fp8", "fp8-block")]
    return [*measured, wootz.Quantizer("fp8-tensor", scale), wootz.Quantizer("nvfp4", scale, swizzled=True)]


def cases(make_ranks: Callable[..., LocalRanks]) -> Iterator[Callable[[], object]]:
    for ranks in (make_ranks(one_shot_bytes=size) for size in ONE_SHOT_BYTES):
        for dtype in FLOATS:
            for shape in (3, 77), (37, 2080):
                yield partial(check_sum, ranks, randn(ranks.count, *shape, dtype=dtype))
        for index, quantizer in enumerate(quantizers()):
            for shape in (1, 7168), (150, 4160):
                parts = randn(ranks.count, *shape, dtype=HALVES[index % 2])
                yield partial(check_finish, ranks, parts, quantizer=quantizer)
        for tokens in (2, 150):
            yield partial(check_linear, ranks, None, tokens, 7168, 256)
            yield partial(check_experts, ranks, moe_layers.FORMATS[0], tokens)
