"""Grouped-query attention."""

import functools
from dataclasses import dataclass, replace

from torch import Tensor

from wootz.checkpoint.split import Split
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Hidden
from wootz.layers.projection import Projection
from wootz.layers.step import CacheSpec, Step
from wootz.ops.attention import attention
from wootz.ops.norm import Norm
from wootz.ops.rope import rope


@dataclass(frozen=True)
class AttentionConfig:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

    def cache(self, split: Split) -> CacheSpec:
        shape = split.heads(self.heads, self.kv_heads)[1].size, self.head_dim
        return CacheSpec((shape, shape), self.window)

    def name(self, reader: WeightReader, layer: str) -> "Pending[Attention]":
        own, (heads, kv_heads) = f"{layer}.self_attn", reader.split.heads(self.heads, self.kv_heads)
        q_width, kv_width = heads.times(self.head_dim), kv_heads.times(self.head_dim)
        qkv = {f"{own}.q_proj": q_width, f"{own}.k_proj": kv_width, f"{own}.v_proj": kv_width}
        return assemble(
            functools.partial(Attention, replace(self, heads=heads.size, kv_heads=kv_heads.size)),
            qkv=Projection.name(reader, qkv, self.hidden, bias=self.qkv_bias),
            out=Projection.name(reader, {f"{own}.o_proj": self.hidden}, q_width, bias=self.out_bias),
            k_scale=reader.cache_scale(own, "k", kv_heads),
            v_scale=reader.cache_scale(own, "v", kv_heads),
            q_norm=reader.tensor(f"{own}.q_norm.weight", self.head_dim) if self.qk_norm else None,
            k_norm=reader.tensor(f"{own}.k_norm.weight", self.head_dim) if self.qk_norm else None,
        )


@dataclass(frozen=True)
class Attention:
    config: AttentionConfig  # With this rank's heads.
    qkv: Projection
    out: Projection
    k_scale: Tensor | None
    v_scale: Tensor | None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None

    def add_to(self, hidden: Hidden, norm: Norm, step: Step, layer: int) -> None:
        c, batch, (k_cache, v_cache) = self.config, step.batch(layer), step.cache(layer)
        qkv = self.qkv(*hidden.read(norm, self.qkv.quantizer), adapters=batch.adapters)
        q, k, v = qkv.unflatten(1, (-1, c.head_dim)).split([c.heads, c.kv_heads, c.kv_heads], dim=1)
        rope(
            batch.positions, q, k, step.cos_sin, v=v, k_cache=k_cache, v_cache=v_cache, slots=batch.slots,
            q_weight=self.q_norm, k_weight=self.k_norm, eps=c.eps, k_scale=self.k_scale, v_scale=self.v_scale,
        )  # fmt: skip
        x = attention(
            q, k_cache, v_cache, batch.page_table, batch.kv_lens, q_starts=batch.q_starts, max_q_len=batch.max_q_len,
            window=c.window, k_scale=self.k_scale, v_scale=self.v_scale, plan=step.plan(layer),
            quantize=self.out.quantizer,
        )  # fmt: skip
        hidden.add(functools.partial(self.out.addend, x.flatten(1) if isinstance(x, Tensor) else x, batch.adapters))
