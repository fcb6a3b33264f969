"""Weights in the form that `linear` reads."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from wootz._library import call, native
from wootz.ops._tensors import result
from wootz.ops.quantize import FP8_BLOCK, Quantizer

PLAIN, DENSE, NVFP4, FP8_ROWS, FP8_BLOCKS = range(5)  # wootz::WeightFormat
PRECISIONS = ("16bit", "fp8", "nvfp4")  # wootz::Precision


class WeightSpec(NamedTuple):
    """Describes an [n, k] weight. It does not depend on the values."""

    format: int
    n: int
    k: int
    gated: int = 0
    activations: int = 0
    block_rows: int = FP8_BLOCK
    power_of_two: int = 0


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """`PackedWeight(w.tensors, w.spec)` rebuilds `w` without a copy. The layout is private: never store it.

    A stack of weights, for heads or experts, has a first dimension more in every tensor. `w[i]` is one of them.

    Attributes:
        tensors: The values, then any FP8 scales, then any static scale for activations. Quantised ones are uint8.
        quantizer: What its activations go through, or None if they stay 16-bit. An op that feeds the layer can take
            it as `quantize=`, which saves a launch.
    """

    tensors: tuple[Tensor, ...]
    spec: WeightSpec
    scales: Tensor | None = field(init=False, repr=False)
    input_scales: Tensor | None = field(init=False, repr=False)
    quantizer: Quantizer | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        spec, floats = WeightSpec(*self.spec), [tensor.view(torch.float32) for tensor in self.tensors[1:]]
        scales = floats.pop(0) if spec.format in (FP8_ROWS, FP8_BLOCKS) else None
        input_scales = floats[0].reshape(-1) if floats else None
        quantizer, static = None, None if input_scales is None else input_scales[None, :1]
        if spec.activations:
            dynamic = "fp8-block" if spec.format == FP8_BLOCKS else "fp8"
            format = "nvfp4" if spec.format == NVFP4 else dynamic if static is None else "fp8-tensor"
            quantizer = Quantizer(format, static, power_of_two=bool(spec.power_of_two), swizzled=format == "nvfp4")
        for name, value in {
            "tensors": tuple(self.tensors),
            "spec": spec,
            "scales": scales,
            "input_scales": input_scales,
            "quantizer": quantizer,
        }.items():
            object.__setattr__(self, name, value)

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K], or for a stack [count, N, K]."""
        return *self.tensors[0].shape[: -1 if self.spec.format == NVFP4 else -2], self.spec.n, self.spec.k

    def __getitem__(self, index: int | slice) -> "PackedWeight":
        if len(self.shape) == 2:
            raise TypeError("this weight is not a stack")
        return PackedWeight(tuple(tensor[index] for tensor in self.tensors), self.spec)

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def dequantize(self, *, out: Tensor | None = None) -> Tensor:
        """The values that `linear` multiplies by, in float32."""
        out = result("dequantize", out, self.tensors[0], self.shape, torch.float32)
        if self.spec.format == DENSE:
            return out.copy_(self.tensors[0])
        if out.dim() == 2:
            call(native.dequantize, out, self.tensors[0], list(self.spec), self.scales)
        else:
            for index, matrix in enumerate(out):
                self[index].dequantize(out=matrix)
        return out


def at_rest(weight: Tensor, gated: bool = False) -> PackedWeight:
    """Floats as a packed weight, without `pack`'s wait. No kernel that is still running may be writing them."""
    return PackedWeight((weight,), WeightSpec(DENSE, weight.shape[-2], weight.shape[-1], int(gated)))
