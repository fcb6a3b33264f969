"""`lora` against float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

import wootz
from wootz.check.tensors import FLOAT32_STEP, assert_rounded, assert_same_bits, randn

ADAPTERS = 3


def check_lora(ids: Tensor, k: int, slices: Sequence[tuple[int, int]], dtype: torch.dtype, layout: str) -> Tensor:
    """A slice is (rank, width). Adapters that no token has, and the x of tokens that have none, are NaN."""
    a_slices = [randn(ADAPTERS, rank, k, dtype=dtype, layout=layout, scale=k**-0.5) for rank, _ in slices]
    b_slices = [randn(ADAPTERS, width, rank, dtype=dtype, layout=layout, scale=0.3) for rank, width in slices]
    x, y = (randn(len(ids), n, dtype=dtype, layout=layout) for n in (k, sum(width for _, width in slices)))
    idle, before = (ids < 0) | (ids >= ADAPTERS), y.clone()
    x[idle] = torch.nan
    exact, slack, format = y.double(), torch.zeros_like(y, dtype=torch.float64), torch.finfo(dtype)
    for adapter in range(ADAPTERS):
        own, column = ids == adapter, 0
        for a, b in zip(a_slices, b_slices, strict=True):
            columns = slice(column, column := column + b.shape[1])
            if not own.any():
                a[adapter] = b[adapter] = torch.nan
            rows, down, up = x[own].double(), a[adapter].double().T, b[adapter].double().T
            shrunk = rows @ down
            error = (format.eps / 2 + 16 * FLOAT32_STEP) * (shrunk.abs() + format.smallest_normal)
            exact[own, columns] += shrunk @ up
            slack[own, columns] = (error + 4 * FLOAT32_STEP * (rows.abs() @ down.abs())) @ up.abs()
    wootz.lora(y, x, a_slices, b_slices, ids)
    assert_rounded(y, exact, slack + FLOAT32_STEP * exact.abs())
    assert_same_bits(y[idle], before[idle])
    return y
