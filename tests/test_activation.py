import functools

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F

import wootz
from support import assert_surroundings_untouched, layouts
from wootz.check import oracles
from wootz.check.rowwise import check_activation, check_gate
from wootz.check.tensors import FLOATS, assert_same_bits, nans, randn


@pytest.mark.parametrize("name", oracles.ACTIVATIONS)
@given(st.integers(0, 9), st.integers(0, 300) | st.sampled_from([64, 1040]), st.sampled_from(FLOATS), layouts, layouts)
@example(0, 128, torch.bfloat16, "dense", "dense")
@example(1, 8448, torch.bfloat16, "dense", "dense")
def test_matches_float64(device, name, tokens, width, dtype, layout, out_layout):
    out = nans(tokens, width, dtype=dtype, layout=out_layout)
    with wootz.settings(variant=tokens % 2):  # 256-bit vectors.
        check_activation(
            name, randn(tokens, width * (2 if "_and_" in name else 1), dtype=dtype, layout=layout, scale=3), out
        )
    assert_surroundings_untouched(out)


def test_takes_any_dimensions(device):
    check_activation("silu_and_mul", randn(16))
    check_activation("silu_and_mul", randn(2, 3, 16), out=nans(2, 3, 8, layout="odd"))
    check_activation("silu_and_mul", randn(16, 5).T, out=nans(8, 5).T)


def test_settings_of_functions(device):
    assert wootz.swigluoai_and_mul(torch.tensor([20.0, -20]).bfloat16(), limit=10).item() == -90
    assert wootz.swigluoai_and_mul(torch.tensor([2.0, 3]), alpha=0).item() == 4
    assert wootz.fatrelu_and_mul(torch.tensor([0.5, 0.75, 2, 2]), 0.5).tolist() == [0, 1.5]


@pytest.mark.parametrize("dtype", FLOATS)
def test_equals_torch_on_every_gate(gpu, dtype):
    gate = (
        randn(2**16, dtype=dtype, scale=4)
        if dtype == torch.float32
        else torch.arange(-(2**15), 2**15).short().view(dtype)
    )
    values = randn(2**16, dtype=dtype)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    for name, function in oracles.AS_TORCH.items():
        x = torch.cat([values, gate] if name == "mul_and_silu" else [gate, values])
        got, expected = getattr(wootz, name)(x), function(x)
        assert_same_bits(got.nan_to_num(), expected.nan_to_num())
        assert torch.equal(got.isnan(), expected.isnan())
    torch.testing.assert_close(
        wootz.fatrelu_and_mul(torch.cat([gate, values]), 0.3), F.threshold(gate, 0.3, 0) * values, **exactly
    )


@given(st.integers(0, 20), st.integers(1, 300), st.sampled_from(FLOATS), layouts)
def test_permutes_columns(device, tokens, width, dtype, layout):
    x, perm = randn(tokens, width, dtype=dtype, layout=layout), torch.randperm(width, dtype=torch.int32)
    assert_same_bits(wootz.permute_cols(x, perm), x[:, perm])
    assert wootz.permute_cols(x, torch.tensor([-1, width, 2**40])).eq(0).all()


@given(st.integers(0, 5), st.integers(1, 40), st.sampled_from([1, 8, 21, 24, 128, 256, 512]), layouts, st.data())
def test_gate(device, tokens, heads, dim, layout, data):
    functions = st.sampled_from(["sigmoid", "silu", "gelu", "gelu_tanh"])
    dtype, function, normed, apart = data.draw(
        st.tuples(st.sampled_from(FLOATS), functions, st.booleans(), st.booleans())
    )
    x, out = (make(tokens, heads * dim, dtype=dtype, layout=layout) for make in (randn, nans))
    gates = randn(tokens, *((heads, dim) if apart else (heads * dim,)), dtype=dtype, layout=layout, scale=3)
    check_gate(x, gates, function, randn(dim, dtype=dtype) if normed else None, out)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("format", ["fp8", "fp8-tensor", "fp8-block", "nvfp4"])
@pytest.mark.parametrize(("heads", "dim"), [(3, 128), (80, 128), (5, 21)])
def test_gate_quantises_its_rounded_result(device, format, heads, dim):
    gate = functools.partial(wootz.gate, randn(7, heads * dim), randn(7, heads, dim), "silu", weight=randn(dim))
    for got, expected in zip(gate(quantize=format), wootz.quantize(gate(), format), strict=True):
        assert_same_bits(got, expected)
