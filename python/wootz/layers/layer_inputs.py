"""Embeddings that each layer has of its own, and the block in which the hidden states gate them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from wootz.checkpoint.split import Share
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Addend, Hidden
from wootz.layers.norms import NormConfig
from wootz.layers.projection import Projection
from wootz.layers.step import Step
from wootz.layers.vocabulary import scaled
from wootz.ops.activation import gate
from wootz.ops.norm import Norm, rms_norm


@dataclass(frozen=True)
class LayerInputsConfig:
    """Every rank has all of them."""

    tokens: int
    hidden: int
    layers: int
    width: int
    norm: NormConfig

    MODULES = ("model.embed_tokens_per_layer", "model.per_layer_model_projection", "model.per_layer_projection_norm")

    def name(self, reader: WeightReader, _: str = "") -> "Pending[LayerInputs]":
        (table, projection, norm), widths = self.MODULES, self.layers * self.width
        return assemble(
            functools.partial(LayerInputs, self),
            table=reader.tensor(f"{table}.weight", self.tokens, widths),
            projection=Projection.name(reader, {projection: widths}, self.hidden, quantize=False, adapt=False),
            norm=self.norm.name(reader, norm, self.width),
        )


@dataclass(frozen=True)
class LayerInputs:
    config: LayerInputsConfig
    table: Tensor
    projection: Projection
    norm: Norm

    def look_up(self, tokens: Tensor) -> Tensor:
        """A token that the table lacks counts as the first."""
        return scaled(self.table[tokens * (tokens < self.config.tokens)], self.config.width**0.5)

    def __call__(self, embedded: Tensor, looked_up: Tensor | None) -> Tensor:
        """[tokens, layers, width]. The projection's own factor, 1 / sqrt(hidden), only changes what eps weighs."""
        c = self.config
        projected = self.projection(embedded).unflatten(1, (c.layers, c.width))
        inputs: Tensor = rms_norm(projected, *self.norm._replace(eps=self.norm.eps * c.hidden))
        return inputs if looked_up is None else torch.add(inputs, looked_up.view_as(inputs)).mul_(0.5**0.5)


@dataclass(frozen=True)
class InputGateConfig:
    hidden: int
    width: int
    activation: str

    def name(self, reader: WeightReader, layer: str) -> "Pending[InputGate]":
        own = reader.split.columns(self.width, "columns of a layer's embedding")
        return assemble(
            functools.partial(InputGate, self.activation, own),
            gates=Projection.name(reader, {f"{layer}.per_layer_input_gate": own}, self.hidden),
            out=Projection.name(reader, {f"{layer}.per_layer_projection": self.hidden}, own),
        )


@dataclass(frozen=True)
class InputGate:
    activation: str
    own: Share
    gates: Projection
    out: Projection

    defers = False

    def addend(self, hidden: Hidden, norm: Norm | None, step: Step, layer: int) -> Addend:
        adapters, inputs = step.tokens(layer).adapters, self.own.cut(hidden.layer_inputs[:, layer], 1)
        gates = self.gates(*hidden.read(norm), adapters=adapters)
        return functools.partial(
            self.out.addend, gate(inputs, gates, self.activation, quantize=self.out.quantizer), adapters
        )
