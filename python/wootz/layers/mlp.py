"""A gated MLP."""

import functools
from dataclasses import dataclass

from torch import Tensor

from wootz.checkpoint.split import Rows, Share
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Addend, Hidden
from wootz.layers.projection import Projection
from wootz.layers.step import Step
from wootz.ops.norm import Norm


@dataclass(frozen=True)
class MlpConfig:
    hidden: int
    width: int
    activation: str
    bias: bool = False
    fused: bool = False  # Whether it has one gate_up_proj.
    module: str = "mlp"  # Its name within a layer.

    def name(self, reader: WeightReader, layer: str) -> "Pending[Mlp]":
        own = f"{layer}.{self.module}"
        width = reader.split.columns(self.width, f"columns of {own}")
        apart: Rows = {f"{own}.gate_proj": width, f"{own}.up_proj": width}
        gate_up: Rows = {f"{own}.gate_up_proj": Share.stacked(width, width)} if self.fused else apart
        return assemble(
            functools.partial(Mlp, self.activation),
            gate_up=Projection.name(reader, gate_up, self.hidden, bias=self.bias, gated=True),
            down=Projection.name(reader, {f"{own}.down_proj": self.hidden}, width, bias=self.bias),
        )


@dataclass(frozen=True)
class Mlp:
    activation: str
    gate_up: Projection
    down: Projection

    @property
    def defers(self) -> bool:
        return self.gate_up.defers and self.down.defers

    def addend(self, hidden: Hidden, norm: Norm | None, step: Step, layer: int) -> Addend:
        return self.of(*hidden.read(norm, self.gate_up.quantizer), step.tokens(layer).adapters)

    def of(self, x: Tensor, norm: Norm | None, adapters: Tensor | None) -> Addend:
        activated = self.gate_up.gated(x, norm, self.down.quantizer, adapters, self.activation)
        return functools.partial(self.down.addend, activated, adapters)
