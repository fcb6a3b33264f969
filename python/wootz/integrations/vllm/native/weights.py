"""A layer's weights, from vLLM's stream of tensors. They are packed as soon as all have come, and the rest let go."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

import wootz
from wootz.checkpoint.files import CheckpointError
from wootz.checkpoint.leftovers import refuse_leftovers
from wootz.checkpoint.tensors import HeldTensors
from wootz.checkpoint.weights import Pending, WeightReader
from wootz.integrations.vllm.layers.takeover import refuse_saving
from wootz.integrations.vllm.switch import MISFIT
from wootz.layers.block import SublayerConfig


def _leaves(part: Any, path: str) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(part):
        children = [(own.name, getattr(part, own.name)) for own in dataclasses.fields(part) if own.init]
    elif isinstance(part, tuple):
        children = list(zip(getattr(part, "_fields", map(str, range(len(part)))), part, strict=True))
    else:
        yield path, part
        return
    for name, child in children:
        yield from _leaves(child, f"{path}_{name}" if path else name)


def _form(layer: Any) -> dict[str, Any]:
    return {path: (own.shape, own.dtype) if isinstance(own, Tensor) else own for path, own in _leaves(layer, "")}


class StreamedLayer(nn.Module):
    """Its packed tensors are parameters, which vLLM can put to sleep. New weights are written over them.

    Attributes:
        awaited: Whether only a part of its weights has come.
    """

    _skip_layerwise_reload = True
    layer: Any

    def __init__(self, config: SublayerConfig, name: str, reader: WeightReader, interleaved: bool = False) -> None:
        super().__init__()
        self.name, self.awaited, self._held = name, True, HeldTensors(interleaved)
        self._reader = functools.partial(dataclasses.replace, reader, source=self._held)
        self._config, self._device = config, reader.device
        refuse_saving(self)

    def offer(self, name: str, tensor: Tensor) -> None:
        self.awaited |= self._held.add(name, tensor)

    def pack_if_whole(self) -> list[str]:
        """Gives the names of the parameters that it wrote."""
        try:
            pending = self._config.name(self._reader(partial=True), self.name) if self.awaited else None
        except CheckpointError:
            return []
        return self._pack(pending) if pending else []

    def keep(self) -> None:
        """Before the stream's owner can use its buffers again."""
        self._held.copy_borrowed()

    def process_weights_after_loading(self) -> None:
        if self.awaited:
            self._pack(self._config.name(self._reader(), self.name))
        refuse_leftovers(self._held.unused())
        self._held.clear()

    def _pack(self, pending: Pending[Any]) -> list[str]:
        refuse_leftovers(self._held.unused())
        misfits = self._reader().misfits
        known, layer, is_first = set(misfits), pending.read(), not self._parameters
        self._held.clear()
        if is_first:
            self.layer = layer
        elif misfits != known:
            misfits &= known
            raise CheckpointError(f"{self.name}: {MISFIT}")
        elif changed := _form(layer).items() ^ _form(self.layer).items():
            path = min(own for own, _ in changed)
            raise CheckpointError(f"{self.name} is not in the format that vLLM started with: its {path} differs")
        for path, tensor in _leaves(layer, ""):
            if isinstance(tensor, Tensor) and is_first:
                self.register_parameter(path, nn.Parameter(tensor, requires_grad=False))
            elif isinstance(tensor, Tensor):
                self.get_parameter(path).data.copy_(tensor)
        wootz.fence(self._device)
        self.awaited = False
        return [f"{self.name}.{path}" for path in self._parameters]
