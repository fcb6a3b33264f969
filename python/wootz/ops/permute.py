from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_rows, result, rows, writable_rows, write_back


def permute_cols(x: Tensor, perm: Tensor, *, out: Tensor | None = None) -> Tensor:
    """x[..., perm], where `perm` is int32 or int64. An index outside `x` gives zeros."""
    expect_rows("permute_cols", x)
    out = result("permute_cols", out, x, (*x.shape[:-1], perm.numel()))
    call(native.permute_cols, written := writable_rows(out), rows(x), dense(perm))
    return write_back(out, written)
