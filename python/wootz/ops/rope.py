from torch import Tensor

from wootz._library import call, native
from wootz.ops._tensors import dense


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
    eps: float = 1e-6,
) -> None:
    """Rotates the first rotary_dim values of each head of `q` and `k` in place.

    Args:
        positions: [tokens], int32 or int64.
        q, k: [tokens, heads, dim].
        cos_sin: [positions, rotary_dim], cosines and then sines, in float32 or the dtype of `q`.
        interleaved: Whether pairs are neighbours, rather than rotary_dim / 2 apart.
        v, k_cache, v_cache, slots: All or none. The rotated `k`, and `v`, are copied to the caches
            [pages, page_size, kv_heads, dim] at `slots` (page * page_size + offset). A slot outside them is skipped.
        q_weight, k_weight, eps: An RMS norm of each head, before the rotation.
    """
    dense_q, dense_k = dense(q), dense(k)
    call(
        native.rope,
        dense(positions), dense_q, dense_k, dense(cos_sin), interleaved,
        dense(v), k_cache, v_cache, dense(slots), dense(q_weight), dense(k_weight), eps,
    )  # fmt: skip
    for given, rotated in ((q, dense_q), (k, dense_k)):
        if given is not None and rotated is not None and rotated is not given:
            given.copy_(rotated)
