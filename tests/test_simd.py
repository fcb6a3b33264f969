"""The CPU's kernels on each instruction set that this machine has. Other tests run only on the best."""

import pytest
import torch

import wootz
from wootz.check import gemms
from wootz.check.cases import CASES
from wootz.check.paged import Paged
from wootz.check.tensors import FLOATS, HALVES, assert_same_bits, randn

LEVELS = ["avx2", "avx512", "avx512_bf16"]


@pytest.fixture(params=range(len(LEVELS) + 1), ids=["baseline", *LEVELS], autouse=True)
def instruction_set(request):
    if not set(LEVELS[: request.param]) <= set(wootz.info("cpu")["features"]):
        pytest.skip("this CPU lacks it")
    with wootz.settings(disable=LEVELS[request.param :]):
        assert set(LEVELS).intersection(wootz.info("cpu")["features"]) == set(LEVELS[: request.param])
        yield


@pytest.mark.parametrize("op", ["rms_norm", "attention", "mla_attention", "linear_per_head"])
def test_the_cases_of_an_op(op):
    cases = list(CASES[op]())
    assert cases
    for case in cases[:: 3 if "attention" in op else 1]:
        case()


@pytest.mark.parametrize("format", gemms.FORMATS)
@pytest.mark.parametrize("dtype", HALVES)
def test_linear_is_right_and_the_same_in_any_batch(format, dtype):
    for n, k, layout in (70, 100, "odd"), (256, 384, "dense"):
        for activation in None, "silu", "gelu":
            w = gemms.make_weight(format, n, k, dtype, layout, gated=bool(activation))
            x, options = randn(203, k, dtype=dtype, layout=layout), {"bias": randn(n, dtype=dtype)}
            gemms.check(x, *w, activation=activation, **options)
            if getattr(w[0], "quantizer", None):
                continue  # Its scale may be the batch's.
            whole = wootz.linear(x, w[0], activation=activation, **options)
            for own in slice(0, 1), slice(190, 195), slice(7, 9):
                assert_same_bits(wootz.linear(x[own], w[0], activation=activation, **options), whole[own])


@pytest.mark.parametrize("dtype", HALVES)
def test_every_value_is_read_exactly(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    x = x[~(x.float().abs() < torch.finfo(torch.float32).tiny)[:, 0]]  # Products of bfloat16 drop subnormals.
    one = torch.ones(1, 1, dtype=dtype)
    for got in wootz.linear(x, one, out_dtype=torch.float32), wootz.linear(one, x, out_dtype=torch.float32).T:
        torch.testing.assert_close(got, x.float(), rtol=0, atol=0, equal_nan=True)


def test_every_fp8_code_is_read_exactly():
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn).view(1, 1, 1, 256)
    got = wootz.attention(randn(1, 1, 8), randn(1, 1, 1, 8).to(codes.dtype), codes, None, torch.ones(1).int())
    torch.testing.assert_close(got[0], codes.bfloat16()[0, 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_sums_round_as_in_torch(dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(64, -1)
    residual = (x.float() * torch.randint(-8, 9, x.shape) / 512).to(dtype)  # With many ties.
    exact = x + residual
    wootz.rms_norm(x, None, 1e-6, residual=residual)
    torch.testing.assert_close(residual, exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_with_odd_heads_a_window_and_sinks(dtype):
    batch = Paged([(70, 200), (1, 65), (5, 5)], heads=6, dim=37, page=7, dtype=dtype)
    batch.check(window=40, sinks=randn(6, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_query_ignores_nan_in_later_keys(dtype):
    q, k, v = randn(3, 100, 2, 24, dtype=dtype)
    lens, starts = torch.tensor([100]).int(), torch.tensor([0, 100]).int()
    clean = wootz.attention(q, k, v, None, lens, q_starts=starts)
    k[69:], v[69:] = torch.nan, torch.nan
    assert_same_bits(wootz.attention(q, k, v, None, lens, q_starts=starts)[:69], clean[:69])
