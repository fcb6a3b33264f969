from typing import Any

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import copy_back, dense, expect_dims, flat, result, stored
from wootz.formats.quantize import FP8, Quantized, Quantizer, fused_scale
from wootz.formats.quantize import quantize as quantize_op

UNPLANNED_REQUESTS = 32  # Kernels measure so many themselves.


def _window(op: str, window: int | None) -> int:
    if window is not None and window < 1:
        raise ValueError(f"{op}: window is {window}, expected 1 or more")
    return window or 0


class _Results:
    """What an attention returns, and the tensors that its kernel writes."""

    def __init__(
        self,
        op: str,
        out: Tensor | None,
        q: Tensor,
        width: int,
        with_lse: bool,
        quantize: str | Quantizer | None = None,
    ) -> None:
        tokens, heads, _ = q.shape
        self._quantize, self._dtype, self.scale = quantize, q.dtype, fused_scale(op, quantize, None)
        if out is not None and quantize is not None and (self.scale is None or out.dtype != FP8):
            raise ValueError(f"{op}: out is given, expected none with quantize=, or float8_e4m3fn with one given scale")
        self.out = result(op, out, q, (tokens, heads, width), None if self.scale is None else FP8)
        self.written = dense(self.out), q.new_empty((heads, tokens), dtype=torch.float32) if with_lse else None

    def finish(self) -> Any:
        written, lse = self.written
        out: Tensor | Quantized = copy_back(self.out, written)
        if self.scale is not None:
            out = Quantized(self.out.flatten(1), self.scale, dtype=self._dtype)
        elif self._quantize is not None:
            out = quantize_op(self.out.flatten(1), self._quantize)
        return out if lse is None else (out, lse)


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None,
    kv_lens: Tensor,
    *,
    q_starts: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_starts: Tensor | None = None,
    return_lse: bool = False,
    plan: Tensor | None = None,
    split_len: int | None = None,
    out: Tensor | None = None,
    quantize: str | Quantizer | None = None,
) -> Any:
    """softmax(scale * q k^T) v over a paged cache. A query with no keys gets 0.

    Args:
        q: [tokens, heads, dim]. Head h reads KV head h // (heads // kv_heads).
        k_cache, v_cache: [pages, page_size, kv_heads, dim], with any outer strides, in the dtype of `q` or in FP8
            (float8_e4m3fn, or uint8). Values may have another dim.
        page_table: [batch, pages per request] int32. With None, the caches are [batch, keys, kv_heads, dim], or
            [keys, kv_heads, dim] for all the requests.
        kv_lens: [batch] int32, counting the queries, which are a request's last positions.
        q_starts: [batch + 1] int32. By default each request has one query.
        max_q_len: The most queries of one request. It only affects speed.
        scale: 1 / sqrt(dim) by default.
        window: How many keys a query sees, its own included.
        softcap: Scores become softcap * tanh(score / softcap).
        k_scale, v_scale: What stored values are multiplied by: float32, one or one for each KV head.
        sinks: [heads]. One more score for each query, whose value is 0.
        kv_starts: [batch] int32: where each request begins in [keys, kv_heads, dim]. By default they lie back to back.
        return_lse: Also return the log-sum-exp of the scores: [heads, tokens] float32, base e, -inf for no keys.
        plan: From `attention_plan`. It only affects speed.
        split_len: Sum the keys in fixed splits of so many (a multiple of 64), which is batch-invariant.
        quantize: As in `wootz.quantize`, and the result is a `Quantized` [tokens, heads * dim]. When decoding, FP8 by
            one given scale takes no launch of its own. Only that format can have an `out`, which gets the codes.
    """
    expect_dims("attention", "q", q, "tokens", "heads", "dim")
    if page_table is None and k_cache.dim() == v_cache.dim() == 3:
        k_cache, v_cache = k_cache[None], v_cache[None]
        kv_starts = kv_lens.cumsum(0, dtype=torch.int32) - kv_lens if kv_starts is None else kv_starts
    expect_dims("attention", "v_cache", v_cache, "pages", "page_size", "kv_heads", "dim")
    results = _Results("attention", out, q, v_cache.shape[3], return_lse, quantize)
    call(
        native.attention,
        *results.written, dense(q), stored(k_cache), stored(v_cache), dense(page_table), dense(kv_lens),
        dense(q_starts), max(q.shape[2], 1) ** -0.5 if scale is None else scale, causal, _window("attention", window),
        softcap or 0.0, max_q_len or 0, split_len or 0, flat(k_scale), flat(v_scale), dense(sinks), dense(kv_starts),
        dense(plan), results.scale,
    )  # fmt: skip
    return results.finish()


def mla_attention(
    q: Tensor | tuple[Tensor, Tensor],
    cache: Tensor,
    page_table: Tensor | None,
    kv_lens: Tensor,
    *,
    scale: float,
    q_starts: Tensor | None = None,
    max_q_len: int | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    cache_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    plan: Tensor | None = None,
    split_len: int | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention of all heads over one latent cache, as [tokens, heads, 512]. The other arguments are `attention`'s.

    Args:
        q: [tokens, heads, 576], or its latent and rope parts as a pair, which may be narrower than 512 and 64.
        cache: [pages, page_size, 576], in the dtype of `q` or in FP8. A row is a key, and its latent part the value.
        cache_scale: One float32, which stored values are multiplied by.
    """
    if isinstance(q, Tensor):
        if q.dim() != 3 or q.shape[2] != 576:
            raise ValueError(f"mla_attention: q has shape {list(q.shape)}, expected [tokens, heads, 576] or a pair")
        q = q[..., :512], q[..., 512:]
    latent, rope = q
    expect_dims("mla_attention", "q", latent, "tokens", "heads", "latent")
    results = _Results("mla_attention", out, latent, latent.shape[2], return_lse)
    call(
        native.mla_attention,
        *results.written, dense(latent), dense(rope), stored(cache), dense(page_table), dense(kv_lens),
        dense(q_starts), scale, causal, _window("mla_attention", window), softcap or 0.0, max_q_len or 0,
        split_len or 0, flat(cache_scale), dense(sinks), dense(plan),
    )  # fmt: skip
    return results.finish()


def attention_plan(
    kv_lens: Tensor, *, q_starts: Tensor | None = None, window: int | None = None, out: Tensor | None = None
) -> Tensor:
    """Measures a batch once for all the layers of a step. With over 32 requests, that saves each a launch."""
    expect_dims("attention_plan", "kv_lens", kv_lens, "batch")
    out = result("attention_plan", out, kv_lens, (kv_lens.shape[0] + 1,), torch.int64)
    call(native.attention_plan, out, dense(kv_lens), dense(q_starts), _window("attention_plan", window))
    return out


def merge_attn_states(
    a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor, *, return_lse: bool = False, out: Tensor | None = None
) -> Any:
    """Attention over two sets of keys, from the same queries' attention over each.

    Args:
        a, b: [tokens, heads, dim]. `out` may be either.
        a_lse, b_lse: [heads, tokens] float32, base e. Where one is infinite, of either sign, its side has no effect.
    """
    expect_dims("merge_attn_states", "a", a, "tokens", "heads", "dim")
    results = _Results("merge_attn_states", out, a, a.shape[2], return_lse)
    call(native.merge_attn_states, *results.written, dense(a), dense(a_lse), dense(b), dense(b_lse))
    return results.finish()
