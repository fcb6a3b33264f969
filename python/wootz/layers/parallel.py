"""A dense MLP and a mixture of experts side by side, each between norms of its own."""

from dataclasses import dataclass
from typing import Any

import torch

from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Addend, Hidden
from wootz.layers.mlp import Mlp, MlpConfig
from wootz.layers.moe import Moe, MoeConfig
from wootz.layers.norms import NormConfig
from wootz.layers.step import Step
from wootz.ops.norm import Norm, rms_norm


@dataclass(frozen=True)
class ParallelConfig:
    dense: MlpConfig
    sparse: MoeConfig
    norm: NormConfig

    def name(self, reader: WeightReader, layer: str) -> "Pending[Parallel]":
        hidden, norm = self.dense.hidden, self.norm
        scale = reader.tensor(f"{layer}.router.scale", hidden)
        return assemble(
            Parallel,
            dense=self.dense.name(reader, layer),
            sparse=self.sparse.name(reader, layer),
            router_norm=scale.then(lambda weight: Norm(weight * hidden**-0.5, norm.eps)),
            before_sparse=norm.name(reader, f"{layer}.pre_feedforward_layernorm_2", hidden),
            after_dense=norm.name(reader, f"{layer}.post_feedforward_layernorm_1", hidden),
            after_sparse=norm.name(reader, f"{layer}.post_feedforward_layernorm_2", hidden),
        )


@dataclass(frozen=True)
class Parallel:
    dense: Mlp
    sparse: Moe
    router_norm: Norm
    before_sparse: Norm
    after_dense: Norm
    after_sparse: Norm

    defers = False

    def addend(self, hidden: Hidden, norm: Norm | None, step: Step, layer: int) -> Addend:
        """It is for a block that has a norm after it, and every rank has all of it."""
        both = rms_norm(hidden.total(self.dense.addend(hidden, norm, step, layer)), *self.after_dense)
        logits = self.sparse.router(hidden.settled(), self.router_norm, torch.float32)
        sparse = self.sparse.routed(hidden.normalized(self.before_sparse), logits, step.tokens(layer))
        # Only the sum is wanted of this.
        rms_norm(hidden.total(sparse), *self.after_sparse, residual=both, x_weight=self.after_sparse.weight)

        def addend(**_: Any) -> Any:
            return both

        return addend
