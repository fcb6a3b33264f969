"""What the package knows of a weight format, and one layer's weight before it is packed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_shape
from wootz.formats.quantize import FP8_BLOCK, Quantizer

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PRECISIONS = ("16bit", "fp8", "nvfp4")  # wootz::Precision

# By role, the names that checkpoints give a layer's tensors. Those with "global" in them hold reciprocals.
NAMES = {
    "values": ("weight", "weight_packed"),
    "scales": ("weight_scale", "weight_scale_inv"),
    "global_scale": ("weight_scale_2", "weight_global_scale"),
    "input_scale": ("input_scale", "input_global_scale"),
}
ALL_NAMES = tuple(name for names in NAMES.values() for name in names)


class WeightSpec(NamedTuple):
    """Describes an [n, k] weight. It does not depend on the values."""

    format: int
    n: int
    k: int
    gated: int = 0
    activations: int = 0
    block_rows: int = FP8_BLOCK
    power_of_two: int = 0


class Stored(NamedTuple):
    """A layer's tensors by their names, to be looked up by their roles."""

    named: Mapping[str, Tensor]

    def name(self, role: str) -> str:
        if len(found := [name for name in NAMES[role] if name in self.named]) != 1:
            raise ValueError(f"pack: the layer has {sorted(self.named)}, expected one of {' or '.join(NAMES[role])}")
        return found[0]

    def tensor(self, role: str, *dtypes: torch.dtype) -> Tensor:
        if (tensor := self.named[name := self.name(role)]).dtype not in dtypes and dtypes:
            raise ValueError(f"pack: {name} has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")
        return tensor.detach()

    def scalar(self, role: str) -> Tensor:
        value = expect_shape("pack", self.name(role), self.tensor(role, *FLOATS).reshape(-1), (1,)).float()
        return 1 / value if "global" in self.name(role) else value


class Part(NamedTuple):
    format: "Format"
    k: int
    values: Tensor
    scales: Tensor | None = None  # One for each of the format's `block`.
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None

    @property
    def n(self) -> int:
        return self.values.shape[0]

    def cut(self, dim: int, start: int, end: int) -> "Part":
        """Some of its rows (`dim` 0) or columns (1), with their scales."""
        block, per_element = self.format.block[dim], self.format.per_element if dim else 1
        if start % block or (end % block and end != (self.n, self.k)[dim]):
            raise ValueError(f"pack: a cut from {start} to {end} splits a block of {block} that shares a scale")
        values, scales = self.values.narrow(dim, start // per_element, -((start - end) // per_element)), self.scales
        if scales is not None and dim < scales.dim():
            scales = scales.narrow(dim, start // block, -((start - end) // block))
        return self._replace(k=end - start if dim else self.k, values=values, scales=scales)


def joined(tensors: Sequence[Tensor], device: torch.device, into: Tensor | None = None, copy: bool = False) -> Tensor:
    if into is None and len(tensors) == 1 and not copy:
        return dense(tensors[0].to(device))
    sizes = [len(tensor) for tensor in tensors]
    into = tensors[0].new_empty((sum(sizes), *tensors[0].shape[1:]), device=device) if into is None else into
    for tensor, rows in zip(tensors, into.split(sizes), strict=True):
        rows.copy_(tensor)
    return into


class Format:
    """The policy of one weight format. The defaults are those of quantised values that stay row-major."""

    code: int  # wootz::WeightFormat
    dtypes: tuple[torch.dtype, ...]  # Of the values in a checkpoint.
    bits: float  # Of a packed value, with its share of the scales.
    names: tuple[str, ...] = ()  # Under which `pack` quantises to it.
    precision = "16bit"  # That its activations may have, besides 16 bits.
    needs_calibration = False  # Whether activations stay 16-bit by default, unless the layer has an input scale.
    block = (1, 1)  # The rows and columns that cannot be parted, because they share a scale.
    per_element = 1  # The values in an element of a checkpoint's tensor.
    packed_dims = 2
    scales_apart = False  # Whether a packed weight has float32 scales beside its values.

    @property
    def quantized(self) -> bool:
        return self.bits < 16

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        """Of a layer whose `values` have one of `dtypes`. None if it is of another format."""
        raise NotImplementedError

    def quantize(self, values: Tensor, name: str) -> Part:
        raise NotImplementedError

    def store(self, values: Tensor, name: str) -> dict[str, Tensor]:
        """`quantize`, as the tensors of a checkpoint."""
        raise NotImplementedError

    def quantizer(self, input_scale: Tensor | None, power_of_two: bool) -> Quantizer:
        """For activations in its `precision`."""
        raise NotImplementedError

    def block_rows(self, starts: Sequence[int]) -> int:
        """Of the spec, for fused parts that start at these rows."""
        return FP8_BLOCK

    def pack(self, parts: Sequence[Part], spec: WeightSpec, to: torch.device, out: Tensor | None, copy: bool) -> Tensor:
        return joined([part.values.view(torch.uint8) for part in parts], to, out, copy)

    def pack_scales(self, parts: Sequence[Part], spec: WeightSpec, to: torch.device) -> Tensor:
        return torch.cat([part.scales.to(to) for part in parts if part.scales is not None])

    def dequantize(self, out: Tensor, values: Tensor, spec: WeightSpec, scales: Tensor | None) -> None:
        call(native.dequantize, out, values, list(spec), scales)
