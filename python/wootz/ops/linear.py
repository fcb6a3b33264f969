import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_rows, expect_shape, result, rows, writable_rows, write_back
from wootz.formats import format_of
from wootz.formats.dense import spec_of_floats
from wootz.formats.quantize import FP8, Quantized, Quantizer, fused_scale, quantized_operand
from wootz.formats.quantize import quantize as quantize_op
from wootz.ops.activation import FUSABLE
from wootz.ops.collective import Reduction
from wootz.ops.norm import Norm, rms_norm
from wootz.ops.weights import PackedWeight

_ACTIVATIONS = {None: 0} | FUSABLE | {f"{name}_and_mul": code for name, code in FUSABLE.items()}


def _operand(
    x: Tensor | Quantized, quantizer: Quantizer | None, k: int, normalizes: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, bool]:
    """The fields of an `Operand`. If the native op normalises `x`, it quantises it too."""
    if isinstance(x, Tensor):
        if quantizer is None or normalizes:
            return rows(x), fused_scale("linear", quantizer, None), None, False
        x = quantize_op(expect_shape("linear", "x", x, (*x.shape[:-1], k)), quantizer)
    return quantized_operand("linear", x, quantizer)


def _plan_norm(
    x: Tensor | Quantized, quantizer: Quantizer | None, norm: Norm | None, normalized: Tensor | None
) -> tuple[Tensor | Quantized, Tensor | None]:
    """The input, and any rows that the native op is to normalise it into. Where it cannot, that is done here."""
    if norm is None:
        if normalized is not None:
            raise ValueError("linear: normalized is given, expected it only with norm=")
        return x, None
    if not isinstance(x, Tensor):
        raise ValueError("linear: x is quantised, expected floats to normalise")
    if normalized is not None:
        expect_shape("linear", "normalized", normalized, x.shape)
    if quantizer is None:
        return x, writable_rows(x.new_empty(x.shape) if normalized is None else normalized)
    if normalized is None and fused_scale("linear", quantizer, None) is not None:
        return x, writable_rows(x.new_empty(x.shape, dtype=FP8))
    return rms_norm(x, *norm, quantize=quantizer if normalized is None else None, out=normalized), None


def _by_head(x: Tensor) -> Tensor:
    """As [tokens, heads, width]."""
    return dense(x if x.dim() == 3 else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:]))


def _gemm(arguments: tuple[Any, ...], *reduction: Any) -> None:
    call(native.linear_all_reduce if reduction else native.linear, *arguments, *reduction)


def linear(
    x: Tensor | Quantized,
    w: PackedWeight | Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    norm: Norm | None = None,
    normalized: Tensor | None = None,
    quantize: str | Quantizer | None = None,
    reduce: Reduction | None = None,
    in_layer: bool = False,
) -> Any:
    """activation(x w^T + bias) + residual, summed in float32 and rounded once.

    Args:
        x: [..., K] in float16 or bfloat16; on the CPU, float32 too. If the weight has a `quantizer`, `x` goes through
            that first, unless it is `Quantized` already.
        w: From `pack`, or a plain [N, K] tensor. A packed weight is loaded while the previous kernel still runs.
            With [heads, N, K], each head has its own: `x` is [..., heads, K], in any strides.
        bias: [N], or [heads, N].
        residual: Shaped as the result. It may be `out`.
        activation: "silu", "gelu" or "gelu_tanh" gives f(gate) * values, [..., N / 2]. A packed weight must be gated.
        out_dtype: float32, or by default the dtype of `x`.
        norm: (weight, eps), or a `Norm`. `x` goes through that first. One or two tokens often need no launch for it.
        normalized: Shaped as `x`. It gets the result of `norm`.
        quantize: As in `wootz.quantize`, and the result is a `Quantized`. FP8 by one given scale takes no launch of its
            own, and is rounded only once.
        reduce: The GEMM is this rank's part of that `all_reduce`, whose result is returned. Finished tiles go to the
            peers while the rest are computed.
        in_layer: A hint that small kernels come before and after it, as in a model's layer, and not other GEMMs. It
            changes no result. `norm` and `residual` imply it.
    """
    data = x if isinstance(x, Tensor) else x.data
    expect_rows("linear", data)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"linear: activation is {activation!r}, expected one of {list(_ACTIVATIONS)}")
    if isinstance(w, PackedWeight):
        weight, scales, spec, quantizer = w.tensors[0], w.scales, w.spec, w.quantizer
        per_head = weight.dim() > format_of(spec).packed_dims
    elif (dims := w.dim()) in (2, 3):
        weight, scales, quantizer, per_head = dense(w), None, None, dims == 3
        spec = spec_of_floats(w, activation is not None, prefetchable=False)
    else:
        raise ValueError(f"linear: w has shape {list(w.shape)}, expected [N, K] or [heads, N, K]")
    if per_head and (norm or quantize):
        raise ValueError("linear: norm or quantize is given, expected neither for a weight per head")

    shape, dtype = (*data.shape[:-1], spec.n // 2 if activation else spec.n), x.dtype
    if reduce:
        if out is not None or normalized is not None or quantize or per_head:
            raise ValueError(
                "linear: reduce is given, expected no out, normalized, quantize or weight per head with it"
            )
        out = reduce.scratch(data, shape, out_dtype or dtype)
    out_scale = fused_scale("linear", quantize, out)
    out = result(
        "linear", out, data, shape, FP8 if out_scale is not None else out_dtype or (dtype if out is None else None)
    )
    if residual is not None:
        expect_shape("linear", "residual", residual, shape)

    x, normed = _plan_norm(x, quantizer, norm, normalized)
    norm_weight, eps, offset = Norm(*norm) if norm and normed is not None else (None, 0.0, 0.0)
    if per_head:
        if not isinstance(x, Tensor) or x.shape[-2:-1] != w.shape[:1]:
            raise ValueError(f"linear: x has shape {list(data.shape)}, expected floats [..., {w.shape[0]}, {spec.k}]")
        in_place = out.stride(-1) == 1 if out.dim() == 3 else out.is_contiguous()
        written, x_rows = _by_head(out if in_place else out.contiguous()), _by_head(x)
        x_scales, group_scales, swizzled = None, None, False
    else:
        written = writable_rows(out)
        x_rows, x_scales, group_scales, swizzled = _operand(x, quantizer, spec.k, normed is not None)
    addend = None if residual is None else _by_head(residual) if per_head else rows(residual)
    arguments = (
        written, x_rows, weight, list(spec), dense(bias), addend, _ACTIVATIONS[activation], scales, x_scales,
        out_scale, normed, dense(norm_weight), eps, offset, group_scales, swizzled, in_layer,
    )  # fmt: skip
    if reduce:
        return reduce.of("linear", out, partial(_gemm, arguments))
    _gemm(arguments)

    if per_head:
        return out if in_place else out.copy_(written.view(shape))
    write_back(out, written)
    if normalized is not None and normed is not None:
        write_back(normalized, normed)
    if out_scale is not None:
        return Quantized(out, out_scale, dtype=dtype)
    return out if quantize is None else quantize_op(out, quantize)
