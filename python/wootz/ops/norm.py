from torch import Tensor
from wootz._library import call, native
from wootz.ops._tensors import dense, expect_rows, expect_shape, result, rows, writable_rows, write_back


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, *, residual: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight over the last dimension, rounded once.

    With `residual`, `x` is added to it in place and the sum is normalised. `out` may be `x`.
    """
    expect_rows("rms_norm", x)
    out = result("rms_norm", out, x, x.shape)
    summed = None if residual is None else writable_rows(expect_shape("rms_norm", "residual", residual, x.shape))
    call(native.rms_norm, written := writable_rows(out), rows(x), dense(weight), eps, summed)
    if residual is not None and summed is not None:
        write_back(residual, summed)
    return write_back(out, written)
