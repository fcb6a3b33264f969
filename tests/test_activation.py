import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F

import wootz
from support import (
    FLOAT32_STEP,
    FLOATS,
    assert_rounded,
    assert_same_bits,
    assert_surroundings_untouched,
    layouts,
    nans,
    randn,
)


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def gated(function, swapped=False):
    def whole(x):
        gate, values = x.tensor_split(2, -1)[:: -1 if swapped else 1]
        return function(gate) * values

    return whole


def swigluoai(x):
    gate, values = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return (values + 1) * gate * (1.702 * gate).sigmoid()


AS_TORCH = {
    "silu_and_mul": gated(F.silu),
    "mul_and_silu": gated(F.silu, swapped=True),
    "gelu_and_mul": gated(F.gelu),
    "gelu_tanh_and_mul": gated(gelu_tanh),
    "fatrelu_and_mul": gated(lambda x: F.threshold(x, 0, 0)),
}
FUNCTIONS = AS_TORCH | {"swigluoai_and_mul": swigluoai, "gelu_new": gelu_tanh, "gelu_fast": gelu_tanh}
FUNCTIONS |= {"gelu_quick": lambda x: x * (1.702 * x).sigmoid()}


def check(name, x, out=None):
    # In float32, 1 + erf cancels, so the error follows the size of the factors rather than that of the result.
    first, second = (
        (x[..., ::2], x[..., 1::2]) if "swiglu" in name else x.tensor_split(2, -1) if "_and_" in name else (x, x * 0)
    )
    size, format = (first.double().abs() + 1) * (second.double().abs() + 1), torch.finfo(x.dtype)
    slack = (4 * FLOAT32_STEP + format.smallest_normal * format.eps) * size
    assert_rounded(getattr(wootz, name)(x, out=out), FUNCTIONS[name](x.double()), slack, 2 if name in AS_TORCH else 1)


@pytest.mark.parametrize("name", FUNCTIONS)
@given(st.integers(0, 9), st.integers(0, 300) | st.sampled_from([64, 1040]), st.sampled_from(FLOATS), layouts, layouts)
@example(0, 128, torch.bfloat16, "dense", "dense")
@example(1, 8448, torch.bfloat16, "dense", "dense")
def test_matches_float64(device, name, tokens, width, dtype, layout, out_layout):
    out = nans(tokens, width, dtype=dtype, layout=out_layout)
    with wootz.settings(variant=tokens % 2):  # 256-bit vectors.
        check(name, randn(tokens, width * (2 if "_and_" in name else 1), dtype=dtype, layout=layout, scale=3), out)
    assert_surroundings_untouched(out)


def test_takes_any_dimensions(device):
    check("silu_and_mul", randn(16))
    check("silu_and_mul", randn(2, 3, 16), out=nans(2, 3, 8, layout="odd"))
    check("silu_and_mul", randn(16, 5).T, out=nans(8, 5).T)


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
    for name, function in AS_TORCH.items():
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
