"""The second half of a layer: one gated MLP, or a mixture of them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wootz.checkpoint.config import MixtureConfig, ModelConfig
from wootz.checkpoint.projection import Projection
from wootz.checkpoint.split import Share
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.models.hidden import Hidden
from wootz.ops.experts import PackedExperts
from wootz.ops.moe import moe, route
from wootz.ops.norm import Norm


@dataclass(frozen=True)
class Mlp:
    gate_up: Projection
    down: Projection
    activation: str

    @staticmethod
    def name(reader: WeightReader, c: ModelConfig, own: str, whole: int) -> "Pending[Mlp]":
        width = reader.split.columns(whole, f"columns of {own}")
        gate_up = {f"{own}.gate_proj": width, f"{own}.up_proj": width}
        return assemble(
            functools.partial(Mlp, activation=c.activation),
            gate_up=reader.projection(gate_up, c.hidden, bias=c.mlp_bias, gated=True),
            down=reader.projection({f"{own}.down_proj": c.hidden}, width, bias=c.mlp_bias),
        )

    def add_to(self, hidden: Hidden, norm: Norm, adapters: Tensor | None) -> None:
        hidden.add(self.addend(*hidden.read(norm, self.gate_up.quantizer), adapters))

    def addend(self, x: Tensor, norm: Norm | None, adapters: Tensor | None) -> Callable[..., Any]:
        activated = self.gate_up.gated(x, norm, self.down.quantizer, adapters, self.activation)
        return functools.partial(self.down.addend, activated, adapters)


@dataclass(frozen=True)
class Mixture:
    config: MixtureConfig
    activation: str
    router: Projection
    experts: PackedExperts
    bias: Tensor | None = None
    shared: Mlp | None = None  # If it cannot be packed with the others.
    expert_map: Tensor | None = None

    @staticmethod
    def name(reader: WeightReader, c: ModelConfig, m: MixtureConfig, own: str) -> "Pending[Mixture]":
        routed, shared, bias = f"{own}.experts", f"{own}.shared_experts", f"{own}.gate.e_score_correction_bias"
        split, whole = reader.split, reader.split.expert_parallel and reader.split.ranks > 1
        count = split.among(m.experts, "experts") if whole else Share.of(m.experts)
        width = Share.of(m.width) if whole else split.columns(m.width, f"columns of {routed}")
        joined = m.shared_width > 0 and not whole and reader.can_join(shared, m.shared_width, routed, c.hidden, m.width)

        def expert_map() -> Tensor:
            places = torch.full((m.experts,), -1, dtype=torch.int32, device=reader.device)
            count.cut(places).copy_(torch.arange(count.size))
            return places

        return assemble(
            functools.partial(Mixture, m, c.activation),
            router=reader.projection({f"{own}.gate": m.experts}, c.hidden, quantize=False, adapt=False),
            experts=reader.experts(
                routed, count, c.hidden, width, (shared, width.times(m.shared_width // m.width)) if joined else None
            ),
            bias=reader.tensor(bias, m.experts, dtype=torch.float32) if m.biased else None,
            shared=Mlp.name(reader, c, shared, m.shared_width) if m.shared_width and not joined else None,
            expert_map=Pending(4 * m.experts, expert_map) if whole else None,
        )

    def add_to(self, hidden: Hidden, norm: Norm, adapters: Tensor | None) -> None:
        m, (states, undone) = self.config, hidden.read(norm)
        x = torch.empty_like(states) if undone else states
        weights, ids = route(
            self.router(states, undone, torch.float32, x if undone else None), m.top_k, scoring=m.scoring,
            bias=self.bias, groups=m.groups, top_groups=m.top_groups, renormalize=m.renormalize, scale=m.scale,
        )  # fmt: skip

        def addend(residual: Tensor | None = None, **options: Any) -> Any:
            if self.shared:
                residual = self.shared.addend(x, None, adapters)(residual=residual, out=residual)
            return moe(
                x,
                self.experts,
                weights,
                ids,
                activation=self.activation,
                expert_map=self.expert_map,
                residual=residual,
                **options,
            )

        hidden.add(addend)
