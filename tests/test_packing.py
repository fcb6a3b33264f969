import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import wootz
from support import layouts
from wootz.check import oracles
from wootz.check.tensors import FLOATS, assert_rounded, assert_same_bits, laid_out, matrix_dtypes, randn


def assert_holds(packed, *layers):
    assert torch.equal(packed.dequantize(), torch.cat([oracles.nvfp4_values(layer) for layer in layers]).float())


@given(st.lists(st.integers(0, 40), min_size=1, max_size=3), st.integers(0, 100), st.booleans())
def test_fused_parts_keep_their_values(device, halves, half_k, gated):
    layers = [oracles.random_nvfp4(2 * n, 2 * half_k, scale=0.3 + i) for i, n in enumerate(halves)]
    assert_holds(wootz.pack(layers, gated=gated), *layers)


def test_every_code_under_every_scale(device):
    scales = torch.arange(256).byte().view(torch.float8_e4m3fn)
    layer = {
        "weight": torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]).byte().repeat(254, 4),
        "weight_scale": scales.view(torch.uint8)[~scales.float().isnan()][:, None].repeat(1, 4).view(scales.dtype),
        "weight_scale_2": torch.tensor(1.0),
    }
    assert_holds(w := wootz.pack(layer), layer)
    for dtype in matrix_dtypes(device):
        assert torch.equal(wootz.linear(torch.eye(64, dtype=dtype), w, out_dtype=torch.float32).T, w.dequantize())


@given(st.integers(1, 70), st.integers(1, 12), st.sampled_from(FLOATS), layouts)
def test_quantises_as_modelopt_does(device, n, groups, dtype, layout):
    weight = laid_out((torch.randn(n, 16 * groups) * torch.randn(n, 1).mul(3).exp() / 100).to(dtype), layout)
    assert_holds(wootz.pack(weight, "nvfp4"), oracles.quantize_nvfp4(weight))


@pytest.mark.parametrize("format", ["fp8", "fp8-tensor", "fp8-block"])
def test_fp8_weights_are_within_half_a_step(device, format):
    weight = (torch.randn(200, 300) * torch.randn(200, 1).exp()).bfloat16()
    largest = {
        "fp8": weight.abs().amax(1, keepdim=True),
        "fp8-tensor": weight.abs().amax(),
        "fp8-block": torch.max_pool2d(weight.abs().float()[None], 128, ceil_mode=True)[0].kron(torch.ones(128, 128))[
            :200, :300
        ],
    }[format].double()
    w = wootz.pack(weight, format)
    assert all(tensor.dtype == torch.uint8 for tensor in w.tensors)
    half_step = torch.maximum(weight.double().abs() * 2**-4, largest / 448 * 2**-10)
    assert_rounded(wootz.PackedWeight(w.tensors, w.spec).dequantize(), weight.double(), half_step, roundings=4)


def test_compressed_tensors_stores_the_reciprocal_of_the_global_scale(device):
    layer = oracles.random_nvfp4(4, 32, scale=0.25)
    renamed = {"weight_packed": layer["weight"], "weight_scale": layer["weight_scale"]}
    assert_holds(wootz.pack(renamed | {"weight_global_scale": torch.tensor([4.0])}), layer)


@pytest.mark.parametrize("scales", [(0.1, None), (0.0, 0.0), (torch.nan, 1.0)])
def test_absent_or_zero_input_scales_are_named(scales):
    layer = oracles.random_fp8(4, 32, blocks=False)[0]
    layers = [layer if scale is None else layer | {"input_scale": torch.tensor(scale)} for scale in scales]
    with pytest.raises(ValueError, match="input_scale is"):
        wootz.pack(layers, activations="fp8")
    assert wootz.pack(layers, activations="16bit").quantizer is None


def test_ties_go_to_the_even_code(device):
    row = torch.tensor([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2]) * 448
    assert torch.equal(wootz.pack(row, "nvfp4").dequantize(), torch.tensor([[6.0, 0, 1, 1, 2, 2, 4, 4] * 2]) * 448)


def test_a_ragged_group_is_quantised_as_if_padded_with_zeros(device):
    weight = randn(5, 21, layout="odd")
    padded = wootz.pack(torch.nn.functional.pad(weight, (0, 11)), "nvfp4")
    assert_same_bits(wootz.pack(weight, "nvfp4").dequantize(), padded.dequantize()[:, :21])


def test_zeros_stay_zeros(device):
    weight = randn(2, 64)
    weight[0] = 0
    assert wootz.pack(weight, "nvfp4").dequantize()[0].eq(0).all()
    assert wootz.pack(weight * 0, "nvfp4").dequantize().eq(0).all()


def test_padding_is_written(device):
    layer = oracles.random_nvfp4(3, 80)
    w, used = wootz.pack(layer), wootz.pack(layer)
    used.tensors[0].fill_(0x7F)
    assert wootz.pack(layer, out=used) is used
    assert_same_bits(used.tensors[0], w.tensors[0])


def test_one_16_bit_tensor_can_be_used_where_it_lies_and_several_are_joined(device):
    a, b = randn(3, 8), randn(5, 8)
    assert wootz.pack(a, copy=False).tensors[0].data_ptr() == a.data_ptr()
    assert torch.equal(wootz.pack([a, {"weight": b}]).dequantize(), torch.cat([a, b]).float())


RELOADED = {
    "floats": (wootz.pack, lambda: [randn(6, 32)]),
    "heads": (wootz.pack, lambda: [randn(2, 6, 32)]),
    "fp8": (wootz.pack, lambda: [oracles.random_fp8(6, 32, blocks=False)[0]]),
    "experts": (wootz.pack_experts, lambda: [randn(2, 8, 32), randn(2, 32, 4)]),
}


@pytest.mark.parametrize("kind", RELOADED)
def test_a_reload_keeps_what_was_packed_first(device, kind):
    pack, make = RELOADED[kind]
    first, second = make(), make()
    before, w = copy.deepcopy(first), pack(*first)
    addresses = [tensor.data_ptr() for tensor in w.tensors]
    pack(*second, out=w)
    for own, kept in zip(tree_leaves(first), tree_leaves(before), strict=True):
        assert_same_bits(own, kept)
    torch.testing.assert_close(w.dequantize(), pack(*second).dequantize(), rtol=0, atol=0)
    assert [tensor.data_ptr() for tensor in w.tensors] == addresses


@pytest.mark.parametrize(
    ("format", "name", "value"),
    [
        ("rows", "weight_scale", torch.nan),
        ("rows", "weight_scale", torch.inf),
        ("nvfp4", "weight_scale", torch.nan),
        ("nvfp4", "weight_scale_2", torch.nan),
    ],
)
def test_scales_that_are_not_finite_are_refused(device, format, name, value):
    layer = oracles.random_nvfp4(4, 32) if format == "nvfp4" else oracles.random_fp8(4, 32, blocks=False)[0]
    spoilt = layer[name].float().clone()
    spoilt.view(-1)[-1] = value
    with pytest.raises(ValueError, match="scale holds NaN or infinity"):
        wootz.pack(layer | {name: spoilt.to(layer[name].dtype)})


def test_is_rebuilt_from_its_tensors_and_spec(device):
    w = wootz.pack(layer := oracles.random_nvfp4(6, 32), gated=True)
    assert all(tensor.dtype == torch.uint8 for tensor in w.tensors)
    assert_holds(wootz.PackedWeight(list(w.tensors), tuple(w.spec)), layer)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_refuses_to_quantise_what_is_not_finite_and_leaves_out_alone(device, value):
    weight = randn(4, 32)
    w = wootz.pack(weight, "nvfp4")
    before = w.dequantize()
    weight[2, 3] = value
    with pytest.raises(ValueError, match="cannot be quantised"):
        wootz.pack(weight, "nvfp4", out=w)
    assert_same_bits(w.dequantize(), before)


@pytest.mark.parametrize("change", [{"format": 9}, {"activations": 1}, {"activations": 7}], ids=str)
def test_a_weight_rebuilt_with_a_wrong_spec_is_refused(change):
    w = wootz.pack(randn(8, 16))
    with pytest.raises(ValueError, match="expected a format that `pack` gives"):
        wootz.PackedWeight(w.tensors, w.spec._replace(**change))


def test_packing_again_says_what_to_do():
    w = wootz.pack(randn(8, 16), "nvfp4")
    for given_weight in (w, [w, w], [randn(8, 16), w]):
        with pytest.raises(TypeError, match=r"packed already.*pass the originals in one list"):
            wootz.pack(given_weight)
        with pytest.raises(TypeError, match="pack_experts: a weight is packed already"):
            wootz.pack_experts([given_weight], [randn(16, 4)])


def test_a_spec_may_name_the_plain_format(device):
    x, weight = randn(2, 16), randn(8, 16)
    w = wootz.PackedWeight((weight,), wootz.WeightSpec(0, 8, 16))
    assert_same_bits(wootz.linear(x, w), wootz.linear(x, weight))
