"""DeepSeek's multi-head latent attention (MLA), whose keys and values are linear in one small cached vector."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.checkpoint.config import LatentConfig, ModelConfig
from wootz.checkpoint.projection import Projection
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.models.batch import Batch, Pass
from wootz.models.rope_table import yarn_gain
from wootz.ops.attention import attention, mla_attention
from wootz.ops.cache import gather_cache
from wootz.ops.linear import linear
from wootz.ops.norm import Norm
from wootz.ops.packing import pack
from wootz.ops.rope import mla_rope
from wootz.ops.weights import PackedWeight
from wootz.runtime import is_batch_invariant

LATENT_EPS = 1e-6  # Whatever the config says of the other norms.

# From so many queries on, it is less work to expand every key than to multiply in the latent's width.
EXPANDING_QUERIES = 160
EXPANDED_BYTES = 1 << 30  # Heads take turns to stay within this.


class Expansion(NamedTuple):
    """From the latent to each head's keys and values."""

    both: Tensor  # [heads, key_dim + value_dim, latent]
    from_keys: PackedWeight  # The keys' rows, transposed.
    to_values: PackedWeight

    @staticmethod
    def of(weight: Tensor, heads: int, key_dim: int) -> "Expansion":
        both = weight.unflatten(0, (heads, -1))
        return Expansion(both, pack(both[:, :key_dim].mT.contiguous()), pack(both[:, key_dim:]))


@dataclass(frozen=True)
class LatentAttention:
    config: ModelConfig
    latent: LatentConfig
    scale: float
    norm: Tensor
    first: Projection  # To the queries or their own latent, the latent, and the rotated part of the key.
    kv_norm: Tensor
    expansion: Expansion
    out: Projection
    cache_scale: Tensor | None
    q_norm: Tensor | None = None
    queries: Projection | None = None

    @staticmethod
    def name(reader: WeightReader, c: ModelConfig, m: LatentConfig, layer: int) -> "Pending[LatentAttention]":
        own, q_width = f"model.layers.{layer}.self_attn", c.heads * (m.key_dim + c.head_dim)
        first = {f"{own}.q_a_proj": m.q_rank} if m.q_rank else {f"{own}.q_proj": q_width}
        first[f"{own}.kv_a_proj_with_mqa"] = m.kv_rank + c.head_dim
        both = reader.floats(f"{own}.kv_b_proj", c.heads * (m.key_dim + m.value_dim), m.kv_rank)
        transposed_bytes = both.nbytes * m.key_dim // (m.key_dim + m.value_dim)
        stretched = c.rope.get("rope_type", "default") != "default" and c.rope.get("mscale_all_dim")
        gain = yarn_gain(c.rope["factor"], c.rope["mscale_all_dim"]) if stretched else 1
        return assemble(
            functools.partial(LatentAttention, c, m, (m.key_dim + c.head_dim) ** -0.5 * gain**2),
            norm=reader.tensor(f"model.layers.{layer}.input_layernorm.weight", c.hidden),
            first=reader.projection(first, c.hidden, bias=c.qkv_bias, unbiased=f"{own}.q_proj"),
            kv_norm=reader.tensor(f"{own}.kv_a_layernorm.weight", m.kv_rank),
            expansion=Pending(both.nbytes + transposed_bytes, lambda: Expansion.of(both.read(), c.heads, m.key_dim)),
            out=reader.projection({f"{own}.o_proj": c.hidden}, c.heads * m.value_dim, bias=c.out_bias),
            cache_scale=reader.cache_scale(own, "k", 1),
            q_norm=reader.tensor(f"{own}.q_a_layernorm.weight", m.q_rank) if m.q_rank else None,
            queries=reader.projection({f"{own}.q_b_proj": q_width}, m.q_rank) if m.q_rank else None,
        )

    def add_to(self, hidden: Tensor, caches: tuple[Tensor, ...], step: Pass) -> None:
        c, m, batch, (cache,) = self.config, self.latent, step.batch, caches
        first = self.first(hidden, Norm(self.norm, c.eps), adapters=batch.adapters)
        q, latent, k_rope = first.tensor_split([-m.kv_rank - c.head_dim, -c.head_dim], dim=1)
        if self.queries:
            q = self.queries(q, Norm(self.q_norm, LATENT_EPS), adapters=batch.adapters)
        q = q.unflatten(1, (c.heads, -1))
        mla_rope(
            batch.positions, q[..., m.key_dim :], latent, k_rope, step.cos_sin, cache, batch.slots,
            interleaved=m.interleaved, weight=self.kv_norm, eps=LATENT_EPS, cache_scale=self.cache_scale,
        )  # fmt: skip
        if batch.keys is not None and (batch.max_q_len >= EXPANDING_QUERIES or is_batch_invariant()):
            x = self._expanded(q, cache, batch, batch.keys)
        else:
            x = self._absorbed(q, cache, step)
        self.out.add_to(hidden, x.flatten(1), batch.adapters)

    def _absorbed(self, q: Tensor, cache: Tensor, step: Pass) -> Tensor:
        """The queries are taken into the latent's space, and the results out of it."""
        batch, key_dim = step.batch, self.latent.key_dim
        x = mla_attention(
            (linear(q[..., :key_dim], self.expansion.from_keys), q[..., key_dim:]), cache, batch.page_table,
            batch.kv_lens, scale=self.scale, q_starts=batch.q_starts, max_q_len=batch.max_q_len,
            cache_scale=self.cache_scale, plan=step.plan(),
        )  # fmt: skip
        values: Tensor = linear(x, self.expansion.to_values)
        return values

    def _expanded(self, q: Tensor, cache: Tensor, batch: Batch, keys: int) -> Tensor:
        m, both = self.latent, self.expansion.both
        starts = torch.nn.functional.pad(batch.kv_lens.cumsum(0, dtype=torch.int32), (1, 0))
        stored = gather_cache(cache, batch.page_table, starts, keys, scale=self.cache_scale, dtype=q.dtype)
        latent, k_rope = stored[:, : m.kv_rank], stored[:, None, m.kv_rank :]
        out = q.new_empty((*q.shape[:2], m.value_dim))
        at_once = max(EXPANDED_BYTES // (keys * (both.shape[1] + q.shape[2]) * q.element_size()), 1)
        for own_q, weight, own_out in zip(q.split(at_once, 1), both.split(at_once), out.split(at_once, 1), strict=True):
            k, v = linear(latent, weight.flatten(0, 1)).unflatten(1, weight.shape[:2]).tensor_split([m.key_dim], dim=2)
            attention(
                own_q, torch.cat([k, k_rope.expand(-1, len(weight), -1)], 2), v, None, batch.kv_lens,
                q_starts=batch.q_starts, kv_starts=starts[:-1], max_q_len=batch.max_q_len, scale=self.scale,
                out=own_out,
            )  # fmt: skip
        return out
