"""Grouped-query attention."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from wootz.checkpoint.rope import Rope
from wootz.checkpoint.split import Rows, Share, Split
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.formats.quantize import FP8, Quantized, fused_scale
from wootz.layers.hidden import Addend, Hidden
from wootz.layers.norms import NormConfig
from wootz.layers.projection import Projection
from wootz.layers.step import Cache, CacheSpec, Requests, Step
from wootz.ops.activation import gate
from wootz.ops.attention import attention
from wootz.ops.collective import all_reduce
from wootz.ops.norm import Norm, rms_norm
from wootz.ops.rope import rope
from wootz.ranks.peers import Peers


@dataclass(frozen=True)
class AttentionConfig:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    norm: NormConfig
    rope: Rope
    scale: float
    q_rope: Rope | None = None  # If the queries have their own.
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    spans_heads: bool = False  # Whether those two norms are over all of a token's heads at once.
    v_norm: bool = False  # It has no weight.
    sinks: bool = False
    gated: bool = False  # Whether each head of q_proj is followed by a gate for its result.
    fused: bool = False  # Whether q, k and v are one qkv_proj.
    v_from_k: bool = False  # Whether k_proj makes the values too.
    local_images: bool = (
        False  # Whether an image's tokens see their later ones only if there is a window, and within it.
    )
    source: int | None = None  # The layer whose keys and values it reads, if it has none of its own.

    @property
    def ropes(self) -> list[Rope]:
        return [self.rope, self.q_rope or self.rope]

    def cache(self, split: Split) -> CacheSpec:
        shape = split.heads(self.heads, self.kv_heads)[1].size, self.head_dim
        return CacheSpec((shape, shape), self.window, self.source)

    def _qkv(self, own: str, q: Share, kv: Share) -> Rows:
        if self.fused:
            return {f"{own}.qkv_proj": Share.stacked(q, kv, kv)}
        keys: Rows = {f"{own}.k_proj": [kv, kv]} if self.v_from_k else {f"{own}.k_proj": kv, f"{own}.v_proj": kv}
        return {f"{own}.q_proj": q.times(1 + self.gated), **(keys if self.source is None else {})}

    def name(self, reader: WeightReader, layer: str) -> "Pending[Attention]":
        c, own, (heads, kv_heads) = self, f"{layer}.self_attn", reader.split.heads(self.heads, self.kv_heads)
        q_width, kv_width, has_keys = heads.times(c.head_dim), kv_heads.times(c.head_dim), c.source is None
        if not has_keys:
            reader.source.skip(f"{own}.{name}" for name in ("k_proj", "v_proj", "k_norm", "v_norm"))
        cached = own if has_keys else f"{layer.rpartition('.')[0]}.{c.source}.self_attn"

        def norm(side: str, width: Share) -> Pending[Tensor] | None:
            return reader.tensor(f"{own}.{side}_norm.weight", width if c.spans_heads else c.head_dim)

        # Of the ranks that have the same keys, the first counts them.
        counts_keys = heads.start % (c.heads // c.kv_heads) == 0
        shares = [1 / q_width.whole, counts_keys / kv_width.whole]
        return assemble(
            functools.partial(Attention, replace(c, heads=heads.size, kv_heads=kv_heads.size * has_keys)),
            qkv=Projection.name(reader, c._qkv(own, q_width, kv_width), c.hidden, bias=c.qkv_bias),
            out=Projection.name(reader, {f"{own}.o_proj": c.hidden}, q_width, bias=c.out_bias),
            k_scale=reader.cache_scale(cached, "k", kv_heads),
            v_scale=reader.cache_scale(cached, "v", kv_heads),
            q_norm=norm("q", q_width) if c.qk_norm else None,
            k_norm=norm("k", kv_width) if c.qk_norm and has_keys else None,
            v_norm=reader.constant([1 - c.norm.offset] * c.head_dim) if c.v_norm and has_keys else None,
            sinks=reader.tensor(f"{own}.sinks", heads, dtype=torch.float32) if c.sinks else None,
            shares=reader.constant(shares, torch.float32) if c.spans_heads and reader.split.ranks > 1 else None,
        )


@dataclass(frozen=True)
class Attention:
    config: AttentionConfig  # With the heads that this rank makes.
    qkv: Projection
    out: Projection
    k_scale: Tensor | None
    v_scale: Tensor | None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    v_norm: Tensor | None = None
    sinks: Tensor | None = None
    shares: Tensor | None = None  # What makes this rank's parts of two mean squares, from its sums for q and k.

    @property
    def defers(self) -> bool:
        return self.qkv.defers and self.out.defers and not self.config.spans_heads

    def addend(self, hidden: Hidden, norm: Norm | None, step: Step, layer: int) -> Addend:
        c, tokens, engines = self.config, step.tokens(layer), step.own_attention(layer)
        qkv = self.qkv(*hidden.read(norm, self.qkv.quantizer), adapters=tokens.adapters)
        q, k, v = qkv.unflatten(1, (-1, c.head_dim)).split([c.heads * (1 + c.gated), c.kv_heads, c.kv_heads], dim=1)
        q, gates = q.unflatten(1, (-1, 2)).unbind(2) if c.gated else (q, None)
        if c.spans_heads:
            self._normalize(q.flatten(1), k.flatten(1), hidden.peers)

        x: Tensor | Quantized
        if engines:
            self._rotate(step, layer, q, k)
            x = engines(q, k, v if self.v_norm is None else rms_norm(v, None, c.norm.eps))
        else:
            k_cache, v_cache = step.cache(layer)
            write = {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": tokens.slots, "v_weight": self.v_norm}
            write |= {"k_scale": self.k_scale, "v_scale": self.v_scale}
            self._rotate(step, layer, q, k, **write if c.kv_heads else {})
            scale = None if c.gated else fused_scale("attention", self.out.quantizer, None)
            step.attend(layer, self._attend, q, out := q.new_empty(q.shape, dtype=None if scale is None else FP8))
            x = out.flatten(1) if scale is None else Quantized(out.flatten(1), scale, dtype=q.dtype)
        if gates is not None and isinstance(x, Tensor):
            x = gate(x, gates, quantize=self.out.quantizer)
        return functools.partial(self.out.addend, x, tokens.adapters)

    def _normalize(self, q: Tensor, k: Tensor, peers: Peers | None) -> None:
        eps, both = self.config.norm.eps, ((q, self.q_norm), (k, self.k_norm))
        if self.shares is None:
            for x, weight in both:
                rms_norm(x, weight, eps, out=x)
            return
        lengths = torch.stack([torch.linalg.vector_norm(x, dim=1, dtype=torch.float32) for x in (q, k)], dim=1)
        scales = all_reduce(lengths.square_().mul_(self.shares), peers).add_(eps).rsqrt_()
        for (x, weight), scale in zip(both, scales.split(1, dim=1), strict=True):
            x.mul_(scale * weight)

    def _rotate(self, step: Step, layer: int, q: Tensor, k: Tensor, **options: Any) -> None:
        c, positions = self.config, step.tokens(layer).positions
        if c.qk_norm and not c.spans_heads:
            options |= {"q_weight": self.q_norm, "k_weight": self.k_norm, "eps": c.norm.eps, "offset": c.norm.offset}
        if c.q_rope:
            rope(positions, q, None, step.cos_sin(c.q_rope))
        rope(positions, q[:, :0] if c.q_rope else q, k, step.cos_sin(c.rope), **options)

    def _attend(self, q: Tensor, cache: Cache, requests: Requests, plan: Tensor | None, out: Tensor) -> None:
        c, quantizer = self.config, self.out.quantizer if out.dtype == FP8 else None
        attention(
            q, cache[0], cache[1], requests.page_table, requests.kv_lens, q_starts=requests.q_starts,
            max_q_len=requests.max_q_len, scale=c.scale, window=c.window, k_scale=self.k_scale, v_scale=self.v_scale,
            sinks=self.sinks, plan=plan, out=out, quantize=quantizer,
        )  # fmt: skip
