"""FlashAttention 2's forward calls on Wootz's kernels, so that an engine switches by changing an import.

None of them waits for the device, and so all can be captured in CUDA graphs.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz._tensors import expect_dims, expect_shape

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_BATCHED = "batch", "seqlen", "heads", "dim"
_SPLIT_UNIT = 64  # Of `split_len`.


def _options(
    op: str, max_seqlen_q: int, softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float,
    alibi_slopes: Tensor | None, dropout_p: float = 0.0,
) -> dict[str, Any]:  # fmt: skip
    """As `wootz.attention` takes them."""
    if dropout_p:
        raise ValueError(f"{op}: dropout_p is {dropout_p}, expected 0, as Wootz has no dropout")
    if alibi_slopes is not None:
        raise ValueError(f"{op}: alibi_slopes is given, expected None, as Wootz has no ALiBi")
    left, right = window_size
    if not causal and 0 < right < max_seqlen_q - 1:
        raise ValueError(
            f"{op}: window_size is {tuple(window_size)}, expected a right side of 0 or -1, as Wootz's queries see "
            "either none of the later keys or all"
        )
    return {
        "max_q_len": max_seqlen_q, "scale": softmax_scale, "causal": bool(causal or right == 0),
        "window": left + 1 if left >= 0 else None, "softcap": max(softcap, 0.0),
    }  # fmt: skip


def _expect_indices(op: str, name: str, x: Tensor | None, q: Tensor, *shape: int) -> None:
    if x is not None and (x.dtype, x.device) != (torch.int32, q.device):
        raise ValueError(f"{op}: {name} is {x.dtype} on {x.device}, expected torch.int32 on {q.device}")
    if x is not None:
        expect_shape(op, name, x, shape)


def _expect_table(op: str, block_table: Tensor | None, q: Tensor, batch: int) -> None:
    if block_table is not None:
        expect_dims(op, "block_table", block_table, "batch", "blocks")
        _expect_indices(op, "block_table", block_table, q, batch, block_table.shape[1])


def _counting(count: int, like: Tensor, step: int = 1) -> Tensor:
    return torch.arange(0, count * step, step, dtype=torch.int32, device=like.device)


def _flash_lse(lse: Tensor) -> Tensor:
    """FlashAttention gives +inf for a query with no keys."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, lengths: Tensor, return_lse: bool, **options: Any
) -> Any:
    """For requests that all have as many queries."""
    batch, queries = q.shape[:2]
    starts = _counting(batch + 1, q, queries) if queries > 1 else None if queries else lengths.new_zeros(batch + 1)
    result = wootz.attention(q.flatten(0, 1), k, v, table, lengths, q_starts=starts, return_lse=return_lse, **options)
    if not return_lse:
        return torch.unflatten(result, 0, (batch, queries))
    lse = torch.unflatten(_flash_lse(result[1]), 1, (batch, queries))
    return torch.unflatten(result[0], 0, (batch, queries)), lse.transpose(0, 1).contiguous()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention for a batch of sequences of one length. The result is shaped as `q`.

    Args:
        q: [batch, queries, heads, dim]. They are the last positions of the keys.
        k, v: [batch, keys, kv_heads, dim].
        dropout_p, alibi_slopes: Anything but their defaults raises.
        softmax_scale: 1 / sqrt(dim) by default.
        window_size: How many keys a query sees before and after its own, or -1 for all. `causal` makes the second 0.
            Any other second number raises, unless it is so large that it hides no key.
        softcap: If it is positive, scores become softcap * tanh(score / softcap).
        deterministic: Either value is met, as the same inputs always give the same bits.
        return_attn_probs: Return the result, the log-sum-exp as float32 [batch, heads, queries], and an empty tensor.
            FlashAttention too fills that only under dropout.
    """
    op = "flash_attn_func"
    expect_dims(op, "q", q, *_BATCHED)
    for name, x in ("k", k), ("v", v):
        expect_dims(op, name, x, *_BATCHED)
        expect_shape(op, name, x, (q.shape[0], *k.shape[1:3], x.shape[3]))
    options = _options(op, q.shape[1], softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p)
    result = _attend(
        q, k, v, None, q.new_full(q.shape[:1], k.shape[1], dtype=torch.int32), return_attn_probs, **options
    )
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention for sequences of any lengths, which lie back to back. The other arguments are `flash_attn_func`'s.

    Args:
        q: [tokens, heads, dim]. The log-sum-exp is [heads, tokens].
        k, v: [keys, kv_heads, dim], or with a `block_table` [blocks, block_size, kv_heads, dim].
        cu_seqlens_q, cu_seqlens_k: [batch + 1] int32: where each sequence begins, and where the last ends.
        max_seqlen_q, max_seqlen_k: Upper bounds on the lengths. Wootz measures those on the device, so they change no
            result.
        block_table: [batch, blocks per sequence] int32.
    """
    op = "flash_attn_varlen_func"
    expect_dims(op, "q", q, "tokens", "heads", "dim")
    for name, x in ("k", k), ("v", v):
        expect_dims(op, name, x, *(("keys",) if block_table is None else ("blocks", "block_size")), "kv_heads", "dim")
    for name, x in ("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k):
        _expect_indices(op, name, x, q, max(cu_seqlens_q.numel(), 1))
    _expect_table(op, block_table, q, cu_seqlens_q.shape[0] - 1)
    options = _options(op, max_seqlen_q, softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p)
    result = wootz.attention(
        q, k, v, block_table, cu_seqlens_k.diff(), q_starts=cu_seqlens_q, return_lse=return_attn_probs,
        kv_starts=cu_seqlens_k[:-1] if block_table is None else None, **options,
    )  # fmt: skip
    return (result[0], _flash_lse(result[1]), q.new_empty(0)) if return_attn_probs else result


_KVCACHE = "flash_attn_with_kvcache"


def _expect_under(what: str, indices: Tensor, end: int) -> None:
    """On the CPU. A GPU cannot be asked without waiting for it, so there the caller bounds them."""
    if indices.is_cpu and not torch.compiler.is_compiling() and len(wrong := indices[(indices < 0) | (indices >= end)]):
        raise ValueError(f"{_KVCACHE}: {what} {int(wrong[0])}, expected 0 to {end - 1}")


@dataclasses.dataclass(frozen=True)
class _Cache:
    """A cache without a block table has one page for each request."""

    k: Tensor
    v: Tensor
    table: Tensor | None

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def pages(self) -> Tensor:
        return _counting(self.k.shape[0], self.k)[:, None] if self.table is None else self.table

    def write(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        """On a GPU, a key that has no room is dropped."""
        _expect_under("cache_seqlens puts a new key at position", positions, self.capacity)
        size, inside = self.k.shape[1], positions.clamp(0, self.capacity - 1)
        pages = self.pages().gather(1, (inside // size).long())
        _expect_under("cache_batch_idx or block_table has", pages, self.k.shape[0])
        slots = torch.add((inside % size).long(), pages, alpha=size).masked_fill(inside != positions, -1)
        wootz.write_cache(k.flatten(0, 1), v.flatten(0, 1), self.k, self.v, slots.flatten())

    def attend(self, q: Tensor, ends: Tensor, firsts: Tensor | None, return_lse: bool, **options: Any) -> Any:
        if firsts is None:
            return _attend(q, self.k, self.v, self.table, ends, return_lse, **options)
        starts = torch.add(firsts, self.pages()[:, 0], alpha=self.k.shape[1])
        k, v = self.k.flatten(0, 1), self.v.flatten(0, 1)
        return _attend(q, k, v, None, ends - firsts, return_lse, kv_starts=starts, **options)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """A copy. Only the rows in use are joined into the table that `rope` takes, as the whole may be large."""
    _expect_under("cache_seqlens needs rotary_cos at row", positions, cos.shape[0])
    rows = positions.expand(x.shape[:2]).flatten().clamp(0, cos.shape[0] - 1)
    x, table = x.clone(memory_format=torch.contiguous_format), torch.cat([cos[rows], sin[rows]], 1)
    wootz.rope(_counting(rows.shape[0], x), x.flatten(0, 1), None, table, interleaved=interleaved)
    return x


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends any new keys and values to a cache, and attends over it. The other arguments are `flash_attn_func`'s.

    Args:
        k_cache, v_cache: [rows, capacity, kv_heads, dim], or with a `block_table` [blocks, block_size, kv_heads, dim].
        k, v: [batch, new keys, kv_heads, dim]. They are written from `cache_seqlens` on, which is not advanced.
        rotary_cos, rotary_sin: [positions, rotary_dim / 2], to rotate copies of `q` and `k` from `cache_seqlens` on.
            With neither `causal` nor a window, all queries have that first position.
        cache_seqlens: One int, or [batch] int32: where each request's keys end before this call. By default the cache
            is full.
        cache_batch_idx: [batch] int32: each request's row of a cache without a `block_table`.
        cache_leftpad: [batch] int32: where each request's keys begin in such a cache.
        block_table: [batch, blocks per request] int32. Blocks may have any size.
        rotary_interleaved: Whether the rotated pairs are neighbours, rather than rotary_dim / 2 apart.
        num_splits: Sum the keys in so many fixed parts of the capacity. With 0, the kernel divides the work.
        return_softmax_lse: Also return the log-sum-exp, as float32 [batch, heads, queries].
    """
    op = _KVCACHE
    for name, x in ("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v):
        if x is not None:
            expect_dims(op, name, x, *_BATCHED)
    given = {
        "k": k, "v": v, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "cache_seqlens": cache_seqlens,
        "cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad,
    }  # fmt: skip
    needs = {"k": ("v", "cache_seqlens"), "v": ("k",), "rotary_cos": ("rotary_sin", "k"), "rotary_sin": ("rotary_cos",)}
    for name, others in needs.items():
        if given[name] is not None and any(given[other] is None for other in others):
            raise ValueError(f"{op}: {name} is given, expected it only with {' and '.join(others)}")
    batch, queries = q.shape[:2]
    for name, x in ("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad):
        if x is not None and block_table is not None:
            raise ValueError(f"{op}: {name} is given, expected none with a block_table")
        _expect_indices(op, name, x, q, batch)
    _expect_table(op, block_table, q, batch)
    if num_splits < 0:
        raise ValueError(f"{op}: num_splits is {num_splits}, expected 0 or more")

    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if table is None and k_cache.shape[0] < batch:
        raise ValueError(f"{op}: k_cache has {k_cache.shape[0]} rows, expected one for each of {batch} requests")
    cache = _Cache(k_cache[:batch], v_cache[:batch], None) if table is None else _Cache(k_cache, v_cache, table)
    ends = cache.capacity if cache_seqlens is None else cache_seqlens
    ends = ends if isinstance(ends, Tensor) else q.new_full((batch,), ends, dtype=torch.int32)
    _expect_indices(op, "cache_seqlens", ends, q, batch)
    options = _options(op, queries, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if num_splits:
        options["split_len"] = _SPLIT_UNIT * max(math.ceil(cache.capacity / num_splits / _SPLIT_UNIT), 1)

    if k is not None and v is not None:
        for name, x, own in ("k", k, k_cache), ("v", v, v_cache):
            expect_shape(op, name, x, (batch, k.shape[1], *own.shape[2:]))
        # An empty batch has the other arguments checked before the cache is written.
        wootz.attention(q[:0].flatten(0, 1), k_cache[:0], v_cache[:0], None, ends[:0], **options)
        positions = ends[:, None] + _counting(max(queries, k.shape[1]), q)
        if rotary_cos is not None and rotary_sin is not None:
            expect_dims(op, "rotary_cos", rotary_cos, "positions", "rotary_dim / 2")
            rotary = rotary_cos, expect_shape(op, "rotary_sin", rotary_sin, rotary_cos.shape), rotary_interleaved
            ordered = causal or max(window_size) >= 0
            q = _rotated(q, positions[:, : queries if ordered else 1], *rotary)
            k = _rotated(k, positions[:, : k.shape[1]], *rotary)
        cache.write(k, v, positions[:, : k.shape[1]])
        ends = ends + k.shape[1]
    return cache.attend(q, ends, cache_leftpad, return_softmax_lse, **options)
