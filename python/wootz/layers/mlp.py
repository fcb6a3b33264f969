"""A gated MLP."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Hidden
from wootz.layers.projection import Projection
from wootz.layers.step import Step
from wootz.ops.norm import Norm


@dataclass(frozen=True)
class MlpConfig:
    hidden: int
    width: int
    activation: str
    bias: bool = False
    module: str = "mlp"  # Its name within a layer.

    def name(self, reader: WeightReader, layer: str) -> "Pending[Mlp]":
        own = f"{layer}.{self.module}"
        width = reader.split.columns(self.width, f"columns of {own}")
        gate_up = {f"{own}.gate_proj": width, f"{own}.up_proj": width}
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

    def add_to(self, hidden: Hidden, norm: Norm, step: Step, layer: int) -> None:
        hidden.add(self.addend(*hidden.read(norm, self.gate_up.quantizer), step.tokens(layer).adapters))

    def addend(self, x: Tensor, norm: Norm | None, adapters: Tensor | None) -> Callable[..., Any]:
        activated = self.gate_up.gated(x, norm, self.down.quantizer, adapters, self.activation)
        return functools.partial(self.down.addend, activated, adapters)
