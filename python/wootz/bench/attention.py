"""Attention over shuffled pages. A shape is requests x length, after heads and queries for MLA."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz.bench.case import Case, Row, expect_close, random, sets_for

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
LATENT, ROPE, MLA_PAGE, MLA_SCALE = 512, 64, 64, 0.135234
CHECKED_QUERIES = 128
TOLERANCE = 2**-7  # Both the softmax's weights and the result are rounded to bfloat16.


class Requests:
    def __init__(self, lengths: Sequence[int], queries: int, page: int) -> None:
        self.lengths, self.queries, self.tokens = lengths, queries, len(lengths) * queries
        pages = [-(-length // page) for length in lengths]
        self.pages = sum(pages)
        own = torch.randperm(self.pages, dtype=torch.int32).split(pages)
        self.table = torch.nn.utils.rnn.pad_sequence(list(own), batch_first=True).cuda()
        self.kv_lens = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        starts = None if queries == 1 else torch.arange(0, self.tokens + 1, queries, dtype=torch.int32, device="cuda")
        self.options: dict[str, Any] = {
            "q_starts": starts,
            "max_q_len": queries,
            "plan": wootz.attention_plan(self.kv_lens, q_starts=starts),
        }
        self.pairs = sum(queries * (length - (queries - 1) / 2) for length in lengths)  # Of a query and a key.

    def check(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> None:
        """Some queries of the first and last requests."""
        picked = torch.linspace(0, self.queries - 1, min(self.queries, CHECKED_QUERIES), device="cuda").long()
        for request in {0, len(self.lengths) - 1}:
            length, tokens = self.lengths[request], request * self.queries + picked
            keys, values = (cache[self.table[request]].flatten(0, 1)[:length].float() for cache in (k, v))
            scores = torch.einsum("thgd,khd->hgtk", q[tokens].float().unflatten(1, (k.shape[2], -1)), keys) * scale
            unseen = torch.arange(length, device="cuda") > (length - self.queries + picked)[:, None]
            weights = scores.masked_fill_(unseen, -torch.inf).softmax(-1)
            expect_close(out[tokens], torch.einsum("hgtk,khd->thgd", weights, values).flatten(1, 2), TOLERANCE)


def _caches(dtype: torch.dtype, *shape: int) -> list[Tensor]:
    return [random(*shape).to(dtype) for _ in range(sets_for(torch.Size(shape).numel() * dtype.itemsize))]


def _scale(dtype: torch.dtype) -> Tensor | None:
    return torch.ones(1, device="cuda") if dtype.itemsize == 1 else None


def gqa(lengths: Sequence[int], queries: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    batch, scale = Requests(lengths, queries, PAGE), _scale(dtype)
    q, out = random(batch.tokens, HEADS, DIM), random(batch.tokens, HEADS, DIM)
    caches = _caches(dtype, 2, batch.pages, PAGE, KV_HEADS, DIM)

    def call(i: int) -> Tensor:
        k, v = caches[i % len(caches)]
        wootz.attention(q, k, v, batch.table, batch.kv_lens, k_scale=scale, v_scale=scale, out=out, **batch.options)
        return out

    return Case(
        call,
        lambda: batch.check(call(0), q, caches[0][0], caches[0][1], DIM**-0.5),
        nbytes=caches[0].nbytes + q.nbytes + out.nbytes,
        flops=4 * batch.pairs * HEADS * DIM,
    )


def mla(heads: int, queries: int, lengths: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> Case:
    batch, scale = Requests(lengths, queries, MLA_PAGE), _scale(dtype)
    q, out = random(batch.tokens, heads, LATENT + ROPE), random(batch.tokens, heads, LATENT)
    caches = _caches(dtype, batch.pages, MLA_PAGE, LATENT + ROPE)

    def call(i: int) -> Tensor:
        cache = caches[i % len(caches)]
        wootz.mla_attention(
            q, cache, batch.table, batch.kv_lens, scale=MLA_SCALE, cache_scale=scale, out=out, **batch.options
        )
        return out

    return Case(
        call,
        lambda: batch.check(call(0), q, caches[0][:, :, None], caches[0][:, :, None, :LATENT], MLA_SCALE),
        nbytes=caches[0].nbytes + q.nbytes + out.nbytes,
        flops=2 * batch.pairs * heads * (2 * LATENT + ROPE),
    )


def rows() -> Iterator[Row]:
    fp8 = torch.float8_e4m3fn
    for count, length in (16, 1024), (4, 4096), (1, 16384):
        yield Row("gqa_prefill", f"{count}x{length}", functools.partial(gqa, [length] * count, length))
    yield Row("gqa_prefill_fp8", "4x4096", functools.partial(gqa, [4096] * 4, 4096, fp8))
    for count, length in (1, 1024), (1, 8192), (1, 65536), (16, 1024), (16, 8192), (128, 4096):
        yield Row("gqa_decode", f"{count}x{length}", functools.partial(gqa, [length] * count, 1))
    yield Row("gqa_decode", "1x65536+63x1024", functools.partial(gqa, [65536] + [1024] * 63, 1))
    yield Row("gqa_decode_fp8", "16x8192", functools.partial(gqa, [8192] * 16, 1, fp8))
    for heads, queries in (16, 1), (16, 2), (128, 1), (128, 2):
        for count in 1, 32, 128:
            shape = f"h{heads}q{queries}_{count}x4096"
            yield Row("mla_decode", shape, functools.partial(mla, heads, queries, [4096] * count))
        yield Row("mla_decode_fp8", shape, functools.partial(mla, heads, queries, [4096] * count, fp8))
