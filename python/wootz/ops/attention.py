from typing import Any

import torch
from torch import Tensor

from wootz._library import call, native
from wootz.ops._tensors import dense, result


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    q_starts: Tensor | None = None,
    max_q_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    split_len: int | None = None,
    out: Tensor | None = None,
) -> Any:
    """softmax(scale * q k^T) v over a paged cache. A query with no keys gets 0.

    Args:
        q: [tokens, heads, dim]. Head h reads KV head h // (heads // kv_heads).
        k_cache, v_cache: [pages, page_size, kv_heads, dim], with any outer strides.
        page_table: [batch, pages per request] int32.
        kv_lens: [batch] int32, counting the queries, which are a request's last positions.
        q_starts: [batch + 1] int32. By default each request has one query.
        max_q_len: The most queries of one request. It only affects speed.
        scale: 1 / sqrt(dim) by default.
        window: How many keys a query sees, its own included.
        softcap: Scores become softcap * tanh(score / softcap).
        return_lse: Also return the log-sum-exp of the scores: [heads, tokens] float32, base e, -inf for no keys.
        split_len: Split the keys every so many (a multiple of 64), whatever else is in the batch.
    """
    if q.dim() != 3:
        raise ValueError(f"attention: q has shape {list(q.shape)}, expected [tokens, heads, dim]")
    if window is not None and window < 1:
        raise ValueError(f"attention: window is {window}, expected 1 or more")
    tokens, heads, dim = q.shape
    out = result("attention", out, q, q.shape)
    lse = q.new_empty((heads, tokens), dtype=torch.float32) if return_lse else None
    call(
        native.attention,
        written := dense(out), lse, dense(q), k_cache, v_cache, dense(page_table), dense(kv_lens), dense(q_starts),
        max(dim, 1) ** -0.5 if scale is None else scale, causal, window or 0, softcap or 0.0, max_q_len or 0,
        split_len or 0,
    )  # fmt: skip
    if written is not out:
        out.copy_(written)
    return (out, lse) if return_lse else out
