"""A mixture of experts (MoE), with any shared expert."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wootz.checkpoint.split import Share
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Hidden
from wootz.layers.mlp import Mlp, MlpConfig
from wootz.layers.projection import Projection
from wootz.layers.step import Step
from wootz.ops.activation import ALPHA
from wootz.ops.experts import PackedExperts
from wootz.ops.moe import moe, route
from wootz.ops.norm import Norm


@dataclass(frozen=True)
class MoeConfig:
    """`scoring` to `scale` are arguments of `wootz.route`, and the two that follow of `wootz.moe`."""

    hidden: int
    width: int
    activation: str
    experts: int
    top_k: int
    shared_width: int = 0
    biased: bool = False  # Whether its choice is corrected.
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0
    alpha: float = ALPHA
    limit: float | None = None
    router: str = "gate"  # Its name within the layer's MLP.
    linear_bias: bool = False  # Of the router and of the experts.

    def name(self, reader: WeightReader, layer: str) -> "Pending[Moe]":
        c, split, whole = self, reader.split, reader.split.expert_parallel and reader.split.ranks > 1
        routed, shared, gate = (f"{layer}.mlp.{own}" for own in ("experts", "shared_experts", c.router))
        count = split.among(c.experts, "experts") if whole else Share.of(c.experts)
        width = Share.of(c.width) if whole else split.columns(c.width, f"columns of {routed}")
        joined = c.shared_width > 0 and not whole and reader.can_join(shared, c.shared_width, routed, c.hidden, c.width)
        apart = MlpConfig(c.hidden, c.shared_width, c.activation, module="mlp.shared_experts")

        def expert_map() -> Tensor:
            places = torch.full((c.experts,), -1, dtype=torch.int32, device=reader.device)
            count.cut(places).copy_(torch.arange(count.size))
            return places

        return assemble(
            functools.partial(Moe, c),
            router=Projection.name(
                reader, {gate: c.experts}, c.hidden, bias=c.linear_bias, quantize=False, lossless=False, adapt=False
            ),
            experts=reader.experts(
                routed,
                count,
                c.hidden,
                width,
                (shared, width.times(c.shared_width // c.width)) if joined else None,
                c.linear_bias,
            ),
            bias=reader.tensor(f"{gate}.e_score_correction_bias", c.experts, dtype=torch.float32) if c.biased else None,
            shared=apart.name(reader, layer) if c.shared_width and not joined else None,
            expert_map=Pending(4 * c.experts, expert_map) if whole else None,
        )


@dataclass(frozen=True)
class Moe:
    config: MoeConfig
    router: Projection
    experts: PackedExperts
    bias: Tensor | None = None
    shared: Mlp | None = None  # If it cannot be packed with the others.
    expert_map: Tensor | None = None

    def add_to(self, hidden: Hidden, norm: Norm, step: Step, layer: int) -> None:
        c, tokens, (states, undone) = self.config, step.tokens(layer), hidden.read(norm)
        x = torch.empty_like(states) if undone else states
        weights, ids = route(
            self.router(states, undone, torch.float32, x if undone else None), c.top_k, scoring=c.scoring,
            bias=self.bias, groups=c.groups, top_groups=c.top_groups, renormalize=c.renormalize, scale=c.scale,
            padding=tokens.padding,
        )  # fmt: skip

        def addend(residual: Tensor | None = None, **options: Any) -> Any:
            if self.shared:
                residual = self.shared.addend(x, None, tokens.adapters)(residual=residual, out=residual)
            options |= {"activation": c.activation, "expert_map": self.expert_map, "residual": residual}
            return moe(x, self.experts, weights, ids, alpha=c.alpha, limit=c.limit, **options)

        hidden.add(addend)
