"""Linear layers that share an input, as a checkpoint's weights become them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wootz.ops.activation import silu_and_mul
from wootz.ops.linear import linear
from wootz.ops.norm import Norm, rms_norm
from wootz.ops.quantize import Quantized, Quantizer
from wootz.ops.weights import PackedWeight


@dataclass(frozen=True)
class Projection:
    weights: tuple[PackedWeight, ...]  # One, unless the layers' formats differ.
    bias: Tensor | None = None

    @property
    def quantizer(self) -> Quantizer | None:
        """For the op that makes the input."""
        return self.weights[0].quantizer if len(self.weights) == 1 else None

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        out_dtype: torch.dtype | None = None,
        normalized: Tensor | None = None,
    ) -> Tensor:
        if len(self.weights) == 1:
            y: Tensor = linear(
                x, self.weights[0], bias=self.bias, out_dtype=out_dtype, norm=norm, normalized=normalized
            )
            return y
        x = rms_norm(x, *norm, out=normalized) if norm else x
        biases = [None] * len(self.weights) if self.bias is None else self.bias.split([w.spec.n for w in self.weights])
        return torch.cat(
            [linear(x, w, bias=b, out_dtype=out_dtype) for w, b in zip(self.weights, biases, strict=True)], -1
        )

    def gated(self, x: Tensor, norm: Norm | None, quantize: Quantizer | None) -> Tensor | Quantized:
        """silu(the first layer's result) * the second's."""
        activated: Tensor | Quantized = (
            linear(x, self.weights[0], bias=self.bias, activation="silu", norm=norm, quantize=quantize)
            if len(self.weights) == 1
            else silu_and_mul(self(x, norm), quantize=quantize)
        )
        return activated

    def add_to(self, residual: Tensor, x: Tensor | Quantized) -> None:
        [weight] = self.weights
        linear(x, weight, bias=self.bias, residual=residual, out=residual)
