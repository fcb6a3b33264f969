"""From a checkpoint's tensors to a model's weights.

A model names its weights first, which checks their shapes and counts their bytes. Only then are they read, one by one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor
from wootz.checkpoint.files import CheckpointError, TensorSource
from wootz.ops.packing import FLOATS, NVFP4_GROUP, PackedWeight, Part, pack

T = TypeVar("T")


@dataclass(frozen=True)
class Projection:
    weight: PackedWeight
    bias: Tensor | None = None


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A weight that has been checked but not read."""

    nbytes: int
    read: Callable[[], T]


class WeightReader:
    def __init__(self, source: TensorSource, device: torch.device, dtype: torch.dtype, quantize: str | None) -> None:
        self.source, self.device, self.dtype, self.quantize = source, device, dtype, quantize

    def _floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.source.read(name, shape)
        if tensor.dtype not in FLOATS:
            raise CheckpointError(f"the tensor {name} has dtype {tensor.dtype}, expected bfloat16, float16 or float32")
        return tensor

    def tensor(self, name: str, *shape: int) -> Pending[Tensor]:
        self.source.check(name, shape)
        nbytes = torch.Size(shape).numel() * self.dtype.itemsize
        # Always a copy, so that nothing depends on the file once the model is loaded.
        return Pending(nbytes, lambda: self._floats(name, shape).to(self.device, self.dtype, copy=True))

    def _stored_shapes(self, layer: str, n: int, k: int) -> dict[str, tuple[int, ...]]:
        if f"{layer}.pre_quant_scale" in self.source:
            raise CheckpointError(f"{layer} has a pre_quant_scale, and AWQ checkpoints are not supported")
        if f"{layer}.weight_scale" not in self.source:
            return {"weight": (n, k)}
        return {"weight": (n, k // 2), "weight_scale": (n, -(-k // NVFP4_GROUP)), "weight_scale_2": ()}

    def _part(self, layer: str, shapes: Mapping[str, tuple[int, ...]], format: str | None) -> Part:
        if len(shapes) > 1:
            return {name: self.source.read(f"{layer}.{name}", shape) for name, shape in shapes.items()}
        weight = self._floats(f"{layer}.weight", shapes["weight"])
        return weight if format else weight.to(self.dtype, copy=self.device.type == "cpu")

    def projection(
        self, layers: Mapping[str, int], k: int, *, bias: bool = False, gated: bool = False, quantize: bool = True
    ) -> Pending[Projection]:
        """Fuses `layers`, which maps each name to its rows."""
        stored = {layer: self._stored_shapes(layer, n, k) for layer, n in layers.items()}
        for layer, shapes in stored.items():
            for name, shape in shapes.items():
                self.source.check(f"{layer}.{name}", shape)
        format = self.quantize if quantize else None
        quantized = {len(shapes) > 1 or format is not None for shapes in stored.values()}
        if len(quantized) > 1:
            raise CheckpointError(f"only some of {', '.join(layers)} are quantised, so they cannot be fused")
        biases = [self.tensor(f"{layer}.bias", n) for layer, n in layers.items() if bias]

        def read() -> Projection:
            parts = [self._part(layer, shapes, format) for layer, shapes in stored.items()]
            try:
                weight = pack(parts, format, gated=gated, device=self.device)
            except ValueError as error:
                raise CheckpointError(f"{', '.join(layers)}: {error}") from error
            return Projection(weight, torch.cat([part.read() for part in biases]) if bias else None)

        bits = 4.5 if quantized.pop() else 8 * self.dtype.itemsize
        return Pending(int(sum(layers.values()) * k * bits / 8) + sum(part.nbytes for part in biases), read)
