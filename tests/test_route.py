import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import wootz
from support import layouts
from wootz.check.rowwise import check_route
from wootz.check.tensors import FLOATS, laid_out, randn


def test_any_routing(device):
    @given(
        st.integers(0, 9), st.sampled_from([1, 1, 2, 3, 8, 33, 64]), st.integers(1, 1024), st.floats(0, 1),
        st.floats(0, 1), st.sampled_from(["softmax", "sigmoid"]), st.sampled_from([None, *FLOATS]), st.booleans(),
        st.sampled_from(FLOATS), layouts,
    )  # fmt: skip
    @example(5, 8, 256, 0.5, 0.25, "sigmoid", torch.float32, True, torch.float32, "dense")
    @example(3, 1, 1024, 1, 1, "softmax", None, False, torch.bfloat16, "odd")
    @example(3, 1024, 1024, 0.1, 0.2, "sigmoid", torch.bfloat16, True, torch.float16, "dense")
    def run(tokens, groups, experts, kept, chosen, scoring, bias_dtype, renormalize, dtype, layout):
        experts, top_groups = max(experts // groups, 1) * groups, max(round(kept * groups), 1)
        top_k = max(round(chosen**2 * experts // groups * top_groups), 1)
        logits, bias = (
            randn(tokens, experts, dtype=dtype, layout=layout),
            bias_dtype and randn(experts, dtype=bias_dtype),
        )
        options = {"scoring": scoring, "bias": bias, "groups": groups, "top_groups": top_groups}
        options |= {"renormalize": renormalize, "scale": 2.5}
        check_route(logits, top_k, **options)

    run()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_go_to_the_lower_id(device, scoring):
    logits = torch.zeros(2, 128)
    logits[0, ::2], logits[1, [100, 37, 69]] = -0.0, 1
    for bias in (None, torch.ones(128)):
        assert wootz.route(logits, 4, scoring=scoring, bias=bias)[1].tolist() == [[0, 1, 2, 3], [37, 69, 100, 0]]
        grouped = wootz.route(logits, 4, scoring=scoring, bias=bias, groups=4, top_groups=2)[1]
        assert grouped.tolist() == [[0, 1, 2, 3], [37, 69, 32, 33]]


def test_scores_that_saturate_keep_their_order(device):
    assert wootz.route(torch.tensor([[30.0, 50, 40]]), 3, scoring="sigmoid")[1].tolist() == [[1, 2, 0]]
    weights, ids = wootz.route(torch.tensor([[-300.0, 0, -200, -torch.inf]]), 4)
    assert (weights.tolist(), ids.tolist()) == ([[1, 0, 0, 0]], [[1, 2, 0, 3]])


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("filler", [torch.nan, torch.inf, -torch.inf])
def test_a_row_of_nan_gets_distinct_ids_and_spoils_no_other(device, scoring, filler):
    logits = randn(3, 8)
    spoilt = logits.index_fill(0, torch.tensor([1]), filler)
    for options in ({}, {"bias": torch.zeros(8), "groups": 4, "top_groups": 2}):
        clean, got = (wootz.route(own, 2, scoring=scoring, **options) for own in (logits, spoilt))
        assert got[1][1].tolist() == [0, 1]
        assert all(torch.equal(a[::2], b[::2]) for a, b in zip(clean, got, strict=True))


def test_padding_gets_no_expert(device):
    logits, padding = randn(2, 3, 16), torch.tensor([[False, True, False], [False, False, True]])
    out = laid_out(torch.ones(2, 3, 4), "odd"), torch.zeros(2, 3, 4, dtype=torch.int32)
    wootz.route(logits.masked_fill(padding[..., None], torch.nan), 4, padding=padding, out=out)
    for got, unpadded, filler in zip(out, wootz.route(logits, 4), (0, -1), strict=True):
        assert torch.equal(got, unpadded.masked_fill(padding[..., None], filler))


def test_scales_of_experts_and_the_shared_experts_gate(device):
    (logits, shared), scales = torch.randn(5, 41).split([40, 1], 1), torch.rand(40)
    padding, (plain, ids) = torch.arange(5) == 2, wootz.route(logits, 3)
    weights, _ = wootz.route(logits, 3, expert_scales=scales, shared_logits=shared, padding=padding)
    expected = torch.cat([plain * scales[ids], shared.sigmoid()], 1).masked_fill(padding[:, None], 0)
    torch.testing.assert_close(weights, expected, atol=0, rtol=2**-21)


def test_bad_arguments(device):
    for experts, top_k, options, message in (
        (1025, 2, {}, "logits has width 1025"),
        (8, 0, {}, "top_k is 0"),
        (8, 9, {}, "top_k is 9, expected 1 to 8"),
        (8, 3, {"groups": 4}, "top_k is 3, expected 1 to 2"),
        (8, 2, {"groups": 3}, "groups is 3, expected a divisor of 8"),
        (8, 2, {"groups": 2, "top_groups": 3}, "top_groups is 3"),
        (8, 2, {"scoring": "tanh"}, "scoring is 'tanh'"),
        (8, 2, {"bias": torch.zeros(7)}, r"bias has shape \[7\]"),
    ):
        with pytest.raises(ValueError, match="^route: " + message):
            wootz.route(randn(2, experts), top_k, **options)
