import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wootz
from support import layouts
from wootz.check import oracles
from wootz.check.rowwise import check_rope
from wootz.check.tensors import FLOAT32_STEP, FLOATS, assert_rounded, assert_same_bits, int32, nans, randn


def table(positions, rotary_dim, dtype=torch.float32):
    angles = torch.rand(positions, rotary_dim // 2) * 7
    return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


@given(st.data(), st.integers(0, 9), st.integers(2, 300), st.sampled_from(FLOATS), layouts)
def test_matches_float64(device, data, tokens, dim, dtype, layout):
    interleaved, wide, normed = (data.draw(st.booleans()) for _ in range(3))
    cos_sin = table(50, data.draw(st.integers(1, dim // 2)) * 2, torch.float32 if wide else dtype)
    positions = torch.randint(0, 50, (tokens,), dtype=data.draw(st.sampled_from([torch.int32, torch.int64])))
    check_rope(positions, cos_sin, dim, dtype, layout, interleaved, normed, normed * data.draw(st.integers(0, 1)))


@pytest.mark.parametrize(("dim", "rotated"), [(128, 0), (256, 64), (512, 512)])
def test_normalises_values_for_the_cache_alone(device, dim, rotated):
    check_rope(torch.arange(5), table(5, rotated), dim, torch.bfloat16, "dense", False, True, 1)
    (q, k, v), weight, caches = randn(5, 6, dim).chunk(3, 1), randn(dim), nans(2, 1, 5, 2, dim)
    before, slots = v.clone(), torch.arange(5)
    wootz.rope(slots, q, k, table(5, rotated), v=v, k_cache=caches[0], v_cache=caches[1], slots=slots, v_weight=weight)
    exact = oracles.rms_norm(v, weight, 1e-6)
    assert_rounded(caches[1, 0], exact, 8 * FLOAT32_STEP * exact.abs())
    assert_same_bits(v, before)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.uint8])
@pytest.mark.parametrize("rotates", [True, False])
def test_quantises_what_it_caches(device, dtype, stored, rotates):
    q, k, v = randn(5, 4, 48, dtype=dtype), randn(5, 2, 48, dtype=dtype), randn(5, 2, 32, dtype=dtype, scale=3)
    caches = {name: torch.full((2, 4, 2, x.shape[2]), 127).byte() for name, x in (("k_cache", k), ("v_cache", v))}
    scales = {"k_scale": torch.tensor([0.013, 0.3]), "v_scale": torch.tensor(0.01)}  # The second saturates.
    slots, views = torch.tensor([6, -1, 0, 3, -1]), {name: cache.view(stored) for name, cache in caches.items()}
    if rotates:
        wootz.rope(torch.arange(5), q, k, table(5, 48), v=v, slots=slots, k_weight=k[0, 0].clone(), **views, **scales)
    else:
        wootz.write_cache(k, v, slots=slots, **views, **scales)
    for cache, x, scale in zip(caches.values(), (k, v), scales.values(), strict=True):
        expected = torch.full_like(cache, 127).flatten(0, 1)
        expected[slots[slots >= 0]] = oracles.to_fp8(x.float() / scale.view(-1, 1)).view(torch.uint8)[slots >= 0]
        assert_same_bits(cache.flatten(0, 1), expected)


@pytest.mark.parametrize("fp8", [False, True])
def test_mla_caches_the_normalised_latent_and_the_rotated_key(device, fp8):
    q, (latent, k), weight = randn(3, 4, 192)[..., 128:], randn(3, 576).split([512, 64], 1), randn(512)
    cos_sin, slots, scale = table(3, 64), int32([5, -1, 2]), torch.tensor([0.25]) if fp8 else None
    cache, before = nans(2, 4, 576, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16), latent.clone()
    expected = [oracles.rope(x, cos_sin, interleaved=True) for x in (q, k[:, None])]
    wootz.mla_rope(torch.arange(3), q, latent, k, cos_sin, cache, slots, weight=weight, cache_scale=scale)

    for got, (exact, size) in zip((q, k[:, None]), expected, strict=True):
        assert_rounded(got, exact, 2 * FLOAT32_STEP * size)
    assert_same_bits(latent, before)
    exact = torch.cat([oracles.rms_norm(latent, weight, 1e-6), k], 1)[[0, 2]] * (4 if fp8 else 1)
    rows = cache.view(8, 576)
    assert_rounded(torch.stack([rows[5], rows[2]]), exact, exact.abs() * (2**-8 if fp8 else 8 * FLOAT32_STEP))
    assert int((~cache.float().isnan()).sum()) == 2 * 576


def test_rotates_q_alone_in_any_layout(device):
    q, cos_sin = randn(4, 16, 2).mT, table(4, 16)
    exact, size = oracles.rope(q, cos_sin)
    wootz.rope(torch.arange(4), q, None, cos_sin)
    assert_rounded(q, exact, 2 * FLOAT32_STEP * size)


WILD = [-1, 8, 2**31 - 1, -(2**62)]


@pytest.mark.parametrize("wild", WILD)
def test_wild_indices_stay_inside_their_tensors(device, wild):
    q, k, v = randn(1, 3, 16).split(1, 1)
    caches, cos_sin, index = nans(2, 2, 4, 1, 16), table(8, 16), torch.tensor([wild])
    exact, size = oracles.rope(q, cos_sin[index.clamp(0, 7)])
    positions = index if device.type == "cuda" else index.clamp(0, 7)
    wootz.rope(positions, q, k, cos_sin, v=v, k_cache=caches[0], v_cache=caches[1], slots=index)
    assert caches.isnan().all()
    assert_rounded(q, exact, 2 * FLOAT32_STEP * size)


@pytest.mark.parametrize("wild", WILD)
def test_the_cpu_refuses_a_position_outside_the_table(wild):
    before = (q := randn(2, 1, 16)).clone()
    with pytest.raises(ValueError, match=f"rope: positions has {wild} for token 1, expected a row of cos_sin"):
        wootz.rope(torch.tensor([3, wild]), q, None, table(8, 16))
    assert q.equal(before)
