import torch
from torch import Tensor
from wootz._library import call, native
from wootz.ops._tensors import dense, expect_rows, expect_shape, result, rows, writable_rows, write_back
from wootz.ops.packing import PLAIN, PackedWeight, WeightSpec

_ACTIVATIONS = {None: 0, "silu": 1, "silu_and_mul": 1}


def linear(
    x: Tensor,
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
        x: [..., K] in float16 or bfloat16; on the CPU, float32 too.
        w: From `pack`, or a plain [N, K] tensor. A packed weight is loaded while the previous kernel still runs.
        bias: [N].
        residual: Shaped as the result. It may be `out`.
        activation: "silu" gives silu(gate) * values, [..., N / 2]. A packed weight must be gated.
        out_dtype: float32, or by default the dtype of `x`.
    """
    expect_rows("linear", x)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"linear: activation is {activation!r}, expected one of {list(_ACTIVATIONS)}")
    if isinstance(w, Tensor):
        if w.dim() != 2:
            raise ValueError(f"linear: w has shape {list(w.shape)}, expected [N, K]")
        weight, spec = dense(w), WeightSpec(PLAIN, w.shape[0], w.shape[1], int(activation is not None))
    else:
        weight, spec = w.tensors[0], w.spec
    shape = (*x.shape[:-1], spec.n // 2 if activation else spec.n)
    out = result("linear", out, x, shape, out_dtype)
    if residual is not None:
        residual = rows(expect_shape("linear", "residual", residual, shape))
    written = writable_rows(out)
    call(native.linear, written, rows(x), weight, list(spec), dense(bias), residual, _ACTIVATIONS[activation])
    return write_back(out, written)
