"""The ops for attending to a context in chunks: gathering them from a cache, and merging their results."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wootz
from support import assert_surroundings_untouched, layouts
from wootz.check.paged import Latent, Paged
from wootz.check.rowwise import check_merge
from wootz.check.tensors import FLOATS, assert_same_bits, int32, nans, randn


@given(st.integers(0, 20), st.integers(1, 5), st.sampled_from([8, 37, 128, 512]), st.sampled_from(FLOATS), layouts)
def test_merge_matches_float64(device, tokens, heads, dim, dtype, layout):
    check_merge(randn(2, tokens, heads, dim, dtype=dtype, layout=layout), torch.randn(2, heads, tokens) * 5)


@pytest.mark.parametrize("empty", [torch.inf, -torch.inf])
def test_a_side_with_no_keys_has_no_effect(device, empty):
    b, b_lse = randn(2, 1, 64), torch.tensor([[3.0, empty]])
    out, lse = wootz.merge_attn_states(nans(2, 1, 64), torch.full((1, 2), empty), b, b_lse, return_lse=True)
    assert_same_bits(out[0], b[0])
    assert out[1].eq(0).all()
    assert lse.tolist() == [[3, -torch.inf]]


@given(st.data(), st.lists(st.integers(0, 90), min_size=1, max_size=4), st.sampled_from(FLOATS), layouts, st.booleans())
def test_gather_dequantises_each_requests_tokens(device, data, lengths, dtype, layout, fp8):
    dim, page = data.draw(st.sampled_from([8, 37, 576])), data.draw(st.sampled_from([1, 7, 64]))
    batch = Paged([(1, length) for length in lengths], dim=dim, page=page, dtype=dtype, layout=layout, fp8=fp8)
    offsets = [data.draw(st.integers(0, length)) for length in lengths]
    values = batch.k.float() * (batch.k_scale[:, None] if fp8 else 1)
    parts = [values[at][offset:] for at, offset in zip(batch.places, offsets, strict=True)]
    starts = int32([0, *itertools.accumulate(map(len, parts))])
    expected = torch.cat([*parts, torch.zeros(2, 2, dim)]).to(dtype)
    out = nans(*expected.shape, dtype=dtype, layout=layout)
    wootz.gather_cache(batch.k, batch.table, starts, len(out), offsets=int32(offsets), scale=batch.k_scale, out=out)
    assert_same_bits(out, expected)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("wild", [-1, 1000, 2**31 - 1, -(2**31)])
def test_gather_stays_inside_its_tensors(device, wild):
    for name in ("page_table", "starts", "offsets"):
        indices = {"page_table": int32([[0], [1]]), "starts": int32([0, 4, 8]), "offsets": int32([0, 0])}
        indices[name][1] = wild
        assert wootz.gather_cache(nans(4, 4, 16)[1:3].normal_(), tokens=8, **indices).isfinite().all()


def test_a_gathered_prefix_merges_with_new_tokens(device):
    batch = Latent([(20, 150)], heads=2, latent=128, page=16, fp8=True)
    batch.k_scale.fill_(0.125)
    rows = wootz.gather_cache(batch.k[:, :, 0], batch.table, int32([0, 150]), 150, scale=batch.k_scale)[:, None]

    def attend(k, causal):
        return wootz.attention(
            batch.q, k, k[..., :128], None, int32([len(k)]), q_starts=batch.starts, causal=causal, return_lse=True
        )

    merged = wootz.merge_attn_states(*attend(rows[:130], False), *attend(rows[130:], True))
    whole = batch.run().float()
    assert (merged - whole).norm() < 2**-7 * whole.norm()


def test_gather_gives_zero_before_the_first_request(device):
    cache = randn(1, 16, 1, 8)
    out = wootz.gather_cache(cache, int32([[0]]), int32([2, 5]), 5, offsets=int32([4]))
    assert out[:2].eq(0).all() and out[2:].equal(cache[0, 4:7])
