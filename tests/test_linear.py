import oracles
import pytest
import wootz
from hypothesis import example, given
from hypothesis import strategies as st
from support import (
    FLOAT32_STEP,
    assert_rounded,
    assert_same_bits,
    assert_surroundings_untouched,
    layouts,
    matrix_dtypes,
    nans,
    randn,
)

import torch

FORMATS = ["plain", "dense", "nvfp4"]


def make_weight(format, n, k, dtype, layout="dense", gated=False):
    """The weight as `linear` takes it, and its values."""
    if format == "nvfp4":
        layer = oracles.random_nvfp4(n, k)
        return wootz.pack(layer, gated=gated), oracles.nvfp4_values(layer)
    weight = randn(n, k, dtype=dtype, layout=layout, scale=max(k, 1) ** -0.5)
    return weight if format == "plain" else wootz.pack(weight, gated=gated), weight.double()


def check(x, w, values, *, bias=None, residual=None, activation=None, **others):
    exact = x.double() @ values.T + (0 if bias is None else bias.double())
    size = x.double().abs() @ values.abs().T + (0 if bias is None else bias.double().abs())
    slack = (x.shape[-1] ** 0.5 + 4) * FLOAT32_STEP * size
    if activation:
        (gate, up), (gate_slack, up_slack) = exact.tensor_split(2, -1), slack.tensor_split(2, -1)
        exact, slack = gate * gate.sigmoid() * up, 1.1 * gate_slack * up.abs() + up_slack * gate.abs()
    if residual is not None:
        exact, slack = exact + residual.double(), slack + FLOAT32_STEP * residual.double().abs()
    assert_rounded(wootz.linear(x, w, bias=bias, residual=residual, activation=activation, **others), exact, slack)


token_counts = st.integers(0, 17) | st.integers(18, 150)
depths = st.integers(1, 24).map(lambda chunks: 64 * chunks) | st.integers(0, 300)


@pytest.mark.parametrize("format", FORMATS)
@given(token_counts, st.integers(0, 700), depths, st.integers(0, 5), layouts, st.integers(0, 31))
@example(1, 32, 80, 0, "dense", 0)
def test_matches_float64(device, format, tokens, n, k, which_dtype, layout, options):
    dtype = matrix_dtypes(device)[which_dtype % len(matrix_dtypes(device))]
    biased, added, gated, activated, wide = (options >> bit & 1 for bit in range(5))
    n, k = n + n % 2 * gated, k + k % 2 * (format == "nvfp4")
    width = n // 2 if gated and activated else n
    out = nans(tokens, width, dtype=torch.float32 if wide else dtype, layout=layout)
    check(
        randn(tokens, k, dtype=dtype, layout=layout),
        *make_weight(format, n, k, dtype, layout, gated),
        bias=randn(n, dtype=dtype, layout=layout) if biased else None,
        residual=randn(tokens, width, dtype=dtype, layout=layout) if added else None,
        activation="silu" if gated and activated else None,
        out=out,
    )
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("format", ["dense", "nvfp4"])
@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336), (28672, 1024), (40_002, 576), (256, 7168)])
@pytest.mark.slow
def test_models_shapes(gpu, format, n, k):
    weight = make_weight(format, n, k, torch.bfloat16, gated=True)
    for tokens in (1, 7, 16, 40, 200):
        check(randn(tokens, k), *weight, residual=randn(tokens, n))
        check(randn(tokens, k), *weight, activation="silu")


@pytest.mark.parametrize("format", FORMATS)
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


@pytest.mark.parametrize("format", [None, "nvfp4"])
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
    w, expected = wootz.pack(weight), wootz.linear(x, later)
    torch.ops.wootz._late_copy([weight], [later])
    wootz.fence()
    assert_same_bits(wootz.linear(x, w), expected)
