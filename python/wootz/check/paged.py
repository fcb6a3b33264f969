"""Batches for both attentions, and their comparison with float64."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz.check import oracles
from wootz.check.tensors import assert_rounded, int32, laid_out, nans, randn

FP8 = torch.float8_e4m3fn


class Paged:
    """Requests of (queries, keys) in shuffled pages. Unused slots, and page 0, which pads the table, hold NaN."""

    def __init__(
        self, requests: Sequence[tuple[int, int]], heads: int = 4, kv_heads: int = 2, dim: int = 64, page: int = 16,
        dtype: torch.dtype = torch.bfloat16, layout: str = "dense", by_head: bool = False, value_dim: int | None = None,
        fp8: bool = False,
    ) -> None:  # fmt: skip
        self.q_lens, kv_lens = [q for q, _ in requests], [kv for _, kv in requests]
        self.q = randn(sum(self.q_lens), heads, dim, dtype=dtype, layout=layout)
        self.starts = None if set(self.q_lens) == {1} else int32([0, *itertools.accumulate(self.q_lens)])
        pages = [-(-length // page) for length in kv_lens]
        self.table, self.kv_lens = torch.zeros(len(requests), max(pages) + 1, dtype=torch.int32), int32(kv_lens)
        self.places = []
        for row, own, length in zip(self.table, (torch.randperm(sum(pages)) + 1).split(pages), kv_lens, strict=True):
            row[: len(own)] = own
            self.places.append((own[torch.arange(length) // page], torch.arange(length) % page))

        def cache(width: int) -> Tensor:
            values = nans(sum(pages) + 1, page, kv_heads, width, dtype=dtype)
            used = tuple(torch.cat(indices) for indices in zip(*self.places, strict=True))
            values[used] = randn(sum(kv_lens), kv_heads, width, dtype=dtype, scale=8 if fp8 else 1)
            values = values.to(FP8 if fp8 else dtype)
            return (
                laid_out(values.transpose(1, 2).contiguous(), layout).transpose(1, 2)
                if by_head
                else laid_out(values, layout)
            )

        self.k, self.v = cache(dim), cache(value_dim or dim)
        self.k_scale, self.v_scale = (torch.rand(count) / 8 + 0.05 if fp8 else None for count in (kv_heads, 1))

    def run(self, **options: Any) -> Any:
        return wootz.attention(
            self.q, self.k, self.v, self.table, self.kv_lens, q_starts=self.starts, k_scale=self.k_scale,
            v_scale=self.v_scale, **options,
        )  # fmt: skip

    def check(
        self, split_len: int | None = None, max_q_len: int | None = None, plan: Tensor | None = None, **options: Any
    ) -> None:
        out = nans(*self.q.shape[:2], self.v.shape[3], dtype=self.q.dtype)
        _, lse = self.run(return_lse=True, out=out, split_len=split_len, max_q_len=max_q_len, plan=plan, **options)
        self.compare(out, lse, **options)

    def compare(self, out: Tensor, lse: Tensor, **options: Any) -> None:
        k, v = (
            cache.double() * (1 if scale is None else scale.double()[:, None])
            for cache, scale in ((self.k, self.k_scale), (self.v, self.v_scale))
        )
        requests = zip(self.q.split(self.q_lens), self.places, strict=True)
        exact, size, exact_lse = zip(
            *(oracles.attention(q, k[at], v[at], **options) for q, at in requests), strict=True
        )
        # Tensor cores take the softmax's weights in the dtype of the queries.
        arithmetic = 2**-16 + (torch.finfo(out.dtype).eps / 2 if out.is_cuda else 0)
        assert_rounded(out, torch.cat(exact), arithmetic * torch.cat(size))
        assert_rounded(lse, torch.cat(exact_lse, 1), 2**-15)


class Latent(Paged):
    """The same for MLA."""

    def __init__(
        self,
        requests: Sequence[tuple[int, int]],
        heads: int = 16,
        latent: int = 512,
        rope: int = 64,
        page: int = 64,
        pair: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(requests, heads, 1, latent + rope, page, value_dim=1, **options)
        self.v, self.v_scale, self.pair = self.k[..., :latent], self.k_scale, pair or (latent, rope) != (512, 64)

    def run(self, scale: float | None = None, **options: Any) -> Any:
        latent, dim = self.v.shape[3], self.k.shape[3]
        q = (self.q[..., :latent].clone(), self.q[..., latent:].clone()) if self.pair else self.q
        return wootz.mla_attention(
            q, self.k[:, :, 0], self.table, self.kv_lens, q_starts=self.starts,
            scale=dim**-0.5 if scale is None else scale, cache_scale=self.k_scale, **options,
        )  # fmt: skip
