import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracles
import wootz
from support import (
    assert_rounded,
    assert_same_bits,
    assert_surroundings_untouched,
    int32,
    laid_out,
    layouts,
    matrix_dtypes,
    nans,
    randn,
)


class Paged:
    """Requests of (queries, keys) in shuffled pages. Unused slots, and page 0, which pads the table, hold NaN."""

    def __init__(
        self, requests, heads=4, kv_heads=2, dim=64, page=16, dtype=torch.bfloat16, layout="dense", by_head=False
    ):
        self.q_lens, kv_lens = [q for q, _ in requests], [kv for _, kv in requests]
        self.q = randn(sum(self.q_lens), heads, dim, dtype=dtype, layout=layout)
        pages = [-(-length // page) for length in kv_lens]
        shape = (kv_heads, page) if by_head else (page, kv_heads)
        caches = nans(2, sum(pages) + 1, *shape, dim, dtype=dtype, layout=layout)
        self.k, self.v = caches.transpose(2, 3) if by_head else caches
        self.table, self.kv_lens = torch.zeros(len(requests), max(pages) + 1, dtype=torch.int32), int32(kv_lens)
        self.places = []
        for row, own, length in zip(self.table, (torch.randperm(sum(pages)) + 1).split(pages), kv_lens, strict=True):
            row[: len(own)] = own
            self.places.append(place := (own[torch.arange(length) // page], torch.arange(length) % page))
            self.k[place], self.v[place] = randn(2, length, kv_heads, dim, dtype=dtype)
        self.starts = None if set(self.q_lens) == {1} else int32([0, *itertools.accumulate(self.q_lens)])

    def run(self, **options):
        return wootz.attention(self.q, self.k, self.v, self.table, self.kv_lens, q_starts=self.starts, **options)

    def check(self, split_len=None, max_q_len=None, **options):
        out = torch.full_like(self.q, torch.nan)
        _, lse = self.run(return_lse=True, out=out, split_len=split_len, max_q_len=max_q_len, **options)
        requests = zip(self.q.split(self.q_lens), self.places, strict=True)
        exact, size, exact_lse = zip(
            *(oracles.attention(q, self.k[at], self.v[at], **options) for q, at in requests), strict=True
        )
        # Tensor cores take the softmax's weights in the dtype of the values.
        arithmetic = 2**-16 + (torch.finfo(out.dtype).eps / 2 if out.is_cuda else 0)
        assert_rounded(out, torch.cat(exact), arithmetic * torch.cat(size))
        assert_rounded(lse, torch.cat(exact_lse, 1), 2**-15)


decodes = st.lists(st.tuples(st.just(1), st.integers(0, 700)), min_size=1, max_size=5)
ragged = st.lists(st.tuples(st.integers(0, 3) | st.integers(4, 90), st.integers(0, 300)), min_size=1, max_size=4)


@pytest.mark.parametrize("batches", [decodes, ragged], ids=["decode", "ragged"])
@given(data=st.data())
def test_matches_float64(device, batches, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    kv_heads = pick(1, 2, 3)
    batch = Paged(
        data.draw(batches), kv_heads * pick(1, 4, 5, 8, 20), kv_heads, pick(64, 128, 256, 80, 8, 37),
        pick(16, 1, 7, 64), pick(*matrix_dtypes(device)), data.draw(layouts), pick(False, True),
    )  # fmt: skip
    batch.check(
        causal=pick(True, False), window=pick(None, None, 1, 40, 130), softcap=pick(None, None, 2.0),
        scale=pick(None, 0.05), split_len=pick(None, None, 128), max_q_len=pick(None, 1, 500),
    )  # fmt: skip


@pytest.mark.parametrize("group", [5, 6, 7, 16])
def test_any_ratio_of_heads(device, group):
    Paged([(1, 200), (1, 33)], heads=group, kv_heads=1, dim=128).check()


@pytest.mark.parametrize("queries", [4, 5, 8])
def test_draft_tokens_of_later_requests(device, queries):
    Paged([(queries, 900), (queries, 400)], heads=8, kv_heads=1, dim=256).check(split_len=256)


def test_unused_slots_and_pages_have_no_effect(device):
    batch = Paged([(1, 5), (3, 7)])
    with_nan = batch.run()
    batch.k.nan_to_num_(), batch.v.nan_to_num_()
    assert_same_bits(with_nan, batch.run())


def test_padding_rows_give_zero(device):
    batch = Paged([(1, 5), (1, 9), (1, 3), (1, 0)])
    batch.q[3] = torch.nan
    out, lse = batch.run(out=nans(4, 4, 64), return_lse=True)
    assert out[3].eq(0).all()
    assert lse[:, 3].eq(-torch.inf).all()
    assert_same_bits(out[:3], wootz.attention(batch.q[:3], batch.k, batch.v, batch.table[:3], batch.kv_lens[:3]))


def test_tokens_of_no_request_give_zero(device):
    batch = Paged([(2, 5), (30, 40)])
    batch.q = torch.cat([batch.q, nans(70, 4, 64)])
    out = batch.run(out=nans(102, 4, 64))
    assert out[32:].eq(0).all()
    assert out[:32].isfinite().all()


def test_a_nan_query_stays_in_its_row(device):
    batch = Paged([(3, 500), (2, 70)])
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


def test_lse_is_in_base_e(device):
    batch = Paged([(1, 4), (1, 1)], heads=1, kv_heads=1)
    batch.q.zero_()
    assert batch.run(return_lse=True)[1].flatten().tolist() == pytest.approx([math.log(4), 0], abs=1e-6)


def test_a_long_context_keeps_its_precision(device):
    cache, table = torch.ones(1, 16, 1, 64).bfloat16(), torch.zeros(1, 8192, dtype=torch.int32)
    assert wootz.attention(torch.zeros(1, 1, 64).bfloat16(), cache, cache, table, int32([131_072])).eq(1).all()


def test_more_requests_than_a_grid_has_layers(device):
    count, cache = 65_536, randn(1, 16, 1, 8)
    table, lengths = torch.zeros(count, 1, dtype=torch.int32), torch.ones(count, dtype=torch.int32)
    assert wootz.attention(randn(count, 1, 8), cache, cache, table, lengths).eq(cache[0, 0]).all()


def test_a_fixed_split_length_makes_a_request_independent_of_its_batch(device):
    batch = Paged([(1, 900), (1, 2000), (1, 64)])
    alone = wootz.attention(batch.q[:1], batch.k, batch.v, batch.table[:1], batch.kv_lens[:1], split_len=256)
    assert_same_bits(alone, batch.run(split_len=256)[:1])


@pytest.mark.parametrize("wild", [-1, 1000, 2**31 - 1, -(2**31)])
def test_wild_indices_stay_inside_their_tensors(device, wild):
    for name in ("table", "kv_lens", "starts"):
        batch = Paged([(2, 40), (3, 20)])
        batch.k.nan_to_num_(), batch.v.nan_to_num_()
        getattr(batch, name)[1] = wild
        out = laid_out(torch.zeros_like(batch.q), "padded")
        assert batch.run(out=out).isfinite().all()
        assert_surroundings_untouched(out)
