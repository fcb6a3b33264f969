"""A mixture of experts (MoE), with any shared expert."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wootz.checkpoint.split import Extent, Share
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Addend, Hidden
from wootz.layers.mlp import Mlp, MlpConfig
from wootz.layers.projection import Projection
from wootz.layers.step import Step, Tokens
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
    linear_bias: bool = False  # Of the router and of the experts.

    # Names within the layer.
    router: str = "mlp.gate"
    routed: str = "mlp.experts"
    shared: str = "mlp.shared_experts"
    shared_gate: str | None = None  # The layer whose sigmoid weighs the shared expert.
    expert_scales: str | None = None

    def name(self, reader: WeightReader, layer: str) -> "Pending[Moe]":
        c, split, whole = self, reader.split, reader.split.expert_parallel and reader.split.ranks > 1
        routed, shared, gate = (f"{layer}.{own}" for own in (c.routed, c.shared, c.router))
        count = split.among(c.experts, "experts") if whole else Share.of(c.experts)
        width = Share.of(c.width) if whole else split.columns(c.width, f"columns of {routed}")
        joined = c.shared_width > 0 and not whole and reader.can_join(shared, c.shared_width, routed, c.hidden, c.width)
        apart = MlpConfig(c.hidden, c.shared_width, c.activation, module=c.shared)
        logits: dict[str, Extent | list[Share]] = {gate: c.experts}
        if c.shared_gate:  # It is repeated until the rows of logits are aligned.
            logits[f"{layer}.{c.shared_gate}"] = [Share.of(1)] * (8 - c.experts % 8)

        def expert_map() -> Tensor:
            places = torch.full((c.experts,), -1, dtype=torch.int32, device=reader.device)
            count.cut(places).copy_(torch.arange(count.size))
            return places

        return assemble(
            functools.partial(Moe, c),
            router=Projection.name(
                reader, logits, c.hidden, bias=c.linear_bias, quantize=False, lossless=False, adapt=False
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
            expert_scales=reader.tensor(f"{layer}.{c.expert_scales}", c.experts, dtype=torch.float32)
            if c.expert_scales
            else None,
            expert_map=Pending(4 * c.experts, expert_map) if whole else None,
        )


@dataclass(frozen=True)
class Moe:
    config: MoeConfig
    router: Projection
    experts: PackedExperts
    bias: Tensor | None = None
    shared: Mlp | None = None  # If it cannot be packed with the others.
    expert_scales: Tensor | None = None
    expert_map: Tensor | None = None

    @property
    def defers(self) -> bool:
        return self.router.fuses and not self.shared

    def addend(self, hidden: Hidden, norm: Norm | None, step: Step, layer: int) -> Addend:
        x, logits = self.router.with_input(*hidden.read(norm), out_dtype=torch.float32)
        return self.routed(x, logits, step.tokens(layer))

    def routed(self, x: Tensor, logits: Tensor, tokens: Tokens) -> Addend:
        c = self.config
        shared_logits = logits[:, c.experts : c.experts + 1] if c.shared_gate else None
        weights, ids = route(
            logits[:, : c.experts], c.top_k, scoring=c.scoring, bias=self.bias, groups=c.groups,
            top_groups=c.top_groups, renormalize=c.renormalize, scale=c.scale, padding=tokens.padding,
            expert_scales=self.expert_scales, shared_logits=shared_logits,
        )  # fmt: skip

        def addend(residual: Tensor | None = None, **options: Any) -> Any:
            if self.shared and c.shared_gate:
                own = self.shared.of(x, None, tokens.adapters)().mul_(weights[:, c.top_k :])
                residual = own if residual is None else residual.add_(own)
            elif self.shared:
                residual = self.shared.of(x, None, tokens.adapters)(residual=residual, out=residual)
            options |= {"activation": c.activation, "expert_map": self.expert_map, "residual": residual}
            own = weights[:, : c.top_k] if self.shared else weights
            return moe(x, self.experts, own, ids, alpha=c.alpha, limit=c.limit, **options)

        return addend
