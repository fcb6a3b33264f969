"""The all-reduce, with ranks as threads on the CPU and as streams on a GPU."""

import functools
import random
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wootz
from support import assert_surroundings_untouched, layouts
from wootz.bench.case import expect_close
from wootz.check import collectives, moe_layers
from wootz.check.tensors import FLOATS, HALVES, assert_same_bits, laid_out, randn
from wootz.graphs import capture
from wootz.ranks.local import LocalRanks
from wootz.runtime import resolve_device

pytestmark = [pytest.mark.ranks, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]

counts, hops = st.sampled_from([1, 2, 3, 4, 8]), st.sampled_from(collectives.ONE_SHOT_BYTES)


@functools.cache
def _ranks(device, count, one_shot_bytes):
    return LocalRanks.all(count, device, one_shot_bytes=one_shot_bytes, timeout=20)


def ranks_of(count, one_shot_bytes=None):
    """The tests share them, so each also shows that those before it left the inboxes clean."""
    return _ranks(resolve_device(torch.get_default_device()), count, one_shot_bytes)


@given(counts, hops, st.sampled_from(FLOATS), st.lists(st.integers(0, 45), max_size=3), layouts)
def test_sums_in_the_order_of_ranks(device, count, one_shot_bytes, dtype, shape, layout):
    parts = randn(count, *shape, dtype=dtype)
    collectives.check_sum(ranks_of(count, one_shot_bytes), laid_out(parts, layout) if shape else parts)


@given(
    counts, hops, st.sampled_from(FLOATS), st.integers(0, 20) | st.just(140),
    st.sampled_from([1, 24, 77, 128, 1008, 4096, 7168]), st.booleans(), st.integers(0, 4), layouts,
)  # fmt: skip
def test_adds_normalises_and_quantises(device, count, one_shot_bytes, dtype, tokens, width, normalizes, index, layout):
    quantizer = [*collectives.quantizers(), None][index] if width % 16 == 0 else None
    parts = randn(count, tokens, width, dtype=dtype, layout=layout)
    collectives.check_finish(
        ranks_of(count, one_shot_bytes),
        parts,
        normalizes=normalizes,
        offset=index % 2,
        quantizer=quantizer,
        layout=layout,
    )


@pytest.mark.parametrize("width", [1 << 16, (1 << 16) + 8])
def test_very_wide_rows(device, width):
    collectives.check_finish(ranks_of(2), randn(2, 3, width), quantizer=wootz.Quantizer("fp8"))


def test_writes_in_place_and_nowhere_else(device):
    parts = randn(2, 5, 72)
    own = [laid_out(part, "padded") for part in parts]
    ranks_of(2).run(lambda peers: wootz.all_reduce(own[peers.rank], peers, out=own[peers.rank]))
    for got in own:
        assert_same_bits(got, collectives.ordered_sum(parts))
        assert_surroundings_untouched(got)


@given(
    st.sampled_from([2, 4]), hops, st.sampled_from([None, "nvfp4", "fp8", "fp8-block"]),
    st.sampled_from([0, 1, 7, 16, 33, 130, 300]), st.sampled_from([100, 128, 1088, 7168]),
)  # fmt: skip
def test_a_linear_layer_hands_over_the_bits_it_would_store(device, count, one_shot_bytes, format, tokens, n):
    collectives.check_linear(ranks_of(count, one_shot_bytes), format, tokens, n, 256)


@given(st.sampled_from([2, 4]), hops, st.sampled_from(moe_layers.FORMATS), st.sampled_from([0, 1, 7, 130]))
def test_experts_hand_over_the_bits_they_would_store(device, count, one_shot_bytes, format, tokens):
    collectives.check_experts(ranks_of(count, one_shot_bytes), format, tokens)


@pytest.mark.parametrize("tokens", [2, 90])
def test_ranks_with_whole_experts_give_the_whole_mixture(device, tokens):
    gate_up, down = randn(8, 256, 256, scale=1 / 16), randn(8, 256, 128, scale=1 / 11)
    x, routing = randn(tokens, 256), moe_layers.random_routing(tokens, 8, 3)
    experts = [wootz.pack_experts(*own) for own in zip(gate_up.chunk(4), down.chunk(4), strict=True)]
    places = torch.arange(8, dtype=torch.int32)
    maps = [torch.where(places // 2 == rank, places % 2, -1) for rank in range(4)]

    def part(rank, **reduce):
        return wootz.moe(x, experts[rank], *routing, expert_map=maps[rank], **reduce)

    collectives.check_behind(ranks_of(4), part)
    [got, *_] = ranks_of(4).run(lambda own: part(own.rank, reduce=wootz.Reduction(own)))
    expect_close(got, wootz.moe(x, wootz.pack_experts(gate_up, down), *routing), 2**-7)


@pytest.mark.parametrize("one_shot_bytes", collectives.ONE_SHOT_BYTES)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("word", [0x80000001, 0x80000000, 0x80008000, 0xFFFFFFFF, 0xFFFFFFFE, 0xFFFF0000, 0x0000FFFF])
def test_no_word_stalls_it_or_is_lost(device, word, dtype, one_shot_bytes):
    words = torch.full((2, 4, 64), word - (word >> 31 << 32), dtype=torch.int32)
    words[1, :, ::2] = 0
    parts = words.view(dtype)
    for got in ranks_of(2, one_shot_bytes).run(lambda own: wootz.all_reduce(parts[own.rank], own)):
        expected = collectives.ordered_sum(parts.cpu()).to(device)
        assert got.isnan().equal(expected.isnan())
        assert_same_bits(got.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("tokens", [3, 300])
def test_no_product_stalls_it(device, dtype, tokens):
    x, w = randn(tokens, 256, dtype=dtype), randn(2048, 256, dtype=dtype)
    x[1].view(torch.int16).fill_(-1)
    for got in ranks_of(2).run(lambda own: wootz.linear(x, w, reduce=wootz.Reduction(own))):
        assert got[1].isnan().all() and got.isnan().sum() == 2048


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"norm": (torch.ones(128), 1e-6)}, "weight has dtype float32, expected bfloat16"),
        (lambda: {"norm": (None, -1.0)}, "eps is -1"),
        (lambda: {"residual": torch.ones(1, 128)}, "has dtype float32"),
        (lambda: {"residual": randn(2, 128)}, "residual has shape"),
        (lambda: {"scale": torch.ones(1)}, "scale is given"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_sent(device, options, message):
    ranks, parts = ranks_of(2), randn(2, 1, 128)
    with pytest.raises(ValueError, match=message):
        wootz.all_reduce(parts[0], ranks.peers[0], **options())
    collectives.check_sum(ranks, parts)


def test_bad_peers(device):
    for options, message in (
        ({"ranks": 9}, "ranks is 9"),
        ({"timeout": 0}, "timeout is 0"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"max_bytes": 1 << 40}, "message_bytes is"),
        ({"one_shot_bytes": -1}, "one_shot_bytes is -1"),
    ):
        with pytest.raises(ValueError, match=message):
            wootz.Peers.in_process(**{"ranks": 2, "device": device} | options)
    with pytest.raises(ValueError, match=r"torch\.distributed has not started"):
        wootz.all_reduce(randn(8))
    [alone] = wootz.Peers.in_process(1, device=device, max_bytes=256)
    with pytest.raises(ValueError, match=r"a buffer has \d+ bytes, expected"):
        wootz.all_reduce(randn(129), alone)


@pytest.mark.parametrize("one_shot_bytes", collectives.ONE_SHOT_BYTES)
def test_a_rank_that_never_arrives_fails_all_in_time(device, one_shot_bytes):
    first, late = wootz.Peers.in_process(2, device=device, timeout=0.3, one_shot_bytes=one_shot_bytes)
    x, out = randn(200, 4096), randn(200, 4096)

    def seconds_to_fail(own):
        start = time.monotonic()
        with pytest.raises(RuntimeError, match="a rank died"):
            wootz.all_reduce(x, own, out=out)
            own.wait()
        return time.monotonic() - start

    assert 0.3 <= seconds_to_fail(first) < 10
    assert out.isnan().all()
    out.zero_()
    seconds_to_fail(late)  # All the parts that it needs have arrived.
    assert out.isnan().all()
    with pytest.raises(RuntimeError, match="a rank died"):
        wootz.all_reduce(x, first)


def test_a_graph_of_many_rounds_times_out_once(gpu):
    first, _ = wootz.Peers.in_process(2, timeout=0.2)
    x = randn(4, 7168)
    replay = capture(lambda: [wootz.all_reduce(x, first, norm=(None, 1e-6)) for _ in range(200)], gpu)
    start = time.monotonic()
    replay()
    with pytest.raises(RuntimeError, match="a rank died"):
        first.wait()
    assert time.monotonic() - start < 10


class Rounds:
    """Back-to-back all-reduces of random kinds and sizes, on small integers that change with every run."""

    def __init__(self, seed, count, most_tokens, identities):
        pick, self.seed, self.identities = random.Random(seed), seed, identities
        tokens = [pick.randint(1, pick.choice([1, 4, 16, most_tokens])) for _ in range(50)]
        self.shapes = [(own, pick.choice(list(identities))) for own in tokens]
        self.kinds = pick.choices(["sum", "norm", "linear"], k=len(tokens))
        self.values = torch.randint(16, (count, sum(a * b for a, b in self.shapes)), dtype=torch.uint8)

    def run(self, own, tick, wrong, delay):
        pick, sizes = random.Random(8 * self.seed + own.rank), [a * b for a, b in self.shapes]
        parts = (self.values + tick.add_(1)) % 16
        part = parts[own.rank].bfloat16()
        got = torch.zeros_like(part)
        for kind, shape, x, out in zip(self.kinds, self.shapes, part.split(sizes), got.split(sizes), strict=True):
            x, out = x.view(shape), out.view(shape)
            if pick.random() < 0.5 / own.ranks:
                delay(pick.random())
            if kind == "linear":
                wootz.linear(x, self.identities[shape[1]], reduce=wootz.Reduction(own, out))
            else:
                wootz.all_reduce(x, own, **{"out": out} if kind == "sum" else {"residual": out, "norm": (None, 1e-6)})
        wrong += (got != parts.sum(0, dtype=torch.uint8)).sum()


def identities(widths):
    return {width: wootz.pack(torch.eye(width, dtype=torch.bfloat16)) for width in widths}


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4, 8])
def test_streams_survive_100_000_rounds(gpu, count):
    ranks, pick, weights = ranks_of(count, 128 << 10), random.Random(0), identities([128, 1024, 7168])
    ticks, wrong = torch.zeros(count, dtype=torch.uint8), torch.zeros(count, dtype=torch.int64)

    def delay(share):
        torch.cuda._sleep(int(share * 100_000))

    def graphs_of(rounds):
        with wootz.settings(max_sms=ranks.max_sms()):
            return [
                capture(functools.partial(rounds.run, own, ticks[own.rank], wrong[own.rank], delay), gpu, stream)
                for own, stream in zip(ranks.peers, ranks.streams, strict=True)
            ]

    programs = [Rounds(seed, count, 150, weights) for seed in range(8)]
    graphs = [graphs_of(rounds) for rounds in programs]
    torch.cuda.synchronize()
    for replays in pick.choices(graphs, k=2000):
        for rank in pick.sample(range(count), count):
            with torch.cuda.stream(ranks.streams[rank]):
                delay(pick.random())
                replays[rank]()
    torch.cuda.synchronize()
    for own in ranks.peers:
        own.check()
    assert ticks.tolist() == [2000 % 256] * count and not wrong.any()


@pytest.mark.slow
def test_a_stage_is_not_refilled_while_a_neighbours_sends_hold_up_its_loads(gpu):
    """See `reclaim_shared`. Ranks that share a weight find it in L2, and so refill soonest."""
    ranks, [weight] = ranks_of(8, 0), identities([7168]).values()
    x, totals = torch.randint(16, (8, 16, 7168)).bfloat16(), torch.empty(8, 50, 16, 7168, dtype=torch.bfloat16)
    replay = ranks.capture(
        lambda own: [
            wootz.linear(x[own.rank], weight, reduce=wootz.Reduction(own, out=out)) for out in totals[own.rank]
        ]
    )
    wrong = 0
    for _ in range(200):
        replay()
        wrong += (totals != x.sum(0)).any(3).any(2).any(0).sum()
    assert wrong == 0


@pytest.mark.parametrize("count", [2, 8])
def test_threads_survive_random_delays(count):
    rounds = Rounds(0, count, 20, identities([64, 256]))
    ticks, wrong = torch.zeros(count, dtype=torch.uint8), torch.zeros(count, dtype=torch.int64)

    def work(own):
        for _ in range(5):
            rounds.run(own, ticks[own.rank], wrong[own.rank], lambda share: time.sleep(share / 1000))

    ranks_of(count, 2048).run(work)
    assert ticks.tolist() == [5] * count and not wrong.any()
