from typing import Any, NamedTuple

from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_rows, expect_shape, flat, rows, writable_rows, write_back
from wootz.formats.quantize import Quantized, Quantizer, emit


class Norm(NamedTuple):
    """An `rms_norm`, for the ops that can apply one to their input."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    *,
    residual: Tensor | None = None,
    x_weight: Tensor | None = None,
    residual_scale: Tensor | None = None,
    round_before_weight: bool = False,
    quantize: str | Quantizer | None = None,
    scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """x / sqrt(mean(x^2) + eps) * (weight + offset) over the last dimension, rounded once. `out` may be `x`.

    Args:
        offset: 1 for the models that store their weights less 1. It is added in float32.
        residual: `x` is added to it in place, and the sum is normalised.
        x_weight: With `residual`, `x` first goes through a norm of its own, which has this weight.
        residual_scale: With `x_weight`, one number that multiplies the sum, in `residual` too.
        round_before_weight: Rounds as the usual formula in torch does, which is slower: before the weight too, and not
            the sum that is normalised.
        quantize: With `scale`, as in `wootz.quantize`. The result is then a `Quantized`.
    """

    def kernel(written: Tensor, *quantizer: Any) -> None:
        summed = None if residual is None else writable_rows(expect_shape("rms_norm", "residual", residual, x.shape))
        call(
            native.rms_norm,
            written, rows(x), dense(weight), eps, offset, summed, round_before_weight, dense(x_weight),
            flat(residual_scale), *quantizer,
        )  # fmt: skip
        if residual is not None and summed is not None:
            write_back(residual, summed)

    expect_rows("rms_norm", x)
    return emit("rms_norm", kernel, x, x.shape, quantize, scale, out)
