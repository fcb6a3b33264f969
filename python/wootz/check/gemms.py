"""Random weights, and what `linear` should give with them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import wootz
from wootz.check import oracles
from wootz.check.tensors import FLOAT32_STEP, assert_rounded, laid_out, randn

Weight = Tensor | wootz.PackedWeight

# Each is a format of weights, with the precision of its activations if they are quantised.
FORMATS = ["plain", "dense", "lossless", "nvfp4", "nvfp4 nvfp4", "rows", "rows fp8", "blocks", "blocks fp8", "mxfp4"]
FORMATS += ["int4", "int4-32", "int4-sym", "int4-32-sym"]
GATES: dict[str, oracles.Function] = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": oracles.gelu_tanh}


def random_layer(format: str, n: int, k: int, dtype: torch.dtype) -> tuple[Tensor | oracles.Layer, Tensor]:
    """As a checkpoint has it, and the values that activations of `dtype` are multiplied by."""
    if format in ("plain", "dense", "lossless"):
        weight = randn(n, k, dtype=dtype, scale=max(k, 1) ** -0.5)
        weight = oracles.with_outliers(weight).bfloat16() if is_lossless(format, dtype) else weight
        return weight, weight.double()
    if format == "nvfp4":
        layer = oracles.random_nvfp4(n, k, max(k, 1) ** -0.5 / 750 * (0.5 + float(torch.rand(()))))
        return layer, oracles.nvfp4_values(layer)
    if format == "mxfp4":
        return (layer := oracles.random_mxfp4(n, k)), oracles.mxfp4_values(layer)
    if format in ("rows", "blocks"):
        return oracles.random_fp8(n, k, format == "blocks")
    scales = torch.bfloat16 if dtype == torch.float32 else dtype
    layer, values = oracles.random_int4(n, k, scales, 32 if "32" in format else 128, "sym" in format)
    return layer, values.to(dtype).double() if values.is_cuda else values  # Tensor cores take them in 16 bits.


def is_lossless(format: str, dtype: torch.dtype) -> bool:
    """float16 has no such format, and gets a dense weight."""
    return format == "lossless" and dtype != torch.float16


def make_weight(
    format: str, n: int, k: int, dtype: torch.dtype = torch.bfloat16, layout: str = "dense", gated: bool = False
) -> tuple[Weight, Tensor]:
    """The weight as `linear` takes it, and its values."""
    format, _, activations = format.partition(" ")
    layer, values = random_layer(format, n, k, dtype)
    if isinstance(layer, Tensor):
        weight, packed = laid_out(layer, layout), "lossless" if is_lossless(format, dtype) else None
        return weight if format == "plain" else wootz.pack(weight, packed, gated=gated, copy=False), values
    if format in ("rows", "blocks"):
        layer["weight"] = laid_out(layer["weight"].view(torch.uint8), layout).view(torch.float8_e4m3fn)
    return wootz.pack(layer, gated=gated, activations=activations or "16bit", copy=False), values


def multiplied(x: Tensor, w: Weight) -> Tensor:
    """The values of `x` in the weight's precision."""
    quantizer = getattr(w, "quantizer", None)
    if quantizer is None or x.numel() == 0:
        return x.double()
    if quantizer.format == "nvfp4":
        padded = F.pad(x, (0, -x.shape[1] % 16))
        return oracles.nvfp4_values(oracles.quantize_nvfp4(padded))[:, : x.shape[1]]
    group = 128 if quantizer.format == "fp8-block" else None
    return oracles.fp8_values(*oracles.quantize_fp8(x, group), columns=group)


def expected(
    x: Tensor,
    w: Weight,
    values: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The exact result, and the error that summing may add."""
    inputs = multiplied(x, w)
    exact = inputs @ values.T + (0 if bias is None else bias.double())
    size = inputs.abs() @ values.abs().T + (0 if bias is None else bias.double().abs())
    slack = (x.shape[-1] ** 0.5 + 4) * FLOAT32_STEP * size
    if x.is_cuda and "fp8" in getattr(getattr(w, "quantizer", None), "format", ""):
        slack += 2**-11 * size  # FP8 tensor cores cut each product at about 13 bits below the largest of its sum.
    if activation:
        (gate, up), (gate_slack, up_slack) = exact.tensor_split(2, -1), slack.tensor_split(2, -1)
        exact, slack = GATES[activation](gate) * up, 1.2 * gate_slack * up.abs() + up_slack * gate.abs()
    if residual is not None:
        exact, slack = exact + residual.double(), slack + FLOAT32_STEP * residual.double().abs()
    return exact, slack


def check(x: Tensor, w: Weight, values: Tensor, *, out: Tensor | None = None, **options: Any) -> None:
    exact, slack = expected(x, w, values, **options)
    assert_rounded(wootz.linear(x, w, out=out, **options), exact, slack)
