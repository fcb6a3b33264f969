"""Inputs in awkward layouts, and comparisons whose tolerances follow from the number formats."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]
FLOAT32_STEP = 2.0**-23


def matrix_dtypes(device: torch.device) -> list[torch.dtype]:
    return FLOATS if device.type == "cpu" else HALVES


def laid_out(x: Tensor, layout: str) -> Tensor:
    """A copy of `x`. Unless it is dense, its rows lie apart with NaN around them, and if odd they are unaligned."""
    if layout == "dense":
        return x.clone()
    before, after = (16, 16 + -x.shape[-1] % 16) if layout == "padded" else (1, 2)
    filler = float("nan") if x.is_floating_point() else 113
    room = x.new_full((*x.shape[:-1], before + x.shape[-1] + after), filler)
    return room[..., before : before + x.shape[-1]].copy_(x)


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, layout: str = "dense", scale: float = 1.0) -> Tensor:
    return laid_out((torch.randn(shape) * scale).to(dtype), layout)


def nans(*shape: int, dtype: torch.dtype = torch.bfloat16, layout: str = "dense") -> Tensor:
    return laid_out(torch.full(shape, float("nan")).to(dtype), layout)


def int32(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def expect(holds: object, fault: str) -> None:
    """An `assert` that `python -O` keeps."""
    if not holds:
        raise AssertionError(fault)


def assert_rounded(got: Tensor, exact: Tensor, slack: Tensor | float = 0.0, roundings: int = 1) -> None:
    """Each value is `exact` but for `slack` (the arithmetic's own error) and so many roundings to its dtype."""
    expect(got.shape == exact.shape, f"the shape is {list(got.shape)}, expected {list(exact.shape)}")
    format = torch.finfo(got.dtype)
    allowed = slack + roundings * format.eps / 2 * (exact.abs() + slack + format.smallest_normal)
    wrong = ~(((got.double() - exact).abs() <= allowed) | (got.double() == exact))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{int(wrong.sum())} of {got.numel()} are wrong; at {at}: {got[at]}, expected {exact[at]}")


def assert_same_bits(a: Tensor, b: Tensor) -> None:
    expect((a.shape, a.dtype) == (b.shape, b.dtype), f"{a.dtype} {list(a.shape)} against {b.dtype} {list(b.shape)}")
    if a.numel():
        first, second = (x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8) for x in (a, b))
        differing = int((first != second).sum())
        expect(not differing, f"{differing} of {len(first)} bytes differ")
