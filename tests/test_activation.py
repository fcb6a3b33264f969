import pytest
import wootz
from hypothesis import example, given
from hypothesis import strategies as st
from support import FLOAT32_STEP, FLOATS, HALVES, assert_rounded, assert_surroundings_untouched, layouts, nans, randn

import torch


def check(x, out=None):
    gate, values = x.double().tensor_split(2, -1)
    exact = gate * gate.sigmoid() * values
    tiny = torch.finfo(x.dtype).smallest_normal * torch.finfo(x.dtype).eps * values.abs()
    assert_rounded(wootz.silu_and_mul(x, out=out), exact, 4 * FLOAT32_STEP * exact.abs() + tiny, roundings=2)


@given(st.integers(0, 9), st.integers(0, 300), st.sampled_from(FLOATS), layouts, layouts)
@example(0, 128, torch.bfloat16, "dense", "dense")
@example(1, 8448, torch.bfloat16, "dense", "dense")
def test_matches_float64(device, tokens, width, dtype, layout, out_layout):
    out = nans(tokens, width, dtype=dtype, layout=out_layout)
    check(randn(tokens, 2 * width, dtype=dtype, layout=layout, scale=3), out)
    assert_surroundings_untouched(out)


def test_takes_any_dimensions(device):
    check(randn(16))
    check(randn(2, 3, 16), out=nans(2, 3, 8, layout="odd"))
    check(randn(16, 5).T, out=nans(8, 5).T)


@pytest.mark.parametrize("dtype", HALVES)
def test_equals_torch_on_every_gate(gpu, dtype):
    gate = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = randn(2**16, dtype=dtype)
    expected = torch.nn.functional.silu(gate) * values
    torch.testing.assert_close(wootz.silu_and_mul(torch.cat([gate, values])), expected, rtol=0, atol=0, equal_nan=True)
