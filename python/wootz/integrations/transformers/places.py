"""The layers of a model that can be packed, and their replacement by packed ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from wootz.checkpoint.weights import Pending, WeightReader
from wootz.integrations.transformers import layers
from wootz.integrations.transformers.bytecode import looked_into
from wootz.integrations.transformers.packed import Columns, Gate, PackedLinear, PackedMoe
from wootz.integrations.transformers.recognition import gate_of, is_linear, mixin_for
from wootz.layers.projection import Projection


@dataclass(frozen=True)
class Place:
    """A layer of experts, a linear layer, or several of one module that share an input."""

    name: str
    modules: dict[str, Any]  # By their names in the model.
    gate: Gate | None = None  # Of experts.
    gated: bool = False  # Of an MLP's first layers.

    @property
    def transposed(self) -> bool:
        return isinstance(self.modules.get(self.name), Conv1D)

    def _shape(self, linear: Any) -> tuple[int, int]:
        rows, columns = linear.weight.shape
        return (columns, rows) if self.transposed else (rows, columns)

    def weights(self, reader: WeightReader, stored: Callable[[str], str]) -> Pending[Any]:
        """`stored` gives the reader's name for a module."""
        first = next(iter(self.modules.values()))
        if self.gate:
            count, hidden, width = (first.down_proj.mT if self.gate.interleaved else first.down_proj).shape
            return reader.experts(stored(self.name), count, hidden, width, biased=self.gate.interleaved)
        rows = {stored(name): self._shape(own)[0] for name, own in self.modules.items()}
        return Projection.name(reader, rows, self._shape(first)[1], bias=first.bias is not None, gated=self.gated)

    def empty(self) -> PackedLinear | PackedMoe:
        return PackedMoe(self.gate) if self.gate else PackedLinear(self.transposed, fused=self.name not in self.modules)

    def install(self, model: nn.Module, packed: Any) -> None:
        if self.name in self.modules:
            model.set_submodule(self.name, packed)
            return
        model.set_submodule(f"{self.name}.packed", packed)
        ends = list(accumulate((own.out_features for own in self.modules.values()), initial=0))
        for name, start, end in zip(self.modules, ends, ends[1:], strict=False):
            model.set_submodule(name, Columns(packed, start, end))


def ancestors(model: nn.Module, name: str) -> list[Any]:
    parts = name.split(".")
    return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]


def places(model: nn.Module) -> Iterator[Place]:
    """Without the layers whose hooks would be lost, or whose weights another module's code may read."""

    def is_free(name: str, module: nn.Module) -> bool:
        own = name.rpartition(".")[2]
        return not layers.has_hooks(module) and not any(own in looked_into(a.__class__) for a in ancestors(model, name))

    grouped: set[str] = set()
    for name, module in list(model.named_modules())[1:]:
        if name in grouped:
            continue
        if is_linear(module, Conv1D) and is_free(name, module):
            yield Place(name, {name: module})
        elif (gate := gate_of(module)) and is_free(name, module) and not any(map(layers.has_hooks, module.children())):
            yield Place(name, {name: module}, gate)
        elif (mixin := mixin_for(module)) and issubclass(mixin, layers.Fusing):
            group = {f"{name}.{own}": module.get_submodule(own) for own in mixin.fused}
            free = all(is_linear(own) and is_free(full, own) for full, own in group.items())
            if free and len({own.bias is None for own in group.values()}) == 1:
                grouped |= group.keys()
                yield Place(name, group, gated=issubclass(mixin, layers.Mlp))
