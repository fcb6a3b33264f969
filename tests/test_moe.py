import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wootz
from support import assert_surroundings_untouched, layouts, on_every_kernel
from wootz.check.moe_layers import FORMATS, GATES, expected, random_moe, random_routing
from wootz.check.tensors import HALVES, assert_rounded, assert_same_bits, int32, laid_out, matrix_dtypes, nans, randn


def check(x, mixture, weights, ids, **options):
    expectation = expected(x, mixture, weights, ids, **options)
    for kernel, got in on_every_kernel(lambda: wootz.moe(x, mixture.packed, weights, ids, **options)).items():
        try:
            expectation.check(got)
        except AssertionError as error:
            raise AssertionError(f"{kernel}: {error}") from None


MAIN_FORMATS = ["dense", "nvfp4", "rows fp8", "blocks fp8", "int4", "lossless"]
every_format = pytest.mark.parametrize("format", FORMATS)
main_formats = pytest.mark.parametrize("format", MAIN_FORMATS)


@every_format
def test_any_shape(device, format):
    extents = st.sampled_from([64, 128, 256, 384, 1152]) | st.integers(1, 150).map(lambda n: 2 * n)

    @given(
        st.integers(0, 17) | st.integers(18, 300), st.integers(1, 9), st.integers(1, 4), extents, extents,
        st.sampled_from(matrix_dtypes(device)), st.booleans(), st.booleans(), layouts, layouts,
    )  # fmt: skip
    def run(tokens, experts, top_k, hidden, width, dtype, shared, adds, layout, weight_layout):
        width = min(width, 384)
        mixture = random_moe(format, experts, hidden, width, dtype, shared, weight_layout)
        weights, ids = torch.randn(tokens, top_k), torch.randint(-1, experts, (tokens, top_k))
        x, residual = (randn(tokens, hidden, dtype=dtype, layout=layout) for _ in range(2))
        ids = laid_out(ids if adds else ids.int(), layout)
        check(x, mixture, laid_out(weights, layout), ids, residual=residual if adds else None)

    run()


@every_format
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(3, 320, 192), (40, 74, 38), (300, 320, 192)])
def test_biases(device, format, tokens, hidden, width):
    dtype = HALVES[tokens == 40]
    mixture = random_moe(format, 5, hidden, width, dtype, shared=tokens == 3, biased=True)
    check(randn(tokens, hidden, dtype=dtype), mixture, *random_routing(tokens, 5, 2), activation="swigluoai", limit=2.0)


@pytest.mark.parametrize("dtype", HALVES)
def test_odd_extents(device, dtype):
    for format in ("dense", "rows fp8", "blocks"):
        check(randn(5, 37, dtype=dtype), random_moe(format, 3, 37, 19, dtype), *random_routing(5, 3, 2))


@main_formats
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 40, 8), (16, 40, 8), (28, 70, 8), (700, 12, 3)])
def test_many_experts_and_a_shared_one(device, format, tokens, experts, top_k):
    mixture = random_moe(format, experts, 1280 if device.type == "cuda" else 256, 128, shared=True)
    check(randn(tokens, mixture.packed.spec.down.n), mixture, *random_routing(tokens, experts, top_k))


@main_formats
def test_every_count_of_rows_for_an_expert(device, format):
    """Expert e gets 7e + 1 rows, which passes every width of tile."""
    ids = torch.arange(56).repeat_interleave(7 * torch.arange(56) + 1)[:, None]
    ids = ids[torch.randperm(len(ids))][: None if device.type == "cuda" else 500]
    check(randn(len(ids), 256), random_moe(format, 56, 256, 64), torch.rand(len(ids), 1), ids)


@every_format
def test_wide_experts_with_many_rows(device, format):
    """On Hopper, x is then copied for each slot, and FP8's second product takes the first's tile."""
    tokens = 333 if device.type == "cuda" else 5
    weights, ids = random_routing(tokens, 3, 2)
    mixture = random_moe(format, 3, 448, 1152, shared=True)
    check(randn(tokens, 448), mixture, weights, ids.masked_fill(weights < 0.1, -1))


@pytest.mark.parametrize("format", ["dense", "rows fp8", "blocks fp8"])
@pytest.mark.parametrize("sms", [1, 5, 132])
@pytest.mark.parametrize(("hidden", "width"), [(1792, 1664), (640, 1152), (1792, 256)])
def test_blocks_that_share_weights(gpu, format, sms, hidden, width):
    """Hopper's pairs of blocks, on long tiles and short. Some straddle two experts, and the last has one product."""
    counts = torch.tensor([1700, 1, 0, 129, 900, 200])
    ids = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(counts.sum()), None]
    mixture = random_moe(format, len(counts), hidden, width)
    with wootz.settings(max_sms=sms):
        check(randn(len(ids), hidden), mixture, torch.rand(len(ids), 1), ids)


@pytest.mark.parametrize("activation", GATES)
@pytest.mark.parametrize("format", ["dense", "nvfp4"])
def test_activations(device, format, activation):
    mixture, limit = random_moe(format, 4, 128, 64), 0.6 if activation in ("fatrelu", "swigluoai") else None
    check(randn(9, 128), mixture, *random_routing(9, 4, 2), activation=activation, limit=limit)


def test_swigluoai_clamps(device):
    gate_up, down = torch.zeros(1, 128, 64), torch.zeros(1, 64, 64)
    gate_up[0, 0, 0], gate_up[0, 64, 0], down[0, 0, 0] = 20, -20, 1
    experts, x = wootz.pack_experts(gate_up.bfloat16(), down.bfloat16()), torch.ones(1, 64).bfloat16()
    results = on_every_kernel(
        lambda: wootz.moe(x, experts, torch.ones(1, 1), int32([[0]]), activation="swigluoai", limit=10)
    )
    assert {float(out[0, 0]) for out in results.values()} == {-90}


@main_formats
def test_ids_that_name_no_expert_add_nothing(device, format):
    mixture, x = random_moe(format, 4, 128, 64), randn(2, 128)
    weights = torch.tensor([[0.5, torch.nan], [torch.nan, torch.inf]])
    for nobody, expert_map in ((-1, None), (-1, int32([3, 2, 1, 0])), (4, None), (2**32, None), (1, int32([2, -1, 0]))):
        ids = torch.tensor([[0, nobody], [nobody, nobody]])
        check(x, mixture, weights, ids, expert_map=expert_map)
        assert wootz.moe(x, mixture.packed, weights, ids, expert_map=expert_map)[1].eq(0).all()
    check(x, mixture, weights, int32([[0, 1], [2, 7]]), expert_map=int32([1, 9, -5]))


def test_ranks_with_an_expert_map_add_up_to_the_whole(device):
    gate_up, down, x = randn(6, 128, 128, scale=0.1), randn(6, 128, 64, scale=0.1), randn(10, 128)
    weights, ids = random_routing(10, 6, 3)
    parts = []
    for own in ([0, 2, 5], [4, 3, 1]):
        expert_map = torch.full((6,), -1, dtype=torch.int32).index_put_((torch.tensor(own),), int32([0, 1, 2]))
        parts.append(wootz.moe(x, wootz.pack_experts(gate_up[own], down[own]), weights, ids, expert_map=expert_map))
    whole = wootz.moe(x, wootz.pack_experts(gate_up, down), weights, ids)
    assert_rounded(whole, sum(part.double() for part in parts), 2**-8 * sum(part.abs() for part in parts))


@every_format
def test_padding_and_a_row_of_nan_spoil_no_other(device, format):
    """8 experts of 64 slots each have one real row."""
    mixture = random_moe(format, 8, 256, 128)
    for slots in (2, 64):
        ids, x = torch.arange(8).repeat_interleave(slots)[:, None], randn(8 * slots, 256)
        real = torch.arange(8 * slots) % slots == 0

        def run(filler, ids, x=x, real=real):
            padded = x.masked_fill(~real[:, None], filler)
            return on_every_kernel(lambda: wootz.moe(padded, mixture.packed, torch.ones(len(x), 1), ids))

        clean, spoilt, masked = run(0, ids), run(torch.nan, ids), run(torch.nan, ids.masked_fill(~real[:, None], -1))
        for kernel, out in clean.items():
            assert_same_bits(spoilt[kernel][real], out[real])
            assert_same_bits(masked[kernel][real], out[real])
            assert spoilt[kernel][~real].isnan().all()
            assert masked[kernel][~real].eq(0).all()


@main_formats
def test_a_hundred_runs_give_the_same_bits(device, format):
    mixture = random_moe(format, 8, 1024, 64)
    for tokens in (16, 300) if device.type == "cuda" else (3,):
        x, routing = randn(tokens, 1024), random_routing(tokens, 8, 4)
        runs = on_every_kernel(lambda: [wootz.moe(x, mixture.packed, *routing) for _ in range(100)])  # noqa: B023
        assert all(torch.stack(outs).eq(outs[0]).all() for outs in runs.values())


@every_format
@pytest.mark.parametrize(("tokens", "top_k"), [(2, 8), (16, 8), (16, 30)])
def test_pairs_of_blocks_give_the_bits_of_lone_ones(gpu, format, tokens, top_k):
    """The last case's results do not fit shared memory."""
    mixture, x = random_moe(format, 40, 256, 128, shared=True), randn(tokens, 256)
    routing = random_routing(tokens, 40, top_k)
    with wootz.settings(kernel="cuda_direct_moe"):
        paired = wootz.moe(x, mixture.packed, *routing, residual=x)
        with wootz.settings(disable=["clusters"]):
            assert_same_bits(paired, wootz.moe(x, mixture.packed, *routing, residual=x))


@every_format
def test_a_token_has_the_same_bits_in_any_batch_of_one_kernel(device, format):
    mixture, x = random_moe(format, 5, 1280, 256, shared=True), randn(16, 1280)
    weights, ids = random_routing(16, 5, 3)
    together = on_every_kernel(lambda: wootz.moe(x, mixture.packed, weights, ids))
    alone = on_every_kernel(lambda: wootz.moe(x[7:8], mixture.packed, weights[7:8], ids[7:8]))
    for kernel in alone.keys() - {"cuda_grouped_moe"}:
        assert_same_bits(alone[kernel], together[kernel][7:8])


@pytest.mark.parametrize("format", [format for format in FORMATS if " " in format and format != "nvfp4 nvfp4"])
def test_activations_that_are_quantised_beforehand_give_the_same_bits(device, format):
    experts = random_moe(format, 4, 384, 128).packed
    for tokens in (1, 11, 90):
        x, routing = randn(tokens, 384), random_routing(tokens, 4, 2)
        quantized = wootz.quantize(x, experts.quantizer)
        fused = on_every_kernel(lambda: wootz.moe(x, experts, *routing))  # noqa: B023
        for kernel, out in on_every_kernel(lambda: wootz.moe(quantized, experts, *routing)).items():  # noqa: B023
            assert_same_bits(out, fused[kernel])


@pytest.mark.parametrize("layout", ["padded", "odd"])
def test_out_may_be_strided_and_the_residual(device, layout):
    mixture, x, routing = random_moe("dense", 4, 72, 64), randn(6, 72), random_routing(6, 4, 2)
    residual = randn(6, 72)
    expectation = expected(x, mixture, *routing, residual=residual)

    def run():
        out = laid_out(residual, layout)
        return wootz.moe(x, mixture.packed, *routing, residual=out, out=out)

    for out in on_every_kernel(run).values():
        expectation.check(out)
        assert_surroundings_untouched(out)


@pytest.mark.parametrize("tokens", [1, 11, 200])
def test_a_further_column_weighs_the_shared_expert(device, tokens):
    gate_up, down, x = randn(5, 256, 128, scale=0.1), randn(5, 128, 128, scale=0.1), randn(tokens, 128)
    (weights, ids), last = random_routing(tokens, 4, 2), torch.full((tokens, 1), 4, dtype=torch.int32)
    weights = torch.cat([weights, torch.rand(tokens, 1)], 1)
    shared, plain = (
        wootz.pack_experts(gate_up[:4], down[:4], shared=(gate_up[4], down[4])),
        wootz.pack_experts(gate_up, down),
    )
    routed = on_every_kernel(lambda: wootz.moe(x, plain, weights, torch.cat([ids, last], 1)))
    for kernel, out in on_every_kernel(lambda: wootz.moe(x, shared, weights, ids)).items():
        assert_same_bits(out, routed[kernel])


def test_leading_dimensions_and_nothing_to_add(device):
    mixture, x, (weights, ids) = random_moe("dense", 4, 64, 32), randn(6, 64), random_routing(6, 4, 2)
    flat = wootz.moe(x, mixture.packed, weights, ids)
    assert_same_bits(
        wootz.moe(x.view(2, 3, 64), mixture.packed, weights.view(2, 3, 2), ids.view(2, 3, 2)), flat.view(2, 3, 64)
    )
    narrow = wootz.pack_experts(randn(4, 0, 64), randn(4, 64, 0))
    for arguments in ((mixture.packed, weights[:, :0], ids[:, :0]), (narrow, weights, ids)):
        for out in on_every_kernel(lambda: wootz.moe(x, *arguments, residual=x, out=nans(6, 64))).values():  # noqa: B023
            assert_same_bits(out, x)


@pytest.mark.slow
def test_more_rows_than_a_grid_has_layers_on_one_expert(device):
    experts, x = random_moe("dense", 3, 16, 8).packed, randn(1, 16)
    routing = torch.ones(70_000, 1), torch.ones(70_000, 1, dtype=torch.int32)
    for out in on_every_kernel(lambda: wootz.moe(x.expand(70_000, 16), experts, *routing)).values():
        assert out.eq(out[0]).all()
        torch.testing.assert_close(out[:1], wootz.moe(x, experts, routing[0][:1], routing[1][:1]))


@pytest.mark.slow
def test_experts_that_lie_past_2_to_the_31(device):
    near, memory = random_moe("dense", 3, 64, 64).packed, torch.empty(2**31 + 2**14, dtype=torch.bfloat16)
    tensors = [
        memory.as_strided(t.shape, (2**30, 64, 1), offset).copy_(t)
        for t, offset in zip(near.tensors, (0, 2**13), strict=True)
    ]
    wootz.fence(device)
    x, routing = randn(5, 64), random_routing(5, 3, 2)
    far = on_every_kernel(lambda: wootz.moe(x, wootz.PackedExperts(tensors, near.spec), *routing))
    for kernel, out in on_every_kernel(lambda: wootz.moe(x, near, *routing)).items():
        assert_same_bits(far[kernel], out)


@main_formats
@pytest.mark.graphs
@pytest.mark.parametrize("tokens", [8, 2000])
def test_one_graph_serves_any_routing(gpu, format, tokens):
    mixture, x, (weights, ids) = random_moe(format, 16, 256, 128), randn(tokens, 256), random_routing(tokens, 16, 2)

    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, wootz.moe(x, mixture.packed, weights, ids)

    on_every_kernel(lambda: wootz.moe(x, mixture.packed, weights, ids))
    graphs = on_every_kernel(capture)
    for routing in (random_routing(tokens, 16, 2)[1], int32([5, -1]), int32([15, 15]), int32([-1, -1])):
        ids.copy_(routing)
        expectation = expected(x, mixture, weights, ids)
        for graph, out in graphs.values():
            graph.replay()
            expectation.check(out)


@pytest.mark.graphs
@pytest.mark.parametrize("format", ["nvfp4", "rows fp8", "blocks fp8"])
def test_up_to_16_tokens_take_two_launches(gpu, format):
    experts = random_moe(format, 8, 256, 128, shared=True).packed
    for tokens in (1, 16):
        x, routing = randn(tokens, 256), random_routing(tokens, 8, 8)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            wootz.moe(x, experts, *routing)
            torch.cuda.synchronize()
        assert sum("_kernel" in event.name for event in profile.events()) == 2


def test_bad_arguments(device):
    experts, x, (weights, ids) = random_moe("dense", 4, 64, 32).packed, randn(6, 64), random_routing(6, 4, 2)
    for arguments, options, message in (
        ((randn(6, 32), experts, weights, ids), {}, r"x has shape \[6, 32\], expected \[\*, 64\]"),
        ((x.half(), experts, weights, ids), {}, "weight has dtype bfloat16, expected float16"),
        ((x, experts, weights[:5], ids[:5]), {}, r"ids has shape \[5, 2\]"),
        ((x, experts, weights[:, :1], ids), {}, r"weights has shape \[6, 1\]"),
        ((x, experts, weights, ids), {"activation": "gelu_new"}, "activation is 'gelu_new'"),
        ((x, experts, weights, ids), {"limit": 1}, "limit is 1, expected it only with swigluoai or fatrelu"),
        (
            (x, experts, weights, ids),
            {"activation": "fatrelu", "alpha": 2},
            "alpha is 2, expected it only with swigluoai",
        ),
        ((wootz.quantize(x, "fp8"), experts, weights, ids), {}, "x is quantised"),
    ):
        with pytest.raises(ValueError, match="^moe: " + message):
            wootz.moe(*arguments, **options)
