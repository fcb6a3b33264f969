"""Weights in the form that `linear` reads."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from wootz._tensors import dense, result
from wootz.formats import format_of
from wootz.formats.dense import spec_of_floats
from wootz.formats.format import WeightSpec
from wootz.formats.quantize import Quantizer


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """`PackedWeight(w.tensors, w.spec)` rebuilds `w` without a copy. The layout is private: never store it.

    A stack of weights, for heads or experts, has a first dimension more in every tensor. `w[i]` is one of them.

    Attributes:
        tensors: The values, then any scales, then any static scale for activations. Quantised ones are uint8.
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
        format = format_of(spec)
        scales = floats.pop(0) if format.scales_apart else None
        input_scales = floats[0].reshape(-1) if floats else None
        static = None if input_scales is None else input_scales[None, :1]
        quantizer = format.quantizer(static, bool(spec.power_of_two)) if spec.activations else None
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
        return *self.tensors[0].shape[: -format_of(self.spec).packed_dims], self.spec.n, self.spec.k

    def __getitem__(self, index: int | slice) -> "PackedWeight":
        if len(self.shape) == 2:
            raise TypeError("this weight is not a stack")
        return PackedWeight(tuple(tensor[index] for tensor in self.tensors), self.spec)

    @property
    def is_plain(self) -> bool:
        """Whether it holds floats as they are, as one does that had too many outliers to be lossless."""
        return not format_of(self.spec).quantized

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def dequantize(
        self, *, rows: Tensor | None = None, dtype: torch.dtype = torch.float32, out: Tensor | None = None
    ) -> Tensor:
        """The values that `linear` multiplies by. A GPU first rounds those of INT4 to the dtype of `x`.

        Args:
            rows: [count] indices, as an embedding takes them. One that names no row, as -1, gives zeros.
            dtype: float32, or the 16 bits that they are rounded to.
        """
        if rows is not None and (rows.dim() != 1 or len(self.shape) != 2):
            raise ValueError(
                f"dequantize: rows is {list(rows.shape)} of {list(self.shape)}, expected [count] of [N, K]"
            )
        shape = self.shape if rows is None else (rows.shape[0], self.spec.k)
        out = result("dequantize", out, self.tensors[0], shape, dtype)
        if out.dim() == 2:
            format_of(self.spec).dequantize(out, self.tensors[0], self.spec, self.scales, dense(rows))
        else:
            for index, matrix in enumerate(out):
                self[index].dequantize(dtype=dtype, out=matrix)
        return out


def prefetchable(weight: Tensor, gated: bool = False) -> PackedWeight:
    """Floats as a packed weight, without `pack`'s wait. No kernel that is still running may be writing them."""
    return PackedWeight((weight,), spec_of_floats(weight, gated, prefetchable=True))
