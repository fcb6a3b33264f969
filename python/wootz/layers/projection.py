"""Linear layers that share an input."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wootz.checkpoint.adapters import Lora
from wootz.checkpoint.split import Extent, Rows, Share
from wootz.checkpoint.weights import Pending, WeightReader, assemble, concatenated
from wootz.formats.quantize import Quantized, Quantizer
from wootz.ops.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from wootz.ops.collective import Reduction, all_reduce
from wootz.ops.linear import linear
from wootz.ops.lora import lora
from wootz.ops.norm import Norm, rms_norm
from wootz.ops.weights import PackedWeight

_GATES = {"silu": silu_and_mul, "gelu": gelu_and_mul, "gelu_tanh": gelu_tanh_and_mul}
_linear = functools.partial(linear, in_layer=True)


@dataclass(frozen=True, eq=False)
class Projection:
    """Its methods take each token's adapter, or None if no token has one."""

    weights: tuple[PackedWeight, ...]  # One, unless the layers' formats differ.
    bias: Tensor | None = None
    lora: Lora | None = None

    @staticmethod
    def name(
        reader: WeightReader, extents: Rows, columns: Extent, *, bias: bool = False, unbiased: str = "",
        gated: bool = False, quantize: bool = True, lossless: bool = True, adapt: bool = True,
    ) -> "Pending[Projection]":  # fmt: skip
        """With `bias`, all the layers but `unbiased` have one. Of the ranks that share `columns`, the first adds it."""
        shares = {name: own if isinstance(own, list) else [Share.of(own)] for name, own in extents.items()}
        rows, k = [(name, n) for name, own in shares.items() for n in own], Share.of(columns)
        weights, lora = reader.packed(rows, k, gated, quantize, lossless), reader.lora(rows if adapt else [], k)
        biases = [
            reader.constant([0] * n.size) if own == unbiased else reader.tensor(f"{own}.bias", n)
            for own, n in rows
            if bias
        ]
        return assemble(
            Projection, weights=weights, bias=concatenated(biases) if bias and k.start == 0 else None, lora=lora
        )

    @property
    def fuses(self) -> bool:
        """Whether it needs neither its input nor its results as floats."""
        return len(self.weights) == 1 and not self.lora

    @property
    def defers(self) -> bool:
        return self.fuses and (self.quantizer is None or self.quantizer.is_fp8_by_rows)

    @property
    def quantizer(self) -> Quantizer | None:
        """For the op that makes the input."""
        return self.weights[0].quantizer if self.fuses else None

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None = None,
        out_dtype: torch.dtype | None = None,
        normalized: Tensor | None = None,
        adapters: Tensor | None = None,
    ) -> Tensor:
        if self.fuses:
            y: Tensor = _linear(
                x, self.weights[0], bias=self.bias, out_dtype=out_dtype, norm=norm, normalized=normalized
            )
            return y
        x = rms_norm(x, *norm, out=normalized) if norm else x
        biases = [None] * len(self.weights) if self.bias is None else self.bias.split([w.spec.n for w in self.weights])
        parts = [_linear(x, w, bias=b, out_dtype=out_dtype) for w, b in zip(self.weights, biases, strict=True)]
        return self._adapted(torch.cat(parts, -1) if len(parts) > 1 else parts[0], x, adapters)

    def with_input(self, x: Tensor, norm: Norm | None, **options: Any) -> tuple[Tensor, Tensor]:
        """`x` after the norm, for a later op, and its own result."""
        normalized = torch.empty_like(x) if norm else x
        return normalized, self(x, norm, normalized=normalized if norm else None, **options)

    def gated(
        self,
        x: Tensor,
        norm: Norm | None,
        quantize: Quantizer | None,
        adapters: Tensor | None = None,
        activation: str = "silu",
    ) -> Tensor | Quantized:
        """activation(the first layer's result) * the second's."""
        activated: Tensor | Quantized = (
            _linear(x, self.weights[0], bias=self.bias, activation=activation, norm=norm, quantize=quantize)
            if self.fuses
            else _GATES[activation](self(x, norm, adapters=adapters), quantize=quantize)
        )
        return activated

    def addend(
        self, x: Tensor | Quantized, adapters: Tensor | None, reduce: Reduction | None = None, **options: Any
    ) -> Any:
        """The result of one layer, for `Hidden.add`."""
        [weight] = self.weights
        if not self.lora or adapters is None or not isinstance(x, Tensor):
            return _linear(x, weight, bias=self.bias, reduce=reduce, **options)
        y = self._adapted(_linear(x, weight, bias=self.bias, **options), x, adapters)
        return all_reduce(y, **reduce._asdict()) if reduce else y

    def _adapted(self, y: Tensor, x: Tensor, adapters: Tensor | None) -> Tensor:
        if not self.lora or adapters is None:
            return y
        if y.dtype != x.dtype:  # Logits are float32.
            return y.add_(lora(x.new_zeros(y.shape), x, *self.lora, adapters))
        return lora(y, x, *self.lora, adapters)
