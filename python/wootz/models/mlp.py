"""The second half of a layer: one gated MLP, or a mixture of them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from wootz.checkpoint.config import MixtureConfig, ModelConfig
from wootz.checkpoint.projection import Projection
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.ops.experts import PackedExperts
from wootz.ops.moe import moe, route
from wootz.ops.quantize import Quantized, Quantizer


@dataclass(frozen=True)
class Mlp:
    gate_up: Projection
    down: Projection

    @staticmethod
    def name(reader: WeightReader, c: ModelConfig, own: str, width: int) -> "Pending[Mlp]":
        gate_up = {f"{own}.gate_proj": width, f"{own}.up_proj": width}
        return assemble(
            Mlp,
            gate_up=reader.projection(gate_up, c.hidden, bias=c.mlp_bias, gated=True),
            down=reader.projection({f"{own}.down_proj": c.hidden}, width, bias=c.mlp_bias),
        )

    @property
    def quantizer(self) -> Quantizer | None:
        """For the op that makes the input."""
        return self.gate_up.quantizer

    def add_to(self, hidden: Tensor, x: Tensor | Quantized) -> None:
        self.down.add_to(hidden, self.gate_up.gated(x))


@dataclass(frozen=True)
class Mixture:
    config: MixtureConfig
    router: Projection
    experts: PackedExperts
    bias: Tensor | None = None
    shared: Mlp | None = None  # If it cannot be packed with the others.

    quantizer = None  # The router needs the input as it is.

    @staticmethod
    def name(reader: WeightReader, c: ModelConfig, m: MixtureConfig, own: str) -> "Pending[Mixture]":
        routed, shared, bias = (
            f"{own}.experts",
            (f"{own}.shared_experts", m.shared_width),
            f"{own}.gate.e_score_correction_bias",
        )
        joined = m.shared_width > 0 and reader.can_join(*shared, routed, c.hidden, m.width)
        return assemble(
            functools.partial(Mixture, m),
            router=reader.projection({f"{own}.gate": m.experts}, c.hidden, quantize=False),
            experts=reader.experts(routed, m.experts, c.hidden, m.width, shared if joined else None),
            bias=reader.tensor(bias, m.experts, dtype=torch.float32) if m.biased else None,
            shared=Mlp.name(reader, c, *shared) if m.shared_width and not joined else None,
        )

    def add_to(self, hidden: Tensor, x: Tensor) -> None:
        m = self.config
        weights, ids = route(
            self.router(x, torch.float32), m.top_k, scoring=m.scoring, bias=self.bias, groups=m.groups,
            top_groups=m.top_groups, renormalize=m.renormalize, scale=m.scale,
        )  # fmt: skip
        moe(x, self.experts, weights, ids, residual=hidden, out=hidden)
        if self.shared:
            self.shared.add_to(hidden, x)
