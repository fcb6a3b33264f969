import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wootz
from wootz.check import oracles
from wootz.check.tensors import FLOATS, assert_same_bits, matrix_dtypes

EVERY_CODE = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=3), st.integers(0, 100), st.booleans())
def test_fused_parts_keep_their_values(device, halves, half_k, gated):
    layers = [oracles.random_mxfp4(2 * n, 2 * half_k) for n in halves]
    exact = torch.cat([oracles.mxfp4_values(layer) for layer in layers]).float()
    assert torch.equal(wootz.pack(layers, gated=gated).dequantize(), exact)


def test_every_code_under_scales_of_every_size(device):
    largest = torch.arange(30, 253)[:, None]
    layer = {
        "weight": torch.tensor(EVERY_CODE).byte().repeat(len(largest), 8),
        "weight_scale": (largest - torch.randint(25, (len(largest), 4)) * torch.tensor([1, 0, 1, 1])).byte(),
    }
    w, exact = wootz.pack(layer), oracles.mxfp4_values(layer).float()
    assert torch.equal(w.dequantize(), exact)
    for dtype in matrix_dtypes(device):
        for tokens in (8, 128):
            got = [wootz.linear(x, w, out_dtype=torch.float32) for x in torch.eye(128, dtype=dtype).split(tokens)]
            assert torch.equal(torch.cat(got).T, exact)


def test_a_rows_scales_may_lie_far_apart(device):
    layer = {
        "weight": torch.tensor(EVERY_CODE).byte().repeat(1, 8),
        "weight_scale": torch.tensor([[120, 0, 10, 80]]).byte(),
    }
    w, exact = wootz.pack(layer), oracles.mxfp4_values(layer).float()
    assert torch.equal(w.dequantize(), exact)
    for dtype in matrix_dtypes(device):
        error = wootz.linear(torch.eye(128, dtype=dtype), w, out_dtype=torch.float32).T - exact
        assert error.abs().max() <= (2**-44 if dtype == torch.float16 else 2**-124)


@given(st.integers(1, 70), st.integers(1, 6), st.sampled_from(FLOATS))
def test_quantises_to_the_nearest_code_by_the_least_scale_that_holds_all(device, n, groups, dtype):
    weight = (torch.randn(n, groups, 32) * torch.randn(n, 1, 1).mul(2).exp() / 100).to(dtype)
    weight[0, 0] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 4)
    powers = torch.tensor([2.0**exponent for exponent in range(-60, 60)])
    places = torch.searchsorted(6 * powers, weight.float().abs().amax(2, keepdim=True))
    codes, scales = oracles.e2m1_codes(weight.float() / powers[places]).flatten(1), places - 60
    layer = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": (scales[..., 0] + 127).byte()}
    assert torch.equal(wootz.pack(weight.flatten(1), "mxfp4").dequantize(), oracles.mxfp4_values(layer).float())


def test_zeros_and_ragged_groups(device):
    weight = torch.randn(5, 45) * torch.arange(5)[:, None]
    padded = wootz.pack(torch.nn.functional.pad(weight, (0, 19)), "mxfp4").dequantize()
    assert_same_bits(wootz.pack(weight, "mxfp4").dequantize(), padded[:, :45])
    assert padded[0].eq(0).all()


def test_scales_may_have_their_own_dtype_and_may_not_be_nan():
    layer = oracles.random_mxfp4(4, 64)
    typed = layer | {"weight_scale": layer["weight_scale"].view(torch.float8_e8m0fnu)}
    assert_same_bits(wootz.pack(typed).dequantize(), wootz.pack(layer).dequantize())
    layer["weight_scale"][1, 1] = 255
    with pytest.raises(ValueError, match="scale holds NaN"):
        wootz.pack(layer)
