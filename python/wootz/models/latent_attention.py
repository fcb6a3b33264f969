"""DeepSeek's multi-head latent attention (MLA), whose keys and values are linear in one small cached vector."""

import functools
from dataclasses import dataclass, replace

from torch import Tensor

from wootz.checkpoint.config import LatentConfig, ModelConfig
from wootz.checkpoint.projection import Projection
from wootz.checkpoint.split import Extent
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.models.batch import Pass
from wootz.models.expansion import EXPANDING_QUERIES, Expansion
from wootz.models.hidden import Hidden
from wootz.ops.norm import Norm
from wootz.ops.rope import mla_rope
from wootz.runtime import is_batch_invariant

LATENT_EPS = 1e-6  # Whatever the config says of the other norms.


@dataclass(frozen=True)
class LatentAttention:
    config: ModelConfig  # With this rank's heads.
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
        heads = reader.split.among(c.heads, "attention heads")
        own, q_width = f"model.layers.{layer}.self_attn", heads.times(m.key_dim + c.head_dim)
        first: dict[str, Extent] = {f"{own}.q_a_proj": m.q_rank} if m.q_rank else {f"{own}.q_proj": q_width}
        first[f"{own}.kv_a_proj_with_mqa"] = m.kv_rank + c.head_dim
        both = reader.floats(f"{own}.kv_b_proj", heads.times(m.key_dim + m.value_dim), m.kv_rank)
        transposed_bytes = both.nbytes * m.key_dim // (m.key_dim + m.value_dim)
        return assemble(
            functools.partial(
                LatentAttention, replace(c, heads=heads.size), m, (m.key_dim + c.head_dim) ** -0.5 * c.rope.score_gain
            ),
            norm=reader.tensor(f"model.layers.{layer}.input_layernorm.weight", c.hidden),
            first=reader.projection(first, c.hidden, bias=c.qkv_bias, unbiased=f"{own}.q_proj"),
            kv_norm=reader.tensor(f"{own}.kv_a_layernorm.weight", m.kv_rank),
            expansion=Pending(both.nbytes + transposed_bytes, lambda: Expansion.of(both.read(), heads.size, m.key_dim)),
            out=reader.projection({f"{own}.o_proj": c.hidden}, heads.times(m.value_dim), bias=c.out_bias),
            cache_scale=reader.cache_scale(own, "k", 1),
            q_norm=reader.tensor(f"{own}.q_a_layernorm.weight", m.q_rank) if m.q_rank else None,
            queries=reader.projection({f"{own}.q_b_proj": q_width}, m.q_rank) if m.q_rank else None,
        )

    def add_to(self, hidden: Hidden, caches: tuple[Tensor, ...], step: Pass) -> None:
        c, m, batch, (cache,) = self.config, self.latent, step.batch, caches
        first = self.first(*hidden.read(Norm(self.norm, c.eps), self.first.quantizer), adapters=batch.adapters)
        q, latent, k_rope = first.tensor_split([-m.kv_rank - c.head_dim, -c.head_dim], dim=1)
        if self.queries:
            q = self.queries(q, Norm(self.q_norm, LATENT_EPS), adapters=batch.adapters)
        q = q.unflatten(1, (c.heads, -1))
        mla_rope(
            batch.positions, q[..., m.key_dim :], latent, k_rope, step.cos_sin, cache, batch.slots,
            interleaved=m.interleaved, weight=self.kv_norm, eps=LATENT_EPS, cache_scale=self.cache_scale,
        )  # fmt: skip
        if batch.keys is not None and (batch.max_q_len >= EXPANDING_QUERIES or is_batch_invariant()):
            x = self.expansion.expanded(q, cache, batch, self.scale, self.cache_scale)
        else:
            x = self.expansion.absorbed(q, cache, batch, self.scale, self.cache_scale, step.plan())
        hidden.add(functools.partial(self.out.addend, x.flatten(1), batch.adapters))
