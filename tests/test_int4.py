"""INT4 in the layouts of its three producers, and Wootz's own quantiser."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wootz
from wootz.check import oracles
from wootz.check.tensors import FLOATS, HALVES, assert_same_bits, matrix_dtypes, randn
from wootz.formats import read_part

LAYOUTS = ["compressed-tensors", "gptq", "gptq_v2", "awq"]


def stored(layout, codes, zeros, scales):
    if layout == "compressed-tensors":
        return {
            "weight_packed": oracles.in_words(codes),
            "weight_scale": scales,
            "weight_zero_point": oracles.in_words(zeros.T).T,
        }
    if layout == "awq":
        rows = torch.arange(len(codes)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        return {
            "qweight": oracles.in_words(codes[rows].T),
            "qzeros": oracles.in_words(zeros[rows].T),
            "scales": scales.T.contiguous(),
        }
    name, less = ("qzeros", 1) if layout == "gptq" else ("qzeros_v2", 0)
    return {
        "qweight": oracles.in_words(codes).T.contiguous(),
        name: oracles.in_words(zeros.T - less),
        "scales": scales.T.contiguous(),
    }


def random_layer(layout, n, k, group, dtype=torch.float16):
    own = torch.arange(k) // (group or k)
    shape = n, int(own[-1]) + 1
    codes, zeros, scales = (
        torch.randint(16, (n, k)),
        torch.randint(int(layout == "gptq"), 16, shape),
        randn(*shape, dtype=dtype),
    )
    return stored(layout, codes, zeros, scales), (codes - zeros[:, own]) * scales.float()[:, own]


@pytest.mark.parametrize("layout", LAYOUTS)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.sampled_from([32, 64, 128, 0])), min_size=1, max_size=3),
    st.integers(1, 50),
    st.sampled_from(HALVES),
)
def test_fused_parts_keep_their_values(device, layout, parts, words, dtype):
    layers, values = zip(*(random_layer(layout, 8 * n, 8 * words, group, dtype) for n, group in parts), strict=True)
    assert torch.equal(wootz.pack(layers, gated=words % 2).dequantize(), torch.cat(values))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("group", [32, 128, 0])
def test_a_share_may_begin_within_a_group(layout, group):
    layer, values = random_layer(layout, 32, 400, group)
    for start, end in (0, 96), (96, 320), (320, 400), (128, 256):
        assert torch.equal(
            wootz.pack([read_part(layer).cut(0, 8, 24).cut(1, start, end)]).dequantize(), values[8:24, start:end]
        )


@pytest.mark.parametrize("scale_dtype", HALVES)
@pytest.mark.parametrize("group", [32, 64])
@pytest.mark.parametrize("symmetric", [False, True])
def test_every_code_with_every_zero_point_is_rounded_once(device, scale_dtype, group, symmetric):
    """bfloat16 activations round float16's scales first."""
    codes, zeros = torch.arange(128).remainder(16).repeat(256, 1), torch.randint(16, (256, 128 // group))
    scales = (
        (1 + torch.rand(zeros.shape)) * torch.randn(zeros.shape).sign() * 2.0 ** torch.randint(-12, 7, zeros.shape)
    ).to(scale_dtype)
    scales[0, 0], zeros[:, 0] = 0, torch.arange(256) // 2 % 16
    layer = stored("compressed-tensors", codes, zeros.fill_(8) if symmetric else zeros, scales)
    w = wootz.pack({name: own for name, own in layer.items() if not (symmetric and "zero" in name)})
    for dtype in matrix_dtypes(device):
        rounded = scales.to(dtype) if device.type == "cuda" else scales
        exact = (codes - zeros.repeat_interleave(group, 1)) * rounded.float().repeat_interleave(group, 1)
        for tokens in (8, 128):
            got = torch.cat(
                [wootz.linear(x, w, out_dtype=torch.float32) for x in torch.eye(128, dtype=dtype).split(tokens)]
            )
            assert torch.equal(got.T, exact.to(dtype).float() if device.type == "cuda" else exact)


def test_scales_may_be_far_beyond_float16_and_far_apart(device):
    codes, zeros = torch.randint(16, (8, 128)), torch.randint(16, (8, 2))
    scales = (torch.tensor([1, 2.0**-28]) * 1.5 * 2.0 ** torch.arange(-40, 56, 12)[:, None]).bfloat16()
    w = wootz.pack(stored("compressed-tensors", codes, zeros, scales))
    exact = (codes - zeros.repeat_interleave(64, 1)) * scales.float().repeat_interleave(64, 1)
    assert torch.equal(w.dequantize(), exact)
    for dtype in HALVES:
        got = wootz.linear(torch.eye(128, dtype=dtype), w, out_dtype=torch.float32).T
        assert ((got - exact).abs() <= 2**-27 * scales[:, :1].float() * (dtype == torch.float16)).all()


@given(st.integers(0, 40), st.integers(0, 300), st.sampled_from(FLOATS))
def test_quantises_to_within_half_a_step(device, n, k, dtype):
    weight = (torch.randn(n, k) * torch.randn(n, 1).mul(2).exp() / 50 + torch.randn(n, 1) / 50).to(dtype)
    weight[:1] = 0
    groups = torch.nn.functional.pad(weight.double(), (0, -k % 128)).view(n, -(-k // 128), 128)
    span = groups.amax(2).clamp(min=0) - groups.amin(2).clamp(max=0)
    steps = (span / 15 * (1 + 2**-7) + 2**-24 * (span > 0)).repeat_interleave(128, 1)[:, :k]
    assert ((wootz.pack(weight, "int4").dequantize() - weight.double()).abs() <= steps / 2 * (1 + 2**-16)).all()


def test_parts_without_zero_points_may_join_those_with(device):
    layers, values = zip(*(oracles.random_int4(12, 256, torch.float16, 64, own) for own in (True, False)), strict=True)
    assert torch.equal(wootz.pack(layers).dequantize(), torch.cat(values).float())


def test_padding_is_written(device):
    layer = oracles.random_int4(3, 77, torch.float16, 32)[0]
    w, used = wootz.pack(layer), wootz.pack(layer)
    used.tensors[0].fill_(0x7F)
    assert_same_bits(wootz.pack(layer, out=used).tensors[0], w.tensors[0])


def test_groups_in_their_own_order_are_no_act_order():
    layer, values = random_layer("gptq", 8, 128, 32)
    assert torch.equal(wootz.pack(layer | {"g_idx": torch.arange(128).int() // 32}).dequantize(), values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: {"g_idx": torch.arange(128).int() % 4}, "g_idx permutes the groups, and act-order"),
        (lambda own: {"qzeros": own["qzeros"] | 0xF0}, "qzeros holds 15, which is ambiguous"),
        (lambda own: {"qzeros": own["qzeros"][1:]}, r"qzeros has shape \[3, 1\], expected \[4, 1\]"),
        (lambda own: {"scales": own["scales"].repeat(2, 1)}, "scales has 8 groups for 128 columns"),
        (lambda own: {"scales": own["scales"][:, 1:]}, r"scales has shape \[4, 7\], expected \[4, 8\]"),
        (lambda own: {"scales": own["scales"] / 0}, "holds NaN or infinity"),
        (lambda own: {"weight_scale_2": torch.ones(1)}, "weight_scale_2 is given, expected none"),
    ],
)
def test_what_would_be_misread_is_refused(change, message):
    layer = random_layer("gptq", 8, 128, 32)[0]
    with pytest.raises(ValueError, match=message):
        wootz.pack(layer | change(layer))
