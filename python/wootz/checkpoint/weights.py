"""From a checkpoint's tensors to a model's weights.

A model names its weights first, which checks their shapes and counts their bytes. Only then are they read, one by one.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from wootz.checkpoint.files import CheckpointError, TensorSource
from wootz.checkpoint.projection import Projection
from wootz.checkpoint.schemes import DYNAMIC, Activations, Scheme, weight_only
from wootz.ops.packing import pack
from wootz.ops.parts import ALL_NAMES, FLOATS, FORMATS, NAMES, read_part
from wootz.ops.weights import DENSE, NVFP4, PackedWeight

T = TypeVar("T")

_FOREIGN = {"pre_quant_scale": "AWQ", "qweight": "GPTQ and AWQ", "weight_g_idx": "act-order"}


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A weight that has been checked but not read."""

    nbytes: int
    read: Callable[[], T]


class _Layer(NamedTuple):
    name: str
    tensors: list[str]
    n: int
    stored: int  # The format in the file.
    activations: Activations


@contextlib.contextmanager
def _blaming(*layers: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"{', '.join(layers)}: {str(error).removeprefix('pack: ')}") from error


@dataclass(frozen=True)
class WeightReader:
    source: TensorSource
    device: torch.device
    dtype: torch.dtype
    quantize: str | None = None  # For the layers that are stored as floats.
    scheme: Scheme = weight_only
    activations: str = "auto"  # Or "16bit", or "quantized" for the scheme's precision on any device.
    fp8_cache: bool = False

    def _check_floats(self, name: str, *shape: int) -> None:
        found = self.source.peek(name)
        if found.shape != shape:
            raise CheckpointError(f"the tensor {name} has shape {list(found.shape)}, expected {list(shape)}")
        if found.dtype not in FLOATS:
            raise CheckpointError(f"the tensor {name} has dtype {found.dtype}, expected bfloat16, float16 or float32")

    def tensor(self, name: str, *shape: int) -> Pending[Tensor]:
        self._check_floats(name, *shape)
        nbytes = torch.Size(shape).numel() * self.dtype.itemsize
        # Always a copy, so that nothing depends on the file once the model is loaded.
        return Pending(nbytes, lambda: self.source.read(name).to(self.device, self.dtype, copy=True))

    def cache_scale(self, attention: str, side: str, kv_heads: int) -> Pending[Tensor | None]:
        """Of the cached keys ("k") or values ("v"). None stands for 1."""
        names = (f"{side}_proj.{side}_scale", f"{side}_scale", f"attn.{side}_scale", "kv_scale")
        name = next((full for name in names if (full := f"{attention}.{name}") in self.source), None)
        if name is None or not self.fp8_cache:
            return Pending(0, lambda: None)
        shape = self.source.peek(name).shape
        if shape.numel() not in (1, kv_heads):
            raise CheckpointError(f"the tensor {name} has shape {list(shape)}, expected 1 value or {kv_heads}")
        self._check_floats(name, *shape)

        def read() -> Tensor:
            scale = self.source.read(name).float().flatten()
            if not (scale.isfinite() & (scale > 0)).all():
                raise CheckpointError(f"the tensor {name} is {scale.tolist()}, expected positive numbers")
            return scale.to(self.device, copy=True)

        return Pending(4 * shape.numel(), read)

    def _check_layer(self, layer: str, n: int, k: int) -> _Layer:
        for tensor, method in _FOREIGN.items():
            if f"{layer}.{tensor}" in self.source:
                raise CheckpointError(f"{layer} has a {tensor}, and {method} checkpoints are not supported")
        names = [name for name in ALL_NAMES if name not in NAMES["input_scale"] and f"{layer}.{name}" in self.source]
        if set(names) <= {"weight"}:
            self._check_floats(f"{layer}.weight", n, k)
            return _Layer(layer, ["weight"], n, DENSE, DYNAMIC)

        with _blaming(layer):
            part = read_part({name: self.source.peek(f"{layer}.{name}") for name in names})
        if (part.n, part.k) != (n, k):
            raise CheckpointError(f"the tensor {layer}.{names[0]} holds {[part.n, part.k]} values, expected {[n, k]}")
        activations = self.scheme(layer)
        if activations.static and self.activations != "16bit":
            inputs = [name for name in NAMES["input_scale"] if f"{layer}.{name}" in self.source]
            if not inputs and part.format != NVFP4:
                raise CheckpointError(
                    f"the tensor {layer}.input_scale is missing, and the scheme's activations need it"
                )
            names += inputs
        return _Layer(layer, names, n, part.format, activations)

    def _pack(self, layers: Sequence[_Layer], format: str | None, gated: bool) -> PackedWeight:
        stored, activations = layers[0].stored, layers[0].activations
        format = format if stored == DENSE else None

        def read(name: str) -> Tensor:
            tensor = self.source.read(name)
            dtype = self.dtype if stored == DENSE and not format else tensor.dtype
            return tensor.to(dtype, copy=self.device.type == "cpu")

        final = FORMATS[format] if format else stored
        precision = self.activations if activations.quantized and final != DENSE else "16bit"
        if precision == "quantized":
            precision = "nvfp4" if final == NVFP4 else "fp8"
        parts = [{name: read(f"{layer.name}.{name}") for name in layer.tensors} for layer in layers]
        with _blaming(*(layer.name for layer in layers)):
            return pack(
                parts,
                format,
                activations=precision,
                gated=gated,
                power_of_two=activations.power_of_two,
                device=self.device,
            )

    def projection(
        self, rows: Mapping[str, int], k: int, *, bias: bool = False, gated: bool = False, quantize: bool = True
    ) -> Pending[Projection]:
        """The layers that `rows` names, fused if they are quantised alike."""
        layers, format = (
            [self._check_layer(name, n, k) for name, n in rows.items()],
            self.quantize if quantize else None,
        )
        biases = [self.tensor(f"{name}.bias", n) for name, n in rows.items() if bias]
        alike = len({(layer.stored, layer.activations) for layer in layers}) == 1

        def read() -> Projection:
            groups = [layers] if alike else [[layer] for layer in layers]
            weights = tuple(self._pack(group, format, gated and alike) for group in groups)
            return Projection(weights, torch.cat([part.read() for part in biases]) if bias else None)

        def nbytes(layer: _Layer) -> int:
            final = FORMATS[format] if format and layer.stored == DENSE else layer.stored
            return int(layer.n * k * {DENSE: self.dtype.itemsize, NVFP4: 9 / 16}.get(final, 1))

        return Pending(sum(map(nbytes, layers)) + sum(part.nbytes for part in biases), read)
