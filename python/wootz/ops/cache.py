"""Paged caches, apart from attention. `rope` and `mla_rope` write them too."""

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import copy_back, dense, flat, result, stored


def write_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """The cache write of `rope`, for keys that need no rotation."""
    call(
        native.write_cache,
        dense(k), dense(v), stored(k_cache), stored(v_cache), dense(slots), flat(k_scale), flat(v_scale),
    )  # fmt: skip


def gather_cache(
    cache: Tensor,
    page_table: Tensor,
    starts: Tensor,
    tokens: int,
    *,
    offsets: Tensor | None = None,
    scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Requests' tokens from a paged cache, back to back and dequantised. A token of no request or page gets 0.

    Args:
        cache: [pages, page_size, kv_heads, dim], or MLA's [pages, page_size, dim].
        starts: [batch + 1] int32: each request's rows of the result, which has `tokens`.
        offsets: [batch] int32: the position of each request's first row. By default 0.
        scale: What stored values are multiplied by: float32, one or one for each KV head.
        dtype: By default the cache's, or bfloat16 for FP8.
    """
    if cache.dim() not in (3, 4):
        raise ValueError(f"gather_cache: cache has shape {list(cache.shape)}, expected 3 or 4 dimensions")
    if out is None and dtype is None:
        dtype = torch.bfloat16 if cache.element_size() == 1 else cache.dtype
    out = result("gather_cache", out, cache, (tokens, *cache.shape[2:]), dtype)
    written = dense(out)
    rows, pages = (written, cache) if cache.dim() == 4 else (written.unsqueeze(1), cache.unsqueeze(2))
    call(native.gather_cache, rows, stored(pages), dense(page_table), dense(starts), dense(offsets), flat(scale))
    return copy_back(out, written)
