"""What the package knows of a weight format, and one layer's weight before it is packed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_shape
from wootz.formats.quantize import FP8_BLOCK, Quantizer
from wootz.formats.schemes import Declared

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PRECISIONS = ("16bit", "fp8", "nvfp4")  # wootz::Precision

# By role, the names that checkpoints give a layer's tensors. Those with "global" in them hold reciprocals.
NAMES = {
    "values": ("weight", "weight_packed", "qweight"),
    "scales": ("weight_scale", "weight_scale_inv", "scales"),
    "global_scale": ("weight_scale_2", "weight_global_scale"),
    "input_scale": ("input_scale", "input_global_scale"),
    "zeros": ("qzeros", "qzeros_v2", "weight_zero_point"),
    "order": ("g_idx", "weight_g_idx"),
    "shape": ("weight_shape",),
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
    group: int = 0
    zero_points: int = 0


class Stored(NamedTuple):
    """A layer's tensors by their names, to be looked up by their roles."""

    named: Mapping[str, Tensor]

    def has(self, role: str) -> bool:
        return any(name in self.named for name in NAMES[role])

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
    scales: Tensor | None = None  # One for each of its `block`.
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None
    zeros: Tensor | None = None  # [N / 8, groups]
    group: int = 0  # Where the format leaves that open, the columns that share a scale. 0 is all.

    @property
    def n(self) -> int:
        return self.values.shape[0] * self.format.per_element[0]

    def regrouped(self, group: int) -> "Part":
        """The same weight with shorter groups."""
        if group == self.group:
            return self
        scales, zeros = (
            None
            if own is None
            else own.repeat_interleave(-((self.group or self.k) // -group), 1)[:, : -(self.k // -group)]
            for own in (self.scales, self.zeros)
        )
        return self._replace(scales=scales, zeros=zeros, group=group)

    def cut(self, dim: int, start: int, end: int) -> "Part":
        """Some of its rows (`dim` 0) or columns (1), with their scales."""
        format, block = self.format, self.format.block[dim]
        if start % block or (end % block and end != (self.n, self.k)[dim]):
            raise ValueError(f"pack: a cut from {start} to {end} splits a block of {block} that cannot be parted")
        if dim and self.group and start % self.group:
            return self.regrouped(math.gcd(self.group, start)).cut(dim, start, end)

        def own(tensor: Tensor | None, unit: int) -> Any:
            """Of a tensor that has an entry for each `unit`, or if that is 0, one for all."""
            if tensor is None or dim >= tensor.dim() or not unit:
                return tensor
            return tensor.narrow(dim, start // unit, -((start - end) // unit))

        shared = (1, self.group) if format.free_groups else format.block
        return self._replace(
            k=end - start if dim else self.k, values=own(self.values, format.per_element[dim]),
            scales=own(self.scales, shared[dim]), zeros=own(self.zeros, self.group if dim else block),
        )  # fmt: skip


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
    block = (1, 1)  # The rows and columns that cannot be parted, because they share a scale or an element.
    free_groups = False  # Whether each weight has a `group` of its own, and may have zero points.
    per_element = (1, 1)  # The rows and columns in an element of a checkpoint's tensor.
    packed_dims = 2
    scales_apart = False  # Whether a packed weight has float32 scales beside its values.

    @property
    def quantized(self) -> bool:
        """Whether it has an encoding of its own, even one that loses nothing."""
        return self.bits < 16

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        """Of a layer whose `values` have one of `dtypes`. None if it is of another format."""
        raise NotImplementedError

    def quantize(self, values: Tensor, name: str) -> Part:
        raise NotImplementedError

    def store(self, values: Tensor, declared: Declared) -> dict[str, Tensor]:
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

    def dequantize(
        self, out: Tensor, values: Tensor, spec: WeightSpec, scales: Tensor | None, rows: Tensor | None
    ) -> None:
        call(native.dequantize, out, values, list(spec), scales, rows)


class Private(Format):
    """One to which the library gives a layout of its own, in one buffer."""

    packed_dims = 1

    def operands(self, parts: Sequence[Part], to: torch.device) -> dict[str, Tensor]:
        """The tensors of wootz::PackArgs."""
        raise NotImplementedError

    def pack(self, parts: Sequence[Part], spec: WeightSpec, to: torch.device, out: Tensor | None, copy: bool) -> Tensor:
        if out is None:
            out = torch.empty(call(native._packed_size, list(spec)), dtype=torch.uint8, device=to)
        pack_natively(out, spec, **self.operands(parts, to))
        return out


def pack_natively(
    out: Tensor | None, spec: WeightSpec, codes: Tensor, scales: Tensor | None = None, row_scales: Tensor | None = None,
    zeros: Tensor | None = None, misfit: Tensor | None = None,
) -> None:  # fmt: skip
    call(native.pack, out, list(spec), codes, scales, row_scales, zeros, misfit)


def in_groups(values: Tensor, group: int) -> Tensor:
    """As float32 [N, groups, group], padded with zeros."""
    return torch.unflatten(torch.nn.functional.pad(values.float(), (0, -values.shape[1] % group)), 1, (-1, group))


def two_to_a_byte(codes: Tensor) -> Tensor:
    return codes[:, ::2] | codes[:, 1::2] << 4
