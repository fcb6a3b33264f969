"""A layer is a few blocks. Each adds a sublayer's result to the hidden states, with a norm on one side or both."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from wootz.checkpoint.rope import Rope
from wootz.checkpoint.split import Split
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Addend, Hidden
from wootz.layers.norms import NormConfig
from wootz.layers.step import CacheSpec, StateSpec, Step
from wootz.ops.norm import Norm
from wootz.ops.step import deferred, fuses_steps


class Sublayer(Protocol):
    @property
    def defers(self) -> bool:
        """Whether its ops are to be `deferred`. Then no op of torch's may compute with their results."""

    def addend(self, hidden: Hidden, norm: Norm | None, step: Step, layer: int) -> Addend:
        """Reads the hidden states through `norm`, and runs all but its last op."""


class SublayerConfig(Protocol):
    def name(self, reader: WeightReader, layer: str) -> Pending[Any]:
        """Its `Sublayer`, from the tensors whose names start with `layer`."""


class MixerConfig(SublayerConfig, Protocol):
    """Of the sublayer in which tokens see each other."""

    @property
    def ropes(self) -> Sequence[Rope]: ...

    def cache(self, split: Split) -> CacheSpec | StateSpec: ...


class Norms(NamedTuple):
    """A block's, by their names within the layer."""

    before: str | None = None
    after: str | None = None


@dataclass(frozen=True)
class Block:
    sublayer: Sublayer
    before: Norm | None = None
    after: Norm | None = None
    scale: Tensor | None = None  # Of the hidden states, once it has added to them. It needs `after`.


@dataclass(frozen=True)
class LayerConfig:
    hidden: int
    norm: NormConfig
    mixer: MixerConfig
    mlp: SublayerConfig
    norms: Sequence[Norms]
    last: SublayerConfig | None = None  # A third block's.
    scale: str | None = None  # The name of the number that ends the layer by multiplying the hidden states.

    def name(self, reader: WeightReader, layer: str) -> "Pending[Layer]":
        sublayers = [self.mixer, self.mlp, *[self.last] * bool(self.last)]

        def block(index: int, sublayer: Any) -> Pending[Block]:
            norms = {place: own for place, own in self.norms[index]._asdict().items() if own}
            ends = self.scale and index == len(sublayers) - 1
            return assemble(
                Block,
                **{place: self.norm.name(reader, f"{layer}.{own}", self.hidden) for place, own in norms.items()},
                sublayer=sublayer.name(reader, layer),
                scale=reader.tensor(f"{layer}.{self.scale}", 1) if ends else None,
            )

        blocks = {str(index): block(index, sublayer) for index, sublayer in enumerate(sublayers)}
        return assemble(lambda **own: Layer(tuple(own.values())), **blocks)


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]

    @property
    def mixer(self) -> Sublayer:
        return self.blocks[0].sublayer

    @property
    def mlp(self) -> Sublayer:
        return self.blocks[1].sublayer

    @functools.cached_property
    def defers(self) -> bool:
        return all(block.sublayer.defers for block in self.blocks)

    def add_to(self, hidden: Hidden, step: Step, index: int) -> None:
        for block in self.blocks:
            hidden.add(block.sublayer.addend(hidden, block.before, step, index), block.after, block.scale)


def together(layers: Iterable[Layer], hidden: Hidden, step: Step) -> contextlib.AbstractContextManager[None]:
    """For a block in which those layers add to the hidden states. With one token, they may take a single launch."""
    if hidden.peers or len(states := hidden.settled()) != 1 or not all(layer.defers for layer in layers):
        return contextlib.nullcontext()
    return deferred(states) if step.is_unbroken and fuses_steps(states.device) else contextlib.nullcontext()
