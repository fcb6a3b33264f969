"""Multi-head latent attention (MLA), whose keys and values are linear in one small cached vector."""

import functools
from dataclasses import dataclass, replace

from torch import Tensor

from wootz.checkpoint.rope import Rope
from wootz.checkpoint.split import Extent, Split
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.expansion import Expansion
from wootz.layers.hidden import Addend, Hidden
from wootz.layers.projection import Projection
from wootz.layers.step import CacheSpec, Step
from wootz.ops.norm import Norm
from wootz.ops.rope import mla_rope

LATENT_EPS = 1e-6  # Whatever the config says of the other norms.


@dataclass(frozen=True)
class MlaConfig:
    """A key is `key_dim` values from the latent, and then `rope_dim` rotated ones."""

    hidden: int
    heads: int
    q_rank: int | None
    kv_rank: int
    key_dim: int
    rope_dim: int
    value_dim: int
    rope: Rope
    interleaved: bool
    bias: bool

    @property
    def ropes(self) -> list[Rope]:
        return [self.rope]

    def cache(self, split: Split) -> CacheSpec:
        return CacheSpec(((self.kv_rank + self.rope_dim,),))

    def name(self, reader: WeightReader, layer: str) -> "Pending[Mla]":
        c, own, heads = self, f"{layer}.self_attn", reader.split.among(self.heads, "attention heads")
        q_width = heads.times(c.key_dim + c.rope_dim)
        first: dict[str, Extent] = {f"{own}.q_a_proj": c.q_rank} if c.q_rank else {f"{own}.q_proj": q_width}
        first[f"{own}.kv_a_proj_with_mqa"] = c.kv_rank + c.rope_dim
        both = reader.floats(f"{own}.kv_b_proj", heads.times(c.key_dim + c.value_dim), c.kv_rank)
        transposed_bytes = both.nbytes * c.key_dim // (c.key_dim + c.value_dim)
        return assemble(
            functools.partial(Mla, replace(c, heads=heads.size)),
            first=Projection.name(reader, first, c.hidden, bias=c.bias, unbiased=f"{own}.q_proj"),
            kv_norm=reader.tensor(f"{own}.kv_a_layernorm.weight", c.kv_rank),
            expansion=Pending(both.nbytes + transposed_bytes, lambda: Expansion.of(both.read(), heads.size, c.key_dim)),
            out=Projection.name(reader, {f"{own}.o_proj": c.hidden}, heads.times(c.value_dim), bias=c.bias),
            cache_scale=reader.cache_scale(own, "k", 1),
            q_norm=reader.tensor(f"{own}.q_a_layernorm.weight", c.q_rank) if c.q_rank else None,
            queries=Projection.name(reader, {f"{own}.q_b_proj": q_width}, c.q_rank) if c.q_rank else None,
        )


@dataclass(frozen=True)
class Mla:
    config: MlaConfig  # With this rank's heads.
    first: Projection  # To the queries or their own latent, the latent, and the rotated part of the key.
    kv_norm: Tensor
    expansion: Expansion
    out: Projection
    cache_scale: Tensor | None
    q_norm: Tensor | None = None
    queries: Projection | None = None

    defers = False

    def addend(self, hidden: Hidden, norm: Norm | None, step: Step, layer: int) -> Addend:
        c, tokens, (cache,) = self.config, step.tokens(layer), step.cache(layer)
        first = self.first(*hidden.read(norm, self.first.quantizer), adapters=tokens.adapters)
        q, latent, k_rope = first.tensor_split([-c.kv_rank - c.rope_dim, -c.rope_dim], dim=1)
        if self.queries:
            q = self.queries(q, Norm(self.q_norm, LATENT_EPS), adapters=tokens.adapters)
        q, scale = q.unflatten(1, (c.heads, -1)), (c.key_dim + c.rope_dim) ** -0.5 * c.rope.score_gain
        mla_rope(
            tokens.positions, q[..., c.key_dim :], latent, k_rope, step.cos_sin(c.rope), cache, tokens.slots,
            interleaved=c.interleaved, weight=self.kv_norm, eps=LATENT_EPS, cache_scale=self.cache_scale,
        )  # fmt: skip
        out = q.new_empty((len(q), c.heads, c.value_dim))
        step.attend(layer, functools.partial(self.expansion.attend, scale, self.cache_scale), q, out)
        return functools.partial(self.out.addend, out.flatten(1), tokens.adapters)
