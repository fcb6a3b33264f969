"""Grouped-query attention."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from wootz.checkpoint.split import Split
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.formats.quantize import FP8, Quantized, fused_scale
from wootz.layers.hidden import Hidden
from wootz.layers.projection import Projection
from wootz.layers.step import Cache, CacheSpec, Requests, Step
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
    sinks: bool = False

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
            sinks=reader.tensor(f"{own}.sinks", heads, dtype=torch.float32) if self.sinks else None,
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
    sinks: Tensor | None = None

    def add_to(self, hidden: Hidden, norm: Norm, step: Step, layer: int) -> None:
        c, tokens = self.config, step.tokens(layer)
        qkv = self.qkv(*hidden.read(norm, self.qkv.quantizer), adapters=tokens.adapters)
        q, k, v = qkv.unflatten(1, (-1, c.head_dim)).split([c.heads, c.kv_heads, c.kv_heads], dim=1)
        rotate = functools.partial(
            rope, tokens.positions, q, k, step.cos_sin, q_weight=self.q_norm, k_weight=self.k_norm, eps=c.eps
        )
        x: Tensor | Quantized
        if engines := step.own_attention(layer):
            rotate()
            x = engines(q, k, v)
        else:
            k_cache, v_cache = step.cache(layer)
            rotate(
                v=v, k_cache=k_cache, v_cache=v_cache, slots=tokens.slots, k_scale=self.k_scale, v_scale=self.v_scale
            )
            scale = fused_scale("attention", self.out.quantizer, None)
            step.attend(layer, self._attend, q, out := q.new_empty(q.shape, dtype=None if scale is None else FP8))
            x = out.flatten(1) if scale is None else Quantized(out.flatten(1), scale, dtype=q.dtype)
        hidden.add(functools.partial(self.out.addend, x, tokens.adapters))

    def _attend(self, q: Tensor, cache: Cache, requests: Requests, plan: Tensor | None, out: Tensor) -> None:
        attention(
            q, cache[0], cache[1], requests.page_table, requests.kv_lens, q_starts=requests.q_starts,
            max_q_len=requests.max_q_len, window=self.config.window, k_scale=self.k_scale, v_scale=self.v_scale,
            sinks=self.sinks, plan=plan, out=out, quantize=self.out.quantizer if out.dtype == FP8 else None,
        )  # fmt: skip
