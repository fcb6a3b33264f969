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
from wootz.ops.norm import Norm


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

    def add_to(self, hidden: Tensor, norm: Norm, adapters: Tensor | None) -> None:
        self.add_result(hidden, hidden, norm, adapters)

    def add_result(self, hidden: Tensor, x: Tensor, norm: Norm | None, adapters: Tensor | None) -> None:
        self.down.add_to(hidden, self.gate_up.gated(x, norm, self.down.quantizer, adapters), adapters)


@dataclass(frozen=True)
class Mixture:
    config: MixtureConfig
    router: Projection
    experts: PackedExperts
    bias: Tensor | None = None
    shared: Mlp | None = None  # If it cannot be packed with the others.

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

    def add_to(self, hidden: Tensor, norm: Norm, adapters: Tensor | None) -> None:
        m, x = self.config, torch.empty_like(hidden)
        weights, ids = route(
            self.router(hidden, norm, torch.float32, x), m.top_k, scoring=m.scoring, bias=self.bias, groups=m.groups,
            top_groups=m.top_groups, renormalize=m.renormalize, scale=m.scale,
        )  # fmt: skip
        moe(x, self.experts, weights, ids, residual=hidden, out=hidden)
        if self.shared:
            self.shared.add_result(hidden, x, None, adapters)
