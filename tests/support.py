"""Inputs in awkward layouts, and comparisons whose tolerances follow from the number formats."""

import torch
from hypothesis import strategies as st

HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]
FLOAT32_STEP = 2.0**-23

layouts = st.sampled_from(["dense", "dense", "padded", "odd"])


def matrix_dtypes(device):
    return FLOATS if device.type == "cpu" else HALVES


def laid_out(x, layout):
    """A copy of `x`. Unless it is dense, its rows lie apart with NaN around them, and if odd they are unaligned."""
    if layout == "dense":
        return x.clone()
    before, after = (16, 16 + -x.shape[-1] % 16) if layout == "padded" else (1, 2)
    filler = float("nan") if x.is_floating_point() else 113
    room = x.new_full((*x.shape[:-1], before + x.shape[-1] + after), filler)
    return room[..., before : before + x.shape[-1]].copy_(x)


def randn(*shape, dtype=torch.bfloat16, layout="dense", scale=1.0):
    return laid_out((torch.randn(shape) * scale).to(dtype), layout)


def nans(*shape, dtype=torch.bfloat16, layout="dense"):
    return laid_out(torch.full(shape, float("nan")).to(dtype), layout)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_rounded(got, exact, slack=0.0, roundings=1):
    """Each value is `exact` but for `slack` (the arithmetic's own error) and so many roundings to its dtype."""
    assert got.shape == exact.shape
    format = torch.finfo(got.dtype)
    allowed = slack + roundings * format.eps / 2 * (exact.abs() + slack + format.smallest_normal)
    wrong = ~(((got.double() - exact).abs() <= allowed) | (got.double() == exact))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(f"{int(wrong.sum())} of {got.numel()} are wrong; at {at}: {got[at]}, expected {exact[at]}")


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    assert (
        torch.equal(*(x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8) for x in (a, b)))
        if a.numel()
        else True
    )


def assert_surroundings_untouched(x):
    """For a float tensor from `laid_out`."""
    if x._base is not None:
        assert int(x._base.isnan().sum() - x.isnan().sum()) == x._base.numel() - x.numel()
