"""Linear attention by the gated delta rule, which keeps a state of fixed size in place of keys."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from wootz.checkpoint.rope import Rope
from wootz.checkpoint.split import Rows, Share, Split
from wootz.checkpoint.weights import Pending, WeightReader, assemble, concatenated
from wootz.formats.quantize import Quantized
from wootz.layers.hidden import Addend, Hidden
from wootz.layers.projection import Projection
from wootz.layers.step import Cache, Requests, StateSpec, Step
from wootz.ops.delta import delta_rule
from wootz.ops.norm import Norm


@dataclass(frozen=True)
class DeltaConfig:
    hidden: int
    key_heads: int
    group: int  # The value heads of each.
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    by_key_head: bool = False  # Whether its projections are fused, with all that belongs to a key head together.

    @property
    def ropes(self) -> list[Rope]:
        return []

    @property
    def widths(self) -> list[int]:
        """Of a key head's q, k, v and z."""
        return [self.key_dim] * 2 + [self.group * self.value_dim] * 2

    def _heads(self, split: Split) -> Share:
        return split.among(self.key_heads, "heads of linear attention")

    def cache(self, split: Split) -> StateSpec:
        heads = self._heads(split).size
        return StateSpec(
            self.taps - 1, heads * sum(self.widths[:3]), (heads * self.group, self.value_dim, self.key_dim)
        )

    def name(self, reader: WeightReader, layer: str) -> "Pending[Delta]":
        c, own, heads = self, f"{layer}.linear_attn", self._heads(reader.split)
        (*qkv, z), value_heads = (heads.times(width) for width in c.widths), heads.times(c.group)
        channels = Share.stacked(*qkv)
        inputs: Rows = {f"{own}.in_proj_qkv": channels, f"{own}.in_proj_z": z}
        gates: Rows = {f"{own}.in_proj_b": value_heads, f"{own}.in_proj_a": value_heads}
        if c.by_key_head:
            inputs, gates = (
                {f"{own}.in_proj_qkvz": heads.times(sum(c.widths))},
                {f"{own}.in_proj_ba": value_heads.times(2)},
            )
        taps = concatenated([reader.tensor(f"{own}.conv1d.weight", part, 1, c.taps) for part in channels])
        return assemble(
            functools.partial(Delta, replace(c, key_heads=heads.size)),
            inputs=Projection.name(reader, inputs, c.hidden),
            gates=Projection.name(reader, gates, c.hidden, quantize=False, lossless=False),
            out=Projection.name(reader, {f"{own}.out_proj": c.hidden}, z),
            conv_weight=taps.then(lambda weight: weight.squeeze(1)),
            a_log=reader.tensor(f"{own}.A_log", value_heads, dtype=torch.float32),
            dt_bias=reader.tensor(f"{own}.dt_bias", value_heads, dtype=torch.float32),
            norm_weight=reader.tensor(f"{own}.norm.weight", c.value_dim),
        )


@dataclass(frozen=True)
class Delta:
    config: DeltaConfig  # With this rank's heads.
    inputs: Projection  # To q, k, v and z.
    gates: Projection  # To b and a. It is small, and seldom quantised.
    out: Projection
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor

    @property
    def defers(self) -> bool:
        return self.inputs.defers and self.gates.defers and self.out.defers

    def addend(self, hidden: Hidden, norm: Norm | None, step: Step, layer: int) -> Addend:
        c, adapters = self.config, step.tokens(layer).adapters
        x, norm = hidden.read(norm)
        if self.inputs.quantizer:  # Its norm gives codes, so the gates need their own.
            inputs, gates = self.inputs(x, norm, adapters=adapters), self.gates(x, norm, adapters=adapters)
        else:
            x, inputs = self.inputs.with_input(x, norm, adapters=adapters)
            gates = self.gates(x, adapters=adapters)
        shape = len(x), c.key_heads * c.widths[3]
        quantizer = self.out.quantizer
        out = quantizer.empty(x, shape) if quantizer and quantizer.is_fp8_by_rows else x.new_empty(shape)
        step.recur(layer, self._recur, inputs, gates, *([out] if isinstance(out, Tensor) else out))
        return functools.partial(self.out.addend, out, adapters)

    def _parts(self, x: Tensor, widths: list[int]) -> list[Tensor]:
        """Each is [tokens, key_heads, its width]."""
        heads = self.config.key_heads
        if self.config.by_key_head:
            return list(x.unflatten(1, (heads, -1)).split(widths, dim=2))
        return [own.unflatten(1, (heads, -1)) for own in x.split([heads * width for width in widths], dim=1)]

    def _recur(self, cache: Cache, requests: Requests, inputs: Tensor, gates: Tensor, *out: Tensor) -> None:
        c, (histories, states) = self.config, cache
        (q, k, *values), (b, a) = self._parts(inputs, c.widths), self._parts(gates, [c.group] * 2)
        v, z = (own.unflatten(2, (c.group, -1)) for own in values)
        codes = Quantized(out[0], out[1], dtype=q.dtype) if len(out) > 1 else None
        delta_rule(
            q, k, v, a, b, states, requests.page_table, requests.kv_lens, q_starts=requests.q_starts,
            max_q_len=requests.max_q_len, conv_weight=self.conv_weight, conv_states=histories, a_log=self.a_log,
            dt_bias=self.dt_bias, z=z, norm_weight=self.norm_weight, eps=c.eps, accepted=requests.accepted,
            checkpoints=requests.checkpoints, quantize=self.out.quantizer if codes else None, out=codes or out[0],
        )  # fmt: skip
