"""The options that fold a norm or a quantiser into its neighbour."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import wootz
from support import BATCHES, assert_surroundings_untouched, layouts
from wootz.check import oracles
from wootz.check.gemms import FORMATS, expected, make_weight
from wootz.check.paged import Paged
from wootz.check.tensors import FLOAT32_STEP, assert_rounded, assert_same_bits, matrix_dtypes, nans, randn

depths = st.integers(1, 128).map(lambda chunks: 64 * chunks) | st.integers(1, 150).map(lambda pairs: 2 * pairs)


@pytest.mark.parametrize("format", FORMATS)
def test_linear_normalises_its_input(device, format):
    @given(st.sampled_from([1, 1, 2, 2, 0, 3, 40]), st.sampled_from([2, 64, 330, 2112]), depths, st.booleans(), layouts)
    @example(1, 9000, 8192, True, "dense")
    @example(2, 32, 8192, True, "padded")
    @example(1, 32, 2112, True, "dense")
    def run(tokens, n, k, weighted, layout):
        dtype, n = matrix_dtypes(device)[k // 64 % 2], n if device.type == "cuda" else min(n, 64)
        (w, values), x = make_weight(format, n, k, dtype), randn(tokens, k, dtype=dtype, layout=layout, scale=30)
        weight, normalized = randn(k, dtype=dtype) if weighted else None, nans(tokens, k, dtype=dtype, layout=layout)
        out = wootz.linear(x, w, norm=(weight, 0.5), normalized=normalized)
        exact = torch.nn.functional.rms_norm(x.double(), (k,), weight.double() if weighted else None, 0.5)
        assert_rounded(normalized, exact, 16 * FLOAT32_STEP * exact.abs())
        assert_surroundings_untouched(normalized)
        assert_rounded(out, *expected(normalized, w, values))
        assert_rounded(wootz.linear(x, w, norm=wootz.Norm(weight, 0.5)), *expected(normalized, w, values))

    run()


@pytest.mark.parametrize("blocked", [False, True])
def test_linear_normalises_into_fp8_by_the_weights_given_scale(device, blocked):
    @given(st.sampled_from([1, 2, 0, 3, 40]), st.sampled_from([2, 64, 330]), depths, layouts)
    def run(tokens, n, k, layout):
        dtype, (layer, values) = matrix_dtypes(device)[k // 64 % 2], oracles.random_fp8(n, k, blocked)
        w = wootz.pack(layer | {"input_scale": torch.tensor(0.03)}, activations="fp8")
        x, norm = randn(tokens, k, dtype=dtype, layout=layout, scale=30), wootz.Norm(randn(k, dtype=dtype), 0.5)
        codes, scales = wootz.rms_norm(x, *norm, quantize=w.quantizer)
        inputs = (
            oracles.fp8_values(codes, scales, columns=128 if scales.shape[1] > 1 else None) if tokens else x.double()
        )
        assert_rounded(wootz.linear(x, w, norm=norm), inputs @ values.T, 2**-11 * inputs.abs() @ values.abs().T)

    run()


@pytest.mark.parametrize("format", FORMATS)
def test_linear_writes_fp8_by_a_given_scale(device, format):
    @given(st.integers(0, 17) | st.integers(18, 700), st.sampled_from([2, 70, 256, 1088, 9216]), st.integers(0, 3))
    def run(tokens, n, options):
        n, scale = n if device.type == "cuda" else min(n, 70), torch.tensor(0.3)
        (w, values), x = make_weight(format, n, 512, gated=True), randn(tokens, 512)
        settings = {"activation": "silu"} if options else {"bias": randn(n)}
        settings |= {"residual": randn(tokens, n // 2)} if options == 1 else {}
        out = wootz.linear(x, w, quantize=wootz.Quantizer("fp8-tensor", scale), **settings)
        exact, slack = (part / scale.double() for part in expected(x, w, values, **settings))
        assert_rounded(out.data, exact.clamp(-448, 448), slack + 4 * FLOAT32_STEP * exact.abs())
        assert (out.scales.item(), out.dtype) == (scale.item(), x.dtype)

    run()


@pytest.mark.parametrize("format", ["rows fp8", "blocks fp8"])
def test_every_tile_shape_writes_fp8(gpu, format, pytestconfig):
    if "sm90a_linear" not in wootz.info()["ops"]["linear"]:
        pytest.skip("needs wgmma")
    (w, values), x, scale = make_weight(format, 768, 336, gated=True), randn(270, 336), torch.tensor(0.3)
    exact, slack = (part / scale.double() for part in expected(x, w, values, activation="silu"))
    outs = []
    for variant in range(1, 420, 30 if pytestconfig.getoption("--brief") else 1):
        with wootz.settings(kernel="sm90a_linear", variant=variant, max_sms=8):
            try:
                outs.append(wootz.linear(x, w, activation="silu", quantize=wootz.Quantizer("fp8", scale)).data)
            except RuntimeError as error:
                assert "was forced" in str(error)
    assert_rounded(torch.stack(outs), exact.clamp(-448, 448).expand(len(outs), -1, -1), slack)


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "nvfp4"])
def test_other_formats_follow_in_a_launch_of_their_own(device, format):
    x, w, batch = randn(3, 64), randn(256, 64), Paged([(1, 90), (1, 3)])
    for fused, apart in (
        (wootz.linear(x, w, quantize=format), wootz.linear(x, w)),
        (batch.run(quantize=format), batch.run().flatten(1)),
    ):
        for got, wanted in zip(fused, wootz.quantize(apart, format), strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.parametrize("batches", BATCHES)
def test_attention_writes_the_fp8_that_quantize_would(device, batches):
    @given(BATCHES[batches], st.sampled_from([24, 64, 128, 37]), st.booleans(), st.sampled_from([None, 64]))
    def run(requests, dim, fp8, split_len):
        batch, quantizer = Paged(requests, dim=dim, fp8=fp8), wootz.Quantizer("fp8-tensor", torch.tensor(0.003))
        apart = wootz.quantize(batch.run(split_len=split_len).flatten(1), quantizer)
        assert_same_bits(batch.run(split_len=split_len, quantize=quantizer).data, apart.data)

    run()


def test_bad_arguments():
    x, w, norm = randn(2, 64), randn(8, 64), (randn(64), 1e-6)
    for message, call in {
        "expected it only with norm=": lambda: wootz.linear(x, w, normalized=x.clone()),
        "normalized is in the memory of x": lambda: wootz.linear(x, w, norm=norm, normalized=x),
        r"normalized has shape \[1, 64\]": lambda: wootz.linear(x, w, norm=norm, normalized=x[:1].clone()),
        r"norm_weight has shape \[8\]": lambda: wootz.linear(x, w, norm=(randn(8), 1e-6)),
        "eps is -1": lambda: wootz.linear(x, w, norm=(None, -1.0)),
        "expected floats to normalise": lambda: wootz.linear(wootz.quantize(x, "fp8"), w, norm=norm),
        "expected none with quantize=": lambda: wootz.linear(x, w, quantize="fp8", out=randn(2, 8)),
        "expected neither for a weight per head": lambda: wootz.linear(x[None], randn(2, 8, 64), norm=norm),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
