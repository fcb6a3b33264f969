from torch import Tensor

from wootz._library import call, native
from wootz._tensors import copy_back, dense, flat, stored


def rope(
    positions: Tensor,
    q: Tensor,
    k: Tensor | None,
    cos_sin: Tensor,
    *,
    interleaved: bool = False,
    v: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    slots: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    v_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Rotates the first rotary_dim values of each head of `q` and `k` in place.

    Args:
        positions: [tokens], int32 or int64: rows of `cos_sin`. The CPU refuses others, and a GPU clamps them.
        q, k: [tokens, heads, dim].
        cos_sin: [positions, rotary_dim], cosines and then sines, in float32 or the dtype of `q`.
        interleaved: Whether pairs are neighbours, rather than rotary_dim / 2 apart.
        v, k_cache, v_cache, slots: All or none. The rotated `k`, and `v`, are copied to the caches
            [pages, page_size, kv_heads, dim] at `slots` (page * page_size + offset). A slot outside them is skipped.
            The caches are in the dtype of `k`, or in FP8, which saturates.
        q_weight, k_weight, v_weight, eps, offset: An `rms_norm` of each head, before the rotation. Only the cache gets
            that of `v`.
        k_scale, v_scale: What is stored is divided by these: float32, one or one for each KV head.
    """
    dense_q, dense_k = dense(q), dense(k)
    call(
        native.rope,
        dense(positions), dense_q, dense_k, dense(cos_sin), interleaved, dense(v), stored(k_cache), stored(v_cache),
        dense(slots), dense(q_weight), dense(k_weight), dense(v_weight), eps, offset, flat(k_scale), flat(v_scale),
    )  # fmt: skip
    copy_back(q, dense_q)
    copy_back(k, dense_k)


def mla_rope(
    positions: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    interleaved: bool = True,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    cache_scale: Tensor | None = None,
) -> None:
    """`rope` for MLA: rotates `q_rope` and `k_rope` in place, and writes `latent` and `k_rope` to the cache.

    Args:
        q_rope: [tokens, heads, 64].
        latent, k_rope: [tokens, 512] and [tokens, 64].
        cache: [pages, page_size, 576], in their dtype or in FP8.
        weight, eps: An RMS norm of `latent`. Only the cache gets the result.
        cache_scale: One float32, which divides what is stored.
    """
    dense_q, dense_k = dense(q_rope), dense(k_rope)
    call(
        native.mla_rope,
        dense(positions), dense_q, dense(latent), dense_k, dense(cos_sin), interleaved, stored(cache), dense(slots),
        dense(weight), eps, flat(cache_scale),
    )  # fmt: skip
    copy_back(q_rope, dense_q)
    copy_back(k_rope, dense_k)
