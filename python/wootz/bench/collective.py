"""All-reduces of DeepSeek's width. A shape is ranks x tokens x width.

Under torchrun the ranks are real, and NCCL is a rival. Otherwise they are streams with a share each of one GPU's SMs,
and nothing crosses a link.
"""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import wootz
from wootz.bench.case import Case, Row, expect_close, random, sets_for
from wootz.ranks.local import LocalRanks
from wootz.ranks.peers import Peers
from wootz.runtime import resolve_device

WIDTH, EPS = 7168, 1e-6
HEADS_WIDTH, QKV_A = 16384, 2112


@functools.cache
def _ranks(count: int) -> LocalRanks:
    return LocalRanks([Peers()]) if dist.is_initialized() else LocalRanks.all(count, resolve_device("cuda"))


def _nccl(part: Tensor, own: Peers) -> Tensor:
    """In place, in its registered memory. The part is not copied there, as its maker could have put it there."""
    assert own.group
    return own.group.add_up(own.group.scratch(part, part.shape, part.dtype))


def _case(ranks: LocalRanks, call: Callable[..., Any], expected: Callable[[], Tensor], **rivals: Any) -> Case:
    """The calls take a rank's peers and their number."""

    def check() -> None:
        exact = expected()
        for got in ranks.run(lambda own: call(own, 0)):
            expect_close(got, exact, 2**-6)

    if not ranks.peers[0].group:
        rivals.pop("nccl", None)
    return Case(call, check, rivals=rivals, ranks=ranks)


def _normalised(x: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def all_reduce(count: int, tokens: int) -> Case:
    parts = random(count, tokens, WIDTH)
    return _case(
        _ranks(count),
        lambda own, i: wootz.all_reduce(parts[own.rank], own),
        lambda: parts.float().sum(0),
        nccl=lambda own, i: _nccl(parts[own.rank], own),
    )


def all_reduce_norm(format: str, count: int, tokens: int) -> Case:
    """With the residual, the norm and a quantiser."""
    ranks, parts, norm = _ranks(count), random(count, tokens, WIDTH), wootz.Norm(random(WIDTH), EPS)
    residuals = torch.zeros_like(parts)
    quantizer = wootz.Quantizer(format, torch.full((1, 1), 0.02, device="cuda") if format != "fp8-block" else None)

    def fused(own: Peers, i: int) -> Any:
        return wootz.all_reduce(parts[own.rank], own, residual=residuals[own.rank], norm=norm, quantize=quantizer)

    def finish(total: Tensor, own: Peers) -> Any:
        return wootz.quantize(wootz.rms_norm(total, *norm, residual=residuals[own.rank]), quantizer)

    def separate(own: Peers, i: int) -> Any:
        return finish(wootz.all_reduce(parts[own.rank], own), own)

    def check() -> None:
        """A norm's last bit may move a code."""
        ours, _, theirs = ranks.run(partial(fused, i=0)), residuals.zero_(), ranks.run(partial(separate, i=0))
        if any(
            (a.data.view(torch.uint8) != b.data.view(torch.uint8)).float().mean() > 0.01
            for a, b in zip(ours, theirs, strict=True)
        ):
            raise RuntimeError("the result is wrong: its codes are not those of the separate ops")

    nccl = {"nccl": lambda own, i: finish(_nccl(parts[own.rank], own), own)} if ranks.peers[0].group else {}
    return Case(fused, check, rivals={"separate": separate, **nccl}, ranks=ranks)


def _behind(ranks: LocalRanks, op: Callable[..., Tensor]) -> Case:
    """`op(rank, i, reduce=)` and a norm. "alone" is the op, and "separate" sends its result from another launch."""
    norm = wootz.Norm(None, EPS)
    return _case(
        ranks,
        lambda own, i: op(own.rank, i, reduce=wootz.Reduction(own, norm=norm)),
        lambda: _normalised(torch.stack([op(rank, 0) for rank in range(ranks.count)]).float().sum(0)),
        separate=lambda own, i: wootz.all_reduce(op(own.rank, i), own, norm=norm),
        alone=lambda own, i: op(own.rank, i),
        nccl=lambda own, i: wootz.rms_norm(_nccl(op(own.rank, i), own), *norm),
    )


def _rotating(count: int, n: int, k: int, format: str | None) -> Callable[[int, int], wootz.PackedWeight]:
    """The weight of a rank's i-th call."""
    sets = -(-sets_for(n * k) // count) * count
    weights = [wootz.pack(random(n, k, scale=k**-0.5), format) for _ in range(sets)]
    return lambda rank, i: weights[(i * count + rank) % sets]


def linear_all_reduce(count: int, tokens: int) -> Case:
    """A rank's share of the attention's output, in block FP8."""
    k = HEADS_WIDTH // count // 128 * 128
    weight = _rotating(count, WIDTH, k, "fp8-block")
    x = [wootz.quantize(own, q) if (q := weight(0, 0).quantizer) else own for own in random(count, tokens, k)]
    return _behind(_ranks(count), lambda rank, i, **reduce: wootz.linear(x[rank], weight(rank, i), **reduce))


def moe_all_reduce(count: int, tokens: int) -> Case:
    """The top 8 of 64 experts and a shared one, in NVFP4, of DeepSeek's width over 8 ranks."""
    gate_up, down = random(65, 512, WIDTH, scale=WIDTH**-0.5), random(65, WIDTH, 256, scale=1 / 16)
    experts = wootz.pack_experts(gate_up[1:], down[1:], "nvfp4", shared=(gate_up[0], down[0]))
    x, routings = random(count, tokens, WIDTH), [wootz.route(random(tokens, 64), 8) for _ in range(64)]
    return _behind(
        _ranks(count),
        lambda rank, i, **reduce: wootz.moe(x[rank], experts, *routings[(i * count + rank) % 64], **reduce),
    )


def all_reduce_qkv_a(count: int, tokens: int) -> Case:
    """Into the GEMM that follows. With "late", that loads no weights until the all-reduce has ended."""
    parts, norm, weight = random(count, tokens, WIDTH), wootz.Norm(None, EPS), _rotating(count, QKV_A, WIDTH, None)
    ranks, same = _ranks(count), weight(0, 0)

    def into(w: Any, own: Peers) -> Any:
        return wootz.linear(wootz.all_reduce(parts[own.rank], own, norm=norm), w)

    return _case(
        ranks,
        lambda own, i: into(weight(own.rank, i) if i else same, own),
        lambda: _normalised(parts.float().sum(0)) @ same.dequantize().T,
        late=lambda own, i: into(weight(own.rank, i).tensors[0], own),
        alone=lambda own, i: wootz.linear(parts[own.rank], weight(own.rank, i)),
    )


def rows() -> Iterator[Row]:
    real = [dist.get_world_size()] if dist.is_initialized() else []
    families: list[tuple[str, Callable[[int, int], Case], list[int], list[int]]] = [
        ("all_reduce", all_reduce, [2, 4, 8], [1, 16, 128, 512] + [2048] * bool(real)),
        ("all_reduce_fp8", partial(all_reduce_norm, "fp8-tensor"), [2, 4, 8], [1, 4, 16]),
        ("all_reduce_block", partial(all_reduce_norm, "fp8-block"), [2, 4, 8], [1, 4, 16]),
        ("all_reduce_nvfp4", partial(all_reduce_norm, "nvfp4"), [2, 4, 8], [1, 4, 16]),
        ("linear_all_reduce", linear_all_reduce, [2, 8], [1, 16, 512]),
        ("moe_all_reduce", moe_all_reduce, [2], [1, 16, 512]),
        ("all_reduce_qkv_a", all_reduce_qkv_a, [2], [1, 16]),
    ]
    for op, case, counts, batches in families:
        for count in real or counts:
            yield from (Row(op, f"{count}x{tokens}x{WIDTH}", partial(case, count, tokens)) for tokens in batches)
