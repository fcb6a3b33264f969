"""The two ways to attend over a latent cache, with queries as [tokens, heads, key_dim + rope_dim]."""

from typing import NamedTuple

import torch
from torch import Tensor

from wootz.layers.step import Cache, Requests
from wootz.ops.attention import attention, mla_attention
from wootz.ops.cache import gather_cache
from wootz.ops.linear import linear
from wootz.ops.packing import pack
from wootz.ops.weights import PackedWeight
from wootz.runtime import is_batch_invariant

# From so many queries on, it is less work to expand every key than to multiply in the latent's width.
EXPANDING_QUERIES = 160
EXPANDED_BYTES = 1 << 29  # Heads take turns to stay within this.


class Expansion(NamedTuple):
    """From the latent to each head's keys and values."""

    both: Tensor  # [heads, key_dim + value_dim, latent]
    from_keys: PackedWeight  # The keys' rows, transposed.
    to_values: PackedWeight

    @staticmethod
    def of(weight: Tensor, heads: int, key_dim: int) -> "Expansion":
        both = weight.unflatten(0, (heads, -1))
        return Expansion(both, pack(both[:, :key_dim].mT), pack(both[:, key_dim:], copy=False))

    def attend(
        self, scale: float, cache_scale: Tensor | None, q: Tensor, cache: Cache, requests: Requests,
        plan: Tensor | None, out: Tensor,
    ) -> None:  # fmt: skip
        """Given the scales, an `Attend`."""
        if requests.keys is not None and (requests.max_q_len >= EXPANDING_QUERIES or is_batch_invariant()):
            return self._expanded(scale, cache_scale, q, cache[0], requests, requests.keys, out)
        # The queries are taken into the latent's space, and the results out of it.
        key_dim = self.from_keys.spec.k
        x = mla_attention(
            (linear(q[..., :key_dim], self.from_keys), q[..., key_dim:]), cache[0], requests.page_table,
            requests.kv_lens, scale=scale, q_starts=requests.q_starts, max_q_len=requests.max_q_len,
            cache_scale=cache_scale, plan=plan,
        )  # fmt: skip
        linear(x, self.to_values, out=out)

    def _expanded(
        self, scale: float, cache_scale: Tensor | None, q: Tensor, cache: Tensor, requests: Requests, keys: int,
        out: Tensor,
    ) -> None:  # fmt: skip
        both, key_dim, rank = self.both, self.from_keys.spec.k, self.to_values.spec.k
        starts = torch.nn.functional.pad(requests.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
        stored = gather_cache(cache, requests.page_table, starts, keys, scale=cache_scale, dtype=q.dtype)
        latent, k_rope = stored[:, :rank], stored[:, None, rank:]
        at_once = max(EXPANDED_BYTES // (keys * (both.shape[1] + q.shape[2]) * q.element_size()), 1)
        for own_q, weight, own_out in zip(q.split(at_once, 1), both.split(at_once), out.split(at_once, 1), strict=True):
            k, v = linear(latent, weight.flatten(0, 1)).unflatten(1, weight.shape[:2]).tensor_split([key_dim], dim=2)
            attention(
                own_q, torch.cat([k, k_rope.expand(-1, len(weight), -1)], 2), v, None, requests.kv_lens,
                q_starts=requests.q_starts, kv_starts=starts[:-1], max_q_len=requests.max_q_len, scale=scale,
                out=own_out,
            )  # fmt: skip
