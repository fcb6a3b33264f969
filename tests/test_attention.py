"""What both attentions do, and what only `attention` does."""

import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wootz
from support import BATCHES, assert_surroundings_untouched, layouts
from wootz.check.paged import FP8, Latent, Paged
from wootz.check.tensors import assert_same_bits, int32, laid_out, matrix_dtypes, nans, randn


def wide_latent(requests, **options):
    return Latent(requests, heads=64, **options)


both = pytest.mark.parametrize("make", [Paged, Latent, wide_latent])
both_caches = pytest.mark.parametrize("fp8", [False, True], ids=["16bit", "fp8"])


def picker(data):
    return lambda *choices: data.draw(st.sampled_from(choices))


def check_with_any_options(batch, pick):
    heads, window = batch.q.shape[1], pick(None, None, None, 1, 40, 130)
    batch.check(
        causal=pick(True, True, False), window=window, softcap=pick(None, None, None, 2.0),
        scale=pick(None, None, 0.03, -0.02, 0.0), split_len=pick(None, None, None, 128),
        max_q_len=pick(None, max(batch.q_lens), 1, 500),
        sinks=pick(None, None, torch.randn(heads) * 3, randn(heads, dtype=batch.q.dtype)),
        plan=pick(None, wootz.attention_plan(batch.kv_lens, q_starts=batch.starts, window=window)),
    )  # fmt: skip


@both_caches
@pytest.mark.parametrize("batches", BATCHES)
@given(data=st.data())
def test_matches_float64(device, batches, fp8, data):
    pick = picker(data)
    kv_heads = pick(1, 2, 3)
    dim, value_dim = pick(
        *((d, d) for d in (64, 128, 128, 256, 80, 104, 8, 37, 512)), (192, 128), (64, 136), (320, 400)
    )
    batch = Paged(
        data.draw(BATCHES[batches]), kv_heads * pick(1, 4, 5, 8, 20), kv_heads, dim, pick(16, 1, 7, 8, 64, 256),
        pick(*matrix_dtypes(device)), data.draw(layouts), pick(False, True), value_dim, fp8,
    )  # fmt: skip
    check_with_any_options(batch, pick)


@both_caches
@pytest.mark.parametrize("batches", BATCHES)
@given(data=st.data())
def test_mla_matches_float64(device, batches, fp8, data):
    pick = picker(data)
    heads = pick(8, 16, 40, 128) if device.type == "cuda" else pick(1, 3)
    batch = Latent(
        data.draw(BATCHES[batches]), heads, *pick(*[(512, 64)] * 5, (32, 16), (256, 0), (37, 6)), pick(64, 1, 7, 16),
        pick(False, True), dtype=pick(*matrix_dtypes(device)), layout=data.draw(layouts), fp8=fp8,
    )  # fmt: skip
    check_with_any_options(batch, pick)


@both_caches
def test_every_head_size(device, fp8):
    for dim in [*range(64, 257, 8), 264, 384, 504, 512]:
        Paged([(1, 150), (20, 140)], dim=dim, fp8=fp8).check()


@both_caches
@pytest.mark.parametrize("queries", [1, 2, 3, 8])
@pytest.mark.parametrize("heads", [8, 16, 32, 64, 128])
def test_mla_heads_and_draft_tokens(gpu, heads, queries, fp8):
    Latent([(queries, 3000), (queries, 64), (queries, 517)], heads, fp8=fp8).check(max_q_len=queries)


@both
@both_caches
@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 20])
def test_the_longest_context(device, make, fp8, queries):
    if device.type == "cpu" and (make is wide_latent or (make is Latent and queries > 1)):
        pytest.skip("the CPU has one kernel for all of these")
    make([(queries, 131_072), (1, 300)], fp8=fp8).check()


@pytest.mark.slow
@pytest.mark.parametrize("make", [Paged, Latent])
def test_the_longest_context_in_unaligned_rows(gpu, make):
    make([(2, 131_072)], layout="odd").check()


@pytest.mark.slow
@both_caches
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)])
@pytest.mark.parametrize("page", [16, 1])
def test_more_tiles_than_the_card_has_room_for(gpu, dim, value_dim, page, fp8):
    requests = [(700, 700), (1, 5000), (333, 2100), (4, 90), (1025, 1025)]
    batch = Paged(requests, 20, 5, dim, page, value_dim=value_dim, fp8=fp8)
    batch.check(), batch.check(window=300)


@pytest.mark.slow
@both
@both_caches
def test_more_requests_than_the_card_has_room_for(gpu, make, fp8):
    batch = make([(1, int(length)) for length in torch.rand(1100).pow(8) * 900], fp8=fp8)
    batch.check(), batch.check(plan=wootz.attention_plan(batch.kv_lens))


@pytest.mark.parametrize("group", [5, 6, 7, 16])
def test_any_ratio_of_heads(device, group):
    Paged([(1, 200), (1, 33)], heads=group, kv_heads=1, dim=128).check()
    Paged([(50, 200), (1, 33)], heads=group, kv_heads=1, dim=128).check()


@pytest.mark.parametrize("queries", [4, 5, 8])
@pytest.mark.parametrize("split_len", [None, 256])
def test_draft_tokens_of_later_requests(device, queries, split_len):
    batch = Paged([(queries, 900), (queries, 400)], heads=8, kv_heads=1, dim=256)
    batch.check(split_len=split_len, max_q_len=queries)


@both_caches
def test_keys_that_are_not_paged(device, fp8):
    batch = Paged([(70, 300), (1, 33), (0, 5), (140, 140)], dim=192, value_dim=128, fp8=fp8)
    options = {"q_starts": batch.starts, "k_scale": batch.k_scale, "v_scale": batch.v_scale, "return_lse": True}
    stacked = [cache.view(torch.uint8)[batch.table].flatten(1, 2).view(cache.dtype) for cache in (batch.k, batch.v)]
    batch.compare(*wootz.attention(batch.q, *stacked, None, batch.kv_lens, **options))

    starts = int32(range(4)) * stacked[0].shape[1]
    apart = [cache.flatten(0, 1) for cache in stacked]
    batch.compare(*wootz.attention(batch.q, *apart, None, batch.kv_lens, kv_starts=starts, **options))

    joined = [torch.cat([own[:length] for own, length in zip(x, batch.kv_lens, strict=True)]) for x in stacked]
    batch.compare(*wootz.attention(batch.q, *joined, None, batch.kv_lens, **options))


@both
@both_caches
@pytest.mark.parametrize("requests", [[(1, 5), (3, 7)], [(40, 133)]])
def test_unused_slots_and_pages_have_no_effect(device, make, fp8, requests):
    batch = make(requests, fp8=fp8)
    with_nan = batch.run()
    for cache in batch.k, batch.v:
        cache.copy_(cache.float().nan_to_num())
    assert_same_bits(with_nan, batch.run())


@both
def test_padding_rows_give_zero(device, make):
    batch = make([(1, 5), (1, 9), (1, 3), (1, 0)])
    batch.q[3] = torch.nan
    out, lse = batch.run(out=nans(*batch.q.shape[:2], batch.v.shape[3]), return_lse=True)
    assert out[3].eq(0).all()
    assert lse[:, 3].eq(-torch.inf).all()
    batch.q, batch.table, batch.kv_lens = batch.q[:3], batch.table[:3], batch.kv_lens[:3]
    assert_same_bits(out[:3], batch.run())


@both
@pytest.mark.parametrize("layout", ["dense", "odd"])
@pytest.mark.parametrize("requests", [[(1, 900)], [(3, 70)], [(40, 600), (1, 9)]])
def test_scales_reach_every_path(device, make, layout, requests):
    batch = make(requests, fp8=True, layout=layout)
    batch.v.copy_(torch.tensor(2.0)), batch.q.zero_(), batch.v_scale.fill_(0.5)
    assert batch.run().eq(1).all()
    assert batch.run(split_len=64).eq(1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("queries", [1, 9])
def test_every_fp8_code_is_read_exactly(device, dtype, queries):
    codes = torch.arange(256, dtype=torch.uint8).masked_fill(torch.arange(256) % 128 == 127, 0).view(1, 1, 1, 256)
    q, table, starts = torch.zeros(queries, 1, 256, dtype=dtype), int32([[0]]), int32([0, queries])
    out = wootz.attention(q, codes, codes, table, int32([1]), q_starts=starts, causal=False)
    assert out.eq(codes.view(FP8)[0].to(dtype)).all()


@both
def test_a_plan_for_other_lengths_only_affects_speed(device, make):
    batch = make([(1, length) for length in range(0, 200, 5)])
    for lengths in batch.kv_lens.flip(0) * 9, batch.kv_lens * 0:
        batch.check(plan=wootz.attention_plan(lengths))


def test_a_plan_adds_up_the_keys_of_decoding_requests(device):
    queries, lengths = torch.randint(0, 12, (700,)), torch.randint(0, 5000, (700,))
    starts = torch.cat([queries[:1] * 0, queries.cumsum(0)]).int()
    sums = (lengths.clamp(max=3000) * ((queries > 0) & (queries <= 8))).cumsum(0).tolist()
    assert wootz.attention_plan(lengths.int(), q_starts=starts, window=3000).tolist() == [*sums, 3000]


@both
@pytest.mark.graphs
def test_one_graph_serves_any_lengths(gpu, make):
    batch = make([(1, 3000)] * 40)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = batch.run(return_lse=True, plan=wootz.attention_plan(batch.kv_lens))
    places = batch.places
    for lengths in [3000] + [1] * 39, [0] * 40, torch.randint(0, 3000, (40,)).tolist():
        batch.kv_lens.copy_(int32(lengths))
        batch.places = [(page[:n], offset[:n]) for (page, offset), n in zip(places, lengths, strict=True)]
        graph.replay()
        batch.compare(*results)


def test_memory_does_not_grow_with_the_square_of_the_length(gpu):
    def extra_bytes(length):
        q, cache = randn(length, 8, 64), randn(1, length, 2, 64)
        out, lengths, starts = torch.empty_like(q), int32([length]), int32([0, length])
        torch.cuda.reset_peak_memory_stats()
        wootz.attention(q, cache, cache, None, lengths, q_starts=starts, out=out)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert extra_bytes(4096) <= extra_bytes(1024) * 1.1 < 16 << 20


@both
@pytest.mark.parametrize("spare", [3, 70])
@pytest.mark.parametrize("max_q_len", [None, 2])
def test_tokens_of_no_request_give_zero(device, make, spare, max_q_len):
    batch = make([(2, 5), (30, 40)])
    batch.q = torch.cat([batch.q, nans(spare, *batch.q.shape[1:])])
    out = batch.run(out=nans(*batch.q.shape[:2], batch.v.shape[3]), max_q_len=max_q_len)
    assert out[32:].eq(0).all()
    assert out[:32].isfinite().all()


@both
@pytest.mark.parametrize("before", [2, 70])
@pytest.mark.parametrize("requests", [[(3, 500)], [(2, 5), (30, 40)], [(1, 90)] * 39 + [(2, 9)]], ids=len)
@pytest.mark.parametrize("options", [{}, {"max_q_len": 2}, {"split_len": 64}], ids=str)
@pytest.mark.parametrize("layout", ["dense", "odd"])
def test_tokens_before_the_first_request_give_zero(device, make, before, requests, options, layout):
    batch = make(requests, layout=layout)
    q, starts = batch.q, batch.starts
    batch.q, batch.starts = torch.cat([nans(before, *q.shape[1:]), q, nans(3, *q.shape[1:])]), starts + before
    out, lse = batch.run(out=nans(*batch.q.shape[:2], batch.v.shape[3]), return_lse=True, **options)
    for spare in (slice(before), slice(-3, None)):
        assert out[spare].eq(0).all() and lse[:, spare].eq(-torch.inf).all()
    batch.q = q
    batch.compare(out[before:-3], lse[:, before:-3])


@both
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("table", (1, 0), 99, "page_table has 99 for key 0 of request 1"),
        ("table", (1, 1), -1, "page_table has -1 for key 64 of request 1"),
        ("kv_lens", 0, 193, "kv_lens has 193 for request 0, expected 0 to 192"),
        ("kv_lens", 0, -1, "kv_lens has -1"),
        ("starts", 1, 6, "q_starts has 6 at 1, expected 0 to 5"),
        ("starts", 2, 1, "q_starts has 1 at 2, expected 2 to 5"),
    ],
)
def test_the_cpu_refuses_an_index_that_is_in_use_and_wrong(make, name, place, value, message):
    batch = make([(2, 5), (3, 65)], page=64)
    getattr(batch, name)[place], out = value, nans(*batch.q.shape[:2], batch.v.shape[3])
    with pytest.raises(ValueError, match=f"attention: {message}"):
        batch.run(out=out)
    assert out.isnan().all()


@both
def test_pages_that_are_not_in_use_may_be_anything(device, make):
    batch = make([(2, 200), (0, 9)], page=64)
    batch.table[0, :2], batch.table[0, 4], batch.table[1] = -1, 99, -1
    batch.check(window=70)


@both
@pytest.mark.parametrize("queries", [3, 30])
def test_a_nan_query_stays_in_its_row(device, make, queries):
    batch = make([(queries, 500), (2, 70)])
    clean = batch.run()
    batch.q[1, 2, 0] = torch.nan
    out = batch.run()
    assert out[1, 2].isnan().all()
    out[1, 2] = clean[1, 2]
    assert_same_bits(out, clean)


def test_soft_cap_does_not_overflow(device):
    batch = Paged([(1, 1)], heads=2, kv_heads=1)
    batch.k[batch.places[0]] = torch.eye(64)[0].bfloat16()
    batch.q[0, :, 0] = torch.tensor([5000, -10000])
    assert batch.run(scale=1, softcap=50, return_lse=True)[1].flatten().tolist() == pytest.approx([50, -50])


def test_lse_is_in_base_e_and_merges(device):
    batch = Paged([(1, 4), (1, 1)], heads=1, kv_heads=1)
    batch.q.zero_()
    batch.v[batch.places[0]], batch.v[batch.places[1]] = 1, 0
    out, lse = batch.run(return_lse=True)
    assert lse.flatten().tolist() == pytest.approx([math.log(4), 0], abs=1e-6)
    assert wootz.merge_attn_states(out[:1], lse[:, :1], out[1:], lse[:, 1:]).eq(0.8).all()


@both_caches
@pytest.mark.parametrize("queries", [1, 9])
def test_a_long_context_keeps_its_precision(device, fp8, queries):
    cache, table = torch.ones(1, 16, 1, 64).to(FP8 if fp8 else torch.bfloat16), torch.zeros(1, 8192, dtype=torch.int32)
    q = torch.zeros(queries, 1, 64).bfloat16()
    assert wootz.attention(q, cache, cache, table, int32([131_072]), q_starts=int32([0, queries])).eq(1).all()


def test_more_requests_than_a_grid_has_layers(device):
    count, cache = 65_536, randn(1, 16, 1, 8)
    table, lengths = torch.zeros(count, 1, dtype=torch.int32), torch.ones(count, dtype=torch.int32)
    assert wootz.attention(randn(count, 1, 8), cache, cache, table, lengths).eq(cache[0, 0]).all()


@both
def test_a_fixed_split_length_makes_a_request_independent_of_its_batch(device, make):
    batch = make([(1, 900), (30, 2000), (1, 64)])
    together = batch.run(split_len=256)[:1]
    batch.q, batch.table, batch.kv_lens, batch.starts = batch.q[:1], batch.table[:1, :60], batch.kv_lens[:1], None
    assert_same_bits(batch.run(split_len=256), together)


def refused_on_the_cpu(device):
    return pytest.raises(ValueError, match=r" has .*, expected ") if device.type == "cpu" else contextlib.nullcontext()


@both
@pytest.mark.parametrize("wild", [-1, 1000, 2**31 - 1, -(2**31)])
def test_wild_indices_stay_inside_their_tensors(device, make, wild):
    for name in ("table", "kv_lens", "starts", "plan"):
        batch = make([(2, 40), (13, 200)] + [(1, 70)] * 33 * (name == "plan"))
        batch.k.nan_to_num_(), batch.v.nan_to_num_()
        batch.plan = wootz.attention_plan(batch.kv_lens, q_starts=batch.starts)
        getattr(batch, name)[1] = wild
        out = laid_out(torch.zeros(*batch.q.shape[:2], batch.v.shape[3]).bfloat16(), "padded")
        with refused_on_the_cpu(device) if name != "plan" else contextlib.nullcontext():
            batch.run(out=out, plan=batch.plan)
        assert name == "plan" or out.isfinite().all()
        assert_surroundings_untouched(out)


@pytest.mark.parametrize("wild", [-1, 30, 2**31 - 1])
def test_wild_starts_of_keys_stay_inside_their_tensor(device, wild):
    room = nans(3, 40, 2, 64)
    k = room[1].normal_()
    with refused_on_the_cpu(device):
        assert wootz.attention(randn(1, 4, 64), k, k, None, int32([20]), kv_starts=int32([wild])).isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 0}, "window is 0"),
        ({"split_len": 100}, "split_len is 100"),
        ({"kv_starts": [0]}, "page_table and kv_starts are both given"),
        ({"sinks": [0.0]}, r"sinks has shape \[1\], expected \[4\]"),
        ({"plan": [0]}, "plan has dtype int32, expected int64"),
    ],
)
def test_bad_options_are_named(change, message):
    def tensor(values):
        return torch.tensor(values, dtype=torch.int32 if isinstance(values[0], int) else torch.float32)

    with pytest.raises(ValueError, match=message):
        Paged([(1, 5)]).run(**{name: tensor(x) if isinstance(x, list) else x for name, x in change.items()})
