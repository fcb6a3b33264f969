from torch import Tensor
from wootz._library import call, native
from wootz.ops._tensors import expect_rows, result, rows, writable_rows, write_back


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """silu(gate) * values, where `x` is [..., 2 * width] with the gate first."""
    expect_rows("silu_and_mul", x)
    out = result("silu_and_mul", out, x, (*x.shape[:-1], x.shape[-1] // 2))
    call(native.silu_and_mul, written := writable_rows(out), rows(x))
    return write_back(out, written)
