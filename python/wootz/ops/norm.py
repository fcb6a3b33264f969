from typing import Any, NamedTuple

from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_rows, expect_shape, rows, writable_rows, write_back
from wootz.formats.quantize import Quantized, Quantizer, emit


class Norm(NamedTuple):
    """An `rms_norm`, for the ops that can apply one to their input."""

    weight: Tensor | None
    eps: float


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    residual: Tensor | None = None,
    round_before_weight: bool = False,
    quantize: str | Quantizer | None = None,
    scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """x / sqrt(mean(x^2) + eps) * weight over the last dimension, rounded once. `out` may be `x`.

    With `residual`, `x` is added to it in place and the sum is normalised. With `quantize` and `scale`, as in
    `wootz.quantize`, the result is a `Quantized`. `round_before_weight` is slower, and rounds as the usual formula in
    torch does: before the weight too, and not the sum that is normalised.
    """

    def kernel(written: Tensor, *quantizer: Any) -> None:
        summed = None if residual is None else writable_rows(expect_shape("rms_norm", "residual", residual, x.shape))
        call(native.rms_norm, written, rows(x), dense(weight), eps, summed, round_before_weight, *quantizer)
        if residual is not None and summed is not None:
            write_back(residual, summed)

    expect_rows("rms_norm", x)
    return emit("rms_norm", kernel, x, x.shape, quantize, scale, out)
