import torch
from torch import Tensor

from wootz._library import call, native
from wootz.ops._tensors import dense, expect_rows, expect_shape, result, rows, writable_rows, write_back
from wootz.ops.quantize import FP8, Quantized, new_fp8_scales, quantize, widen_nvfp4
from wootz.ops.weights import PLAIN, PackedWeight, WeightSpec

_ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3}  # wootz::Activation
_ACTIVATIONS |= {f"{name}_and_mul": code for name, code in _ACTIVATIONS.items() if name}


def _laid_out(scales: Tensor) -> Tensor:
    """Block scales as `quantize` writes them, which the fastest kernel needs."""
    if scales.dim() < 2:
        return scales.reshape(-1, 1)
    if scales.dim() > 2 or scales.dtype != torch.float32 or scales.shape[1] < 2:
        return scales
    if scales.stride(1) % 4 == 0 and (scales.shape[0] == 1 or scales.stride(0) == 1):
        return scales
    return new_fp8_scales(scales, *scales.shape).copy_(scales)


def _operand(x: Tensor | Quantized, w: PackedWeight | Tensor) -> tuple[Tensor, Tensor | None]:
    """The rows of `x` in the weight's precision, and their scales."""
    if isinstance(w, Tensor) or w.quantizer is None:
        if isinstance(x, Quantized):
            raise ValueError(
                "linear: x is quantised, expected floats for a weight that was packed for 16-bit activations"
            )
        return rows(x), None
    if isinstance(x, Tensor):
        expect_shape("linear", "x", x, (*x.shape[:-1], w.spec.k))
        x = quantize(x, w.quantizer)
    if w.quantizer.format != "nvfp4":
        return rows(x.data), _laid_out(x.scales)
    if x.data.dtype == FP8 or (scale := w.quantizer.scale if x.global_scale is None else x.global_scale) is None:
        raise ValueError("linear: x has no global scale, expected NVFP4 activations")
    return widen_nvfp4(x, w.spec.k, x.dtype), scale.reshape(-1, 1)


def linear(
    x: Tensor | Quantized,
    w: PackedWeight | Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """activation(x w^T + bias) + residual, summed in float32 and rounded once.

    Args:
        x: [..., K] in float16 or bfloat16; on the CPU, float32 too. If the weight has a `quantizer`, `x` goes through
            that first, unless it is `Quantized` already.
        w: From `pack`, or a plain [N, K] tensor. A packed weight is loaded while the previous kernel still runs.
        bias: [N].
        residual: Shaped as the result. It may be `out`.
        activation: "silu", "gelu" or "gelu_tanh" gives f(gate) * values, [..., N / 2]. A packed weight must be gated.
        out_dtype: float32, or by default the dtype of `x`.
    """
    data = x if isinstance(x, Tensor) else x.data
    expect_rows("linear", data)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"linear: activation is {activation!r}, expected one of {list(_ACTIVATIONS)}")
    if isinstance(w, Tensor):
        if w.dim() != 2:
            raise ValueError(f"linear: w has shape {list(w.shape)}, expected [N, K]")
        weight, scales, spec = dense(w), None, WeightSpec(PLAIN, w.shape[0], w.shape[1], int(activation is not None))
    else:
        weight, scales, spec = w.tensors[0], w.scales, w.spec
    shape = (*data.shape[:-1], spec.n // 2 if activation else spec.n)
    out = result("linear", out, data, shape, out_dtype or (x.dtype if out is None else None))
    if residual is not None:
        residual = rows(expect_shape("linear", "residual", residual, shape))
    operand, x_scales = _operand(x, w)
    call(
        native.linear, written := writable_rows(out), operand, weight, list(spec), dense(bias), residual,
        _ACTIVATIONS[activation], scales, x_scales,
    )  # fmt: skip
    return write_back(out, written)
