import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import wootz
from support import assert_surroundings_untouched, layouts
from wootz.check import oracles
from wootz.check.rowwise import check_branch_norm, check_norm
from wootz.check.tensors import FLOATS, HALVES, assert_rounded, assert_same_bits, nans, randn


@given(st.integers(0, 9), st.integers(1, 2100), st.sampled_from(FLOATS), layouts, st.booleans(), st.booleans())
@example(3, 3584, torch.float16, "dense", True, True)
@example(3, 3584, torch.float16, "odd", True, True)
@example(2, 40_000, torch.bfloat16, "dense", True, True)
def test_matches_float64(device, tokens, width, dtype, layout, weighted, add):
    x, residual = (randn(tokens, width, dtype=dtype, layout=layout) for _ in range(2))
    out = nans(tokens, width, dtype=dtype, layout=layout)
    check_norm(x, randn(width, dtype=dtype, layout=layout) if weighted else None, residual if add else None, out)
    assert_surroundings_untouched(out)


def test_adds_its_offset_before_any_rounding(device):
    check_norm(randn(3, 512), randn(512, scale=0.01), offset=1)
    with pytest.raises(ValueError, match="rms_norm: offset is 1, expected 0 without a weight"):
        wootz.rms_norm(randn(3, 512), None, 1e-6, 1)


@given(st.integers(0, 5), st.integers(1, 2100), st.sampled_from(FLOATS), layouts, st.booleans(), st.booleans())
@example(2, 5376, torch.bfloat16, "dense", True, False)
@example(2, 40_000, torch.bfloat16, "dense", False, True)
def test_normalises_a_branch_before_it_adds_it(device, tokens, width, dtype, layout, scaled, offset):
    x, residual = (randn(tokens, width, dtype=dtype, layout=layout) for _ in range(2))
    check_branch_norm(x, residual, randn(2, width, dtype=dtype), randn(1, dtype=dtype) if scaled else None, offset)
    assert_surroundings_untouched(residual)


@given(st.sampled_from([(300, 77), (9, 4096), (2, 20_001)]), st.sampled_from(HALVES), layouts, st.booleans())
def test_can_round_as_torch_does(device, shape, dtype, layout, add):
    x, residual = (randn(*shape, dtype=dtype, layout=layout) for _ in range(2))
    weight, summed = randn(shape[1], dtype=dtype), x.float() + residual * add
    unit = oracles.rms_norm(summed, None, 1e-5)
    wootz.rms_norm(x, weight, 1e-5, residual=residual if add else None, round_before_weight=True, out=x)
    assert_rounded(x, unit * weight, 4 * torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps, roundings=2.01)
    assert (x != unit.to(dtype) * weight).float().mean() < 1e-3  # Near a tie, float32 may round the other way.
    if add:
        assert_same_bits(residual, summed.to(dtype))
    assert_surroundings_untouched(x)


def test_works_in_place(device):
    for width in (64, 20_000):
        x = randn(3, width)
        check_norm(x, randn(width), out=x)


def test_takes_any_dimensions(device):
    check_norm(randn(2, 3, 16), randn(16), randn(2, 3, 16, layout="odd"))
    check_norm(randn(16, 5).T, randn(32)[::2], randn(16, 5).T)


def test_nan_stays_in_its_row(device):
    x = randn(3, 128)
    clean = wootz.rms_norm(x, None, 1e-6)
    x[1, 5] = torch.nan
    out = wootz.rms_norm(x, None, 1e-6)
    assert out[1].isnan().all()
    assert_same_bits(out[::2], clean[::2])
