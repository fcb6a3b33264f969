import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import wootz
from support import layouts
from wootz import Quantizer
from wootz.check import oracles
from wootz.check.tensors import FLOATS, HALVES, assert_same_bits, laid_out, randn

widths = st.integers(1, 300) | st.sampled_from([128, 1024, 2064])


def spread(tokens, width, dtype, layout="dense"):
    return laid_out((torch.randn(tokens, width) * torch.randn(tokens, 1).mul(2).exp()).to(dtype), layout)


def every_value(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    return values[~values.isnan()]


@pytest.mark.parametrize("group", [None, 32, 64, 128])
@given(st.integers(0, 9), widths, st.sampled_from(FLOATS), layouts, st.booleans(), st.sampled_from([torch.inf, 1.5]))
@example(2, 20_000, torch.bfloat16, "dense", False, torch.inf)
def test_measured_fp8(device, group, tokens, width, dtype, layout, power_of_two, limit):
    x = spread(tokens, width, dtype, layout)
    quantizer = Quantizer("fp8-block" if group else "fp8", None, group or 128, torch.tensor(limit), power_of_two)
    with wootz.settings(variant=tokens % 2):  # 256-bit vectors.
        got = wootz.quantize(x, quantizer)
    for own, expected in zip(got, oracles.quantize_fp8(x, group, power_of_two, limit), strict=True):
        assert_same_bits(own, expected)


@given(st.integers(1, 9), widths, st.sampled_from(FLOATS), layouts)
@example(3000, 64, torch.float16, "dense")
def test_one_scale_for_all(device, tokens, width, dtype, layout):
    data, scale = wootz.quantize(x := spread(tokens, width, dtype, layout), "fp8-tensor")
    assert scale.item() == (x.abs().max().double() / 448).float().item()
    assert_same_bits(data, oracles.to_fp8(x.float() * (1 / scale)))


def test_given_scales_for_blocks(device):
    x, scales = spread(70, 100, torch.bfloat16), torch.rand(3, 4) / 10
    inverses = (1 / scales).kron(torch.ones(32, 32))[:70, :100]
    assert_same_bits(wootz.quantize(x, Quantizer("fp8-block", scales, 32)).data, oracles.to_fp8(x.float() * inverses))


@given(st.integers(1, 9) | st.just(130), widths, st.sampled_from(FLOATS), layouts, st.booleans())
@example(1, 80, torch.bfloat16, "dense", True)
def test_nvfp4(device, tokens, width, dtype, layout, swizzled):
    x, quantizer = spread(tokens, width, dtype, layout), Quantizer("nvfp4", swizzled=swizzled)
    expected = oracles.quantize_nvfp4(torch.nn.functional.pad(x, (0, -width % 16)))
    out = wootz.quantize(x * 3, quantizer)
    out.scales.view(torch.uint8).fill_(0x7F)
    with wootz.settings(variant=tokens % 2):
        assert wootz.quantize(x, quantizer, out=out) is out
    assert_same_bits(out.data, expected["weight"])
    assert_same_bits(out.scales, oracles.swizzled(expected["weight_scale"]) if swizzled else expected["weight_scale"])
    assert out.global_scale.item() == expected["weight_scale_2"].item()


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_input(device, dtype):
    x, one = every_value(dtype), torch.tensor(1.0)
    assert_same_bits(wootz.quantize(x, "fp8", scale=one).data, oracles.to_fp8(x.float()))
    # A 6 beside each value makes its group's scale 1, and as a group's largest, each value makes a scale.
    groups = torch.nn.functional.pad(torch.stack([x.clamp(-6, 6), torch.full_like(x, 6)], 1), (0, 14))
    assert torch.equal(wootz.quantize(groups, "nvfp4", scale=one).data[:, 0] & 15, oracles.e2m1_codes(x.float()))
    scales = wootz.quantize(x[:, None], "nvfp4", scale=one).scales
    assert_same_bits(scales[:, 0], oracles.to_fp8((x.double().abs() / 6).float()))


@pytest.mark.parametrize("format", ["fp8", "fp8-tensor", "fp8-block", "nvfp4"])
def test_zero_rows_get_finite_scales_and_nan_stays_in_its_row(device, format):
    x = randn(3, 64, scale=0.1)
    x[0], x[2, 0] = 0, 5
    clean = wootz.quantize(x, format)
    assert clean.scales.float().isfinite().all()
    assert clean.data[0].view(torch.uint8).eq(0).all()
    x[1, 3] = torch.nan
    data, scales = wootz.quantize(x, format)
    assert (scales if format == "nvfp4" else data)[1].float().isnan().any()
    assert_same_bits(data[::2], clean.data[::2])
    assert_same_bits(scales[::2], clean.scales[::2])


QUANTIZERS = {
    "token": lambda: Quantizer("fp8"),
    "tensor": lambda: Quantizer("fp8-tensor"),
    "static": lambda: Quantizer("fp8", torch.tensor(0.02)),
    "block": lambda: Quantizer("fp8-block", power_of_two=True),
    "nvfp4": lambda: Quantizer("nvfp4", torch.tensor(0.004), swizzled=True),
}


@pytest.mark.parametrize("kind", QUANTIZERS)
@given(st.integers(0, 5), widths, st.sampled_from(FLOATS), layouts)
@example(1, 8448, torch.bfloat16, "dense")
def test_fused_gives_the_bits_of_unfused(device, kind, tokens, width, dtype, layout):
    x, weight, quantizer = (
        randn(tokens, 2 * width, dtype=dtype, layout=layout),
        randn(2 * width, dtype=dtype),
        QUANTIZERS[kind](),
    )
    for op in (
        lambda **options: wootz.silu_and_mul(x, **options),
        lambda **options: wootz.rms_norm(x, weight, 1e-6, residual=x.flip(1), **options),
        lambda **options: wootz.rms_norm(x, weight, 1e-6, residual=x.flip(1), round_before_weight=True, **options),
    ):
        with wootz.settings(variant=tokens % 2):
            for fused, unfused in zip(op(quantize=quantizer), wootz.quantize(op(), quantizer), strict=True):
                assert_same_bits(fused, unfused)


def test_a_scale_must_be_a_tensor():
    with pytest.raises(ValueError, match="expected a float32 tensor"):
        wootz.quantize(randn(1, 8), "fp8", scale=0.5)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("fp8", {"group": 32}),
        ("nvfp4", {"limit": torch.ones(())}),
        ("fp8", {"limit": torch.ones(()), "scale": torch.ones(())}),
    ],
)
def test_an_option_that_a_format_lacks_is_refused(format, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is .*, expected it only"):
        Quantizer(format, **options)
