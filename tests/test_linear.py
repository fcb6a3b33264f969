import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import wootz
from support import assert_surroundings_untouched, layouts
from wootz.check import oracles
from wootz.check.gemms import FORMATS, GATES, check, expected, make_weight
from wootz.check.tensors import (
    HALVES,
    assert_rounded,
    assert_same_bits,
    matrix_dtypes,
    nans,
    randn,
)

token_counts = st.integers(0, 17) | st.integers(18, 150)
depths = st.integers(1, 24).map(lambda chunks: 64 * chunks) | st.integers(0, 300)


@pytest.mark.parametrize("format", FORMATS)
@given(token_counts, st.integers(0, 700), depths, st.integers(0, 5), layouts, st.integers(0, 31))
@example(1, 32, 80, 0, "dense", 0)
def test_matches_float64(device, format, tokens, n, k, which_dtype, layout, options):
    dtype = matrix_dtypes(device)[which_dtype % len(matrix_dtypes(device))]
    biased, added, gated, activated, wide = (options >> bit & 1 for bit in range(5))
    n, k = n + n % 2 * gated, k + k % 2 * ("fp4" in format)
    width = n // 2 if gated and activated else n
    out = nans(tokens, width, dtype=torch.float32 if wide else dtype, layout=layout)
    check(
        randn(tokens, k, dtype=dtype, layout=layout),
        *make_weight(format, n, k, dtype, layout, gated),
        bias=randn(n, dtype=dtype, layout=layout) if biased else None,
        residual=randn(tokens, width, dtype=dtype, layout=layout) if added else None,
        activation=list(GATES)[tokens % 3] if gated and activated else None,
        out=out,
    )
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("format", ["dense", "nvfp4", "rows fp8", "blocks fp8", "blocks", "int4", "lossless"])
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336), (28672, 1024), (40_002, 576), (256, 7168)])
@pytest.mark.slow
def test_models_shapes(gpu, format, n, k):
    weight = make_weight(format, n, k, torch.bfloat16, gated=True)
    for tokens in (1, 7, 16, 40, 200, 1100):
        check(randn(tokens, k), *weight, residual=randn(tokens, n))
        check(randn(tokens, k), *weight, activation="silu")


@pytest.mark.parametrize(
    "format",
    ["dense", "nvfp4", "rows fp8", "blocks fp8", "mxfp4", "int4", "int4-32", "int4-sym", "int4-32-sym", "lossless"],
)
@pytest.mark.parametrize("case", ["few", "residual", "gate", "float32", "unstaged"])
def test_every_tile_shape(gpu, format, case, pytestconfig):
    if "sm90a_linear" not in wootz.info()["ops"]["linear"]:
        pytest.skip("needs wgmma")
    dtype = torch.float16 if case == "residual" and format != "lossless" else torch.bfloat16
    tokens, n, k = (51, 72, 1040) if case == "few" else (530, 544, 1040) if case == "residual" else (270, 384, 336)
    x, weight = randn(tokens, k, dtype=dtype), make_weight(format, n, k, dtype, gated=case in ("gate", "unstaged"))
    options = {
        "few": {},
        "residual": {"bias": randn(n, dtype=dtype), "residual": randn(tokens, n, dtype=dtype, layout="padded")},
        "gate": {"bias": randn(n), "activation": "silu"},
        "float32": {"residual": randn(tokens, n)},
        "unstaged": {"bias": randn(n), "residual": randn(tokens, n)},
    }[case]

    exact, slack = expected(x, *weight, **options)
    x = wootz.quantize(x, weight[0].quantizer) if weight[0].quantizer else x
    variants = range(len(case), 420, 27) if pytestconfig.getoption("--brief") else range(1, 420)
    outs = nans(len(variants), *exact.shape, dtype=torch.float32 if case == "float32" else dtype, layout="padded")
    ran = 0
    for variant in variants:
        with wootz.settings(kernel="sm90a_linear", variant=variant, max_sms=8):
            try:
                wootz.linear(x, weight[0], out=outs[ran], **options)
                ran += 1
            except RuntimeError as error:
                assert "was forced" in str(error)
    assert ran >= len(variants) / 12
    assert_rounded(outs[:ran], exact.expand(ran, -1, -1), slack)
    assert_surroundings_untouched(outs)


@pytest.mark.parametrize("format", ["nvfp4", "int4", "lossless"])
@pytest.mark.parametrize("tokens", [32, 128, 250])
def test_rows_just_over_a_wave(gpu, format, tokens):
    """Hopper gives those to a second launch."""
    n, k = 34816, 5120
    x, weight, residual = randn(tokens, k), make_weight(format, n, k, gated=True), randn(tokens, n)
    check(x, *weight, bias=randn(n), activation="silu")
    check(x, *weight, residual=residual)
    apart = wootz.linear(x, weight[0], residual=residual)
    assert_same_bits(wootz.linear(x, weight[0], residual=residual, out=residual), apart)


@pytest.mark.parametrize("format", ["nvfp4", "int4", "mxfp4"])
@pytest.mark.parametrize("warp_tiles", [10, 18, 35, 41, 49])
def test_blocks_of_nine_warps_and_two_to_an_sm(gpu, format, warp_tiles):
    """Four SMs divide these as an H100 does 33 times as many."""
    n, k = 32 * warp_tiles - 6, 1216
    weight, x, norm = make_weight(format, n, k), randn(16, k), wootz.Norm(randn(k), 0.5)
    with wootz.settings(max_sms=4):
        check(x, *weight, residual=randn(16, n))
        together = wootz.linear(x, weight[0])
        for tokens in 1, 9:
            assert_same_bits(wootz.linear(x[:tokens], weight[0], in_layer=True), together[:tokens])
        out = wootz.linear(x[:2], weight[0], norm=norm, normalized=(normalized := nans(2, k)))
    assert_same_bits(normalized, wootz.rms_norm(x[:2], *norm))
    assert_rounded(out, *expected(normalized, *weight))


def test_the_ring_goes_round(device):
    for format, n in (("nvfp4", 128), ("dense", 32), ("blocks", 64), ("int4", 128), ("lossless", 32)):
        with wootz.settings(max_sms=1):
            check(randn(3, 2048), *make_weight(format, n, 2048))


@pytest.mark.parametrize("dtype", HALVES)
def test_cublas(gpu, dtype):
    if "cublas_linear" not in wootz.info()["ops"]["linear"]:
        pytest.skip("needs cuBLASLt")
    x, weight = randn(130, 264, dtype=dtype, layout="padded"), make_weight("dense", 72, 264, dtype, "padded")
    with wootz.settings(kernel="cublas_linear"):
        check(x, *weight)
        check(x, *weight, bias=randn(72, dtype=dtype))


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize("rows", [(128, 128), (96, 160), (5, 130, 9)])
def test_fused_parts_keep_their_block_scales(device, tokens, rows):
    layers, values = zip(*(oracles.random_fp8(n, 256, blocks=True) for n in rows), strict=True)
    for activations in ("16bit", "fp8"):
        w = wootz.pack(layers, activations=activations, gated=True)
        assert torch.equal(w.dequantize(), torch.cat(values).float())
        check(randn(tokens, 256), w, torch.cat(values), activation="silu")


@pytest.mark.parametrize("tokens", [1, 40])
def test_block_scales_need_not_be_powers_of_two(device, tokens):
    layer = {"weight": torch.ones(2, 128).to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor([[0.3]])}
    assert wootz.linear(torch.ones(tokens, 128).bfloat16(), wootz.pack(layer, activations="fp8")).eq(38.5).all()


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("blocks", [False, True])
def test_static_input_scales(device, tokens, blocks):
    (layer, values), x = oracles.random_fp8(64, 256, blocks), randn(tokens, 256)
    w = wootz.pack([layer | {"input_scale": torch.tensor(scale)} for scale in (2**-9, 2**-8)], activations="fp8")
    exact = oracles.to_fp8(x.float() * 2**8).double() * 2**-8 @ values.repeat(2, 1).T
    assert_rounded(wootz.linear(x, w), exact, 2**-11 * x.double().abs() @ values.abs().repeat(2, 1).T)


@pytest.mark.parametrize("format", ["rows fp8", "blocks fp8", "nvfp4 nvfp4"])
@pytest.mark.parametrize("tokens", [2, 40])
def test_takes_quantised_activations(device, format, tokens):
    w, x = make_weight(format, 64, 384)[0], randn(2, tokens // 2, 384, dtype=torch.float16)
    quantized, unfused = wootz.quantize(x, w.quantizer), wootz.linear(x, w)
    assert_same_bits(wootz.linear(quantized, w), unfused)
    if "fp8" in format:
        other = wootz.Quantized(quantized.data, quantized.scales.contiguous(), dtype=x.dtype)
    else:
        other = wootz.quantize(x, wootz.Quantizer("nvfp4", swizzled=True))
    assert_same_bits(wootz.linear(other, w), unfused)
    with pytest.raises(ValueError, match="packed for 16-bit activations"):
        wootz.linear(quantized, make_weight(format.split()[0], 64, 384)[0])


def test_every_fp8_code(device):
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn).float().nan_to_num().to(torch.float8_e4m3fn)
    layer = {"weight": codes.view(2, 128), "weight_scale": torch.tensor(1.0)}
    for dtype in matrix_dtypes(device):
        out = wootz.linear(torch.eye(128, dtype=dtype), wootz.pack(layer, activations="16bit"), out_dtype=torch.float32)
        assert torch.equal(out.T.flatten(), codes.float())


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "nvfp4 nvfp4"])
def test_a_tokens_bits_do_not_depend_on_the_others(device, format):
    w, x = make_weight(format, 1000, 2048, torch.bfloat16)[0], randn(16, 2048)
    together = wootz.linear(x, w, out_dtype=torch.float32)
    x[0, 0] = torch.nan
    for tokens in (2, 8, 9, 16):
        out = wootz.linear(x[:tokens], w, out_dtype=torch.float32)
        assert out[0].isnan().all()
        assert_same_bits(out[1:], together[1:tokens])


def test_residual_may_be_out(device):
    for tokens in (3, 70):
        hidden = randn(tokens, 96)
        check(randn(tokens, 512), *make_weight("nvfp4", 96, 512, torch.bfloat16), residual=hidden, out=hidden)


def test_takes_any_dimensions(device):
    w, values = make_weight("plain", 10, 64, torch.bfloat16)
    check(randn(64), w, values)
    check(randn(2, 3, 64), w.T.contiguous().T, values, residual=randn(2, 3, 10), out=nans(2, 3, 10, layout="odd"))
    check(randn(1, 64).expand(5, 64), w, values)


def test_fused_parts_keep_their_global_scales(device):
    ones = {"weight": torch.full((1, 32), 0x22).byte(), "weight_scale": torch.ones(1, 4).to(torch.float8_e4m3fn)}
    w = wootz.pack([ones | {"weight_scale_2": torch.tensor(scale)} for scale in (1.0, 2.0)], gated=True)
    assert wootz.linear(torch.ones(1, 64).bfloat16(), w).tolist() == [[64, 128]]


@pytest.mark.parametrize("format", [None, "nvfp4", "fp8", "fp8-block", "int4", "lossless"])
@pytest.mark.graphs
def test_repacked_weights_are_used_at_once_and_by_graphs(gpu, format):
    x, out, w = randn(2, 1024), nans(2, 2048), wootz.pack(randn(2048, 1024), format)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        wootz.linear(x, w, out=out)
    for scale in (3, 0.1, 7):
        at_once = wootz.linear(x, wootz.pack(weight := randn(2048, 1024, scale=scale), format, out=w))
        graph.replay()
        assert_same_bits(at_once, wootz.linear(x, wootz.pack(weight, format)))
        assert_same_bits(out, at_once)


def test_fence_orders_a_callers_own_write(gpu):
    x, weight, later = randn(1, 512), randn(256, 512), randn(256, 512)
    w, wanted = wootz.pack(weight, copy=False), wootz.linear(x, later)
    torch.ops.wootz._late_copy([weight], [later])
    wootz.fence()
    assert_same_bits(wootz.linear(x, w), wanted)


@pytest.mark.parametrize("format", ["plain", None, "fp8", "fp8-block", "nvfp4"])
def test_a_weight_for_each_head(device, format):
    extents = st.sampled_from([128, 512]) | st.integers(1, 100).map(lambda n: 2 * n)

    @given(
        token_counts,
        st.integers(1, 5),
        extents,
        extents,
        st.sampled_from(matrix_dtypes(device)),
        layouts,
        st.booleans(),
    )
    def run(tokens, heads, n, k, dtype, layout, fused):
        floats = randn(heads, n, k, dtype=dtype, layout=layout, scale=k**-0.5)
        w = floats if format == "plain" else wootz.pack(floats, format, gated=fused)
        values = (floats if format == "plain" else w.dequantize()).double()
        x = randn(heads, tokens, k, dtype=dtype, layout=layout).transpose(0, 1)
        out = nans(tokens, heads, n // 2 if fused else n, dtype=dtype, layout=layout)
        bias, residual = (randn(heads, n, dtype=dtype), randn(*out.shape, dtype=dtype)) if fused else (None, None)
        wootz.linear(x, w, bias=bias, residual=residual, activation="silu" if fused else None, out=out)
        for head in range(heads):
            own = {"bias": bias[head], "residual": residual[:, head], "activation": "silu"} if fused else {}
            assert_rounded(out[:, head], *expected(x[:, head], None, values[head], **own))
        assert_surroundings_untouched(out)

    run()


def test_heads_take_leading_dimensions_and_must_match(device):
    x, w = randn(2, 3, 4, 16), randn(4, 8, 16)
    assert_same_bits(wootz.linear(x, w).flatten(0, 1), wootz.linear(x.flatten(0, 1), w))
    with pytest.raises(ValueError, match=r"x has shape \[2, 3, 4, 16\], expected floats \[..., 3, 16\]"):
        wootz.linear(x, w[:3])
    with pytest.raises(ValueError, match="expected '16bit' for a weight per head"):
        wootz.pack(w, "fp8", activations="fp8")
