"""`register_ops`, and the plugin's entry point. Neither needs vLLM."""

import sys
import types

import pytest
import torch

import wootz
from wootz.check import oracles
from wootz.check.tensors import FLOAT32_STEP, assert_rounded, assert_same_bits, nans, randn
from wootz.integrations.vllm import ops, plugin, register_ops
from wootz.integrations.vllm.switch import PARTS, SWITCH, Switch

FP8 = torch.float8_e4m3fn
C, MOE, CACHE = torch.ops._C, torch.ops._moe_C, torch.ops._C_cache_ops


@pytest.fixture(autouse=True, scope="module")
def registered():
    register_ops()


def codes(*shape):
    return torch.zeros(shape, dtype=FP8)


@pytest.mark.parametrize("name", oracles.ACTIVATIONS)
def test_activations(device, name):
    x, options = randn(2, 3, 64), [0.5] * (name == "fatrelu_and_mul")
    expected = getattr(wootz, name)(x, *options)
    getattr(C, name)(out := torch.empty_like(expected), x, *options)
    assert_same_bits(out, expected)


def test_norms(device):
    x, residual, weight, scale = randn(5, 256), randn(5, 256), randn(256), torch.tensor(0.03)
    plain, summed = wootz.rms_norm(x, weight, 1e-6), wootz.rms_norm(x + residual, weight, 1e-6)
    C.rms_norm(out := nans(5, 256), x, weight, 1e-6)
    assert_same_bits(out, plain)
    C.fused_add_rms_norm(out.copy_(x), kept := residual.clone(), weight, 1e-6)
    assert_same_bits(torch.cat([out, kept]), torch.cat([summed, x + residual]))

    C.rms_norm_static_fp8_quant(out := codes(5, 256), x, weight, scale, 1e-6)
    assert_same_bits(out, oracles.to_fp8(plain.float() * (1 / scale)))
    C.fused_add_rms_norm_static_fp8_quant(out, x, residual.clone(), weight, scale, 1e-6)
    assert_same_bits(out, oracles.to_fp8(summed.float() * (1 / scale)))
    C.rms_norm_dynamic_per_token_quant(out, x, weight, by_token := torch.empty(5, 1), 1e-6, None, residual.clone())
    C.rms_norm_per_block_quant(
        other := codes(5, 256), x, weight, by_group := torch.empty(4, 5).T, 1e-6, None, None, 64, True
    )
    plain, summed = (wootz.rms_norm(x, weight, 1e-6, residual=r, round_before_weight=True) for r in (None, residual))
    expected = *oracles.quantize_fp8(summed, None), *oracles.quantize_fp8(plain, 64)
    for got, exact in zip((out, by_token, other, by_group), expected, strict=True):
        assert_same_bits(got, exact)


@pytest.mark.parametrize(("scales", "group"), [((1,), None), ((6,), [1, -1]), ((128,), [-1, 1]), ((3, 4), [2, 32])])
def test_static_fp8(device, scales, group):
    x, scale = randn(6, 128), torch.rand(scales) / 50 + 0.01
    C.static_scaled_fp8_quant(out := codes(6, 128), x, scale, group)
    grid = scale[:, None] if group == [1, -1] else torch.atleast_2d(scale)
    whole = grid.repeat_interleave(6 // len(grid), 0).repeat_interleave(128 // grid.shape[1], 1)
    assert_same_bits(out, oracles.to_fp8(x.float() * (1 / whole)))


def test_measured_fp8(device):
    x, out = randn(6, 256), codes(8, 256)
    C.dynamic_scaled_fp8_quant(out, x, scale := torch.empty(1))
    assert_same_bits(scale[0], (x.abs().max().double() / 448).float())
    assert_same_bits(out[:6], oracles.to_fp8(x.float() * (1 / scale)))
    C.dynamic_scaled_fp8_quant(out, x, longer := torch.zeros(6, 1))
    assert longer.flatten().tolist() == [scale.item(), 0, 0, 0, 0, 0]
    C.silu_and_mul_quant(half := codes(6, 128), x, scale)
    assert_same_bits(half, oracles.to_fp8(wootz.silu_and_mul(x).float() * (1 / scale)))

    C.dynamic_per_token_scaled_fp8_quant(out, x, by_token := torch.empty(8, 1), None)
    by_group, other = torch.empty(2, 2, 3).mT, codes(2, 3, 256)
    C.per_token_group_fp8_quant(x.view(2, 3, 256), other, by_group, 128, 1e-10, -448, 448, False, True, False)
    got = out[:6], by_token[:6], other.flatten(0, 1), by_group.flatten(0, 1)
    for own, exact in zip(got, (*oracles.quantize_fp8(x, None), *oracles.quantize_fp8(x, 128)), strict=True):
        assert_same_bits(own, exact)
    with pytest.raises(ValueError, match="expected 1e-10 and 448"):
        C.per_token_group_fp8_quant(x, out[:6], torch.empty(6, 2), 128, 1e-10, -224, 224, False, False, False)


def test_nvfp4(device):
    x, reciprocal = randn(5, 160), torch.tensor(512.0)
    for swizzled in (False, True):
        expected = wootz.quantize(x, wootz.Quantizer("nvfp4", 1 / reciprocal, swizzled=swizzled))
        values, scales = C.scaled_fp4_quant(x, reciprocal, swizzled)
        assert scales.dtype == (torch.int32 if swizzled else torch.uint8)
        assert_same_bits(values, expected.data)
        assert_same_bits(scales.view(FP8), expected.scales)
    C.silu_and_mul_nvfp4_quant(values, scales, wide := randn(5, 320), reciprocal)
    for got, exact in zip(
        (values, scales), C.scaled_fp4_quant(wootz.silu_and_mul(wide), reciprocal, True), strict=True
    ):
        assert_same_bits(got, exact)


@pytest.mark.parametrize(("neox", "offset", "inverse"), [(True, 0, False), (False, 16, True)])
def test_rope(device, neox, offset, inverse):
    positions, table, qk = torch.randint(9, (2, 3)), randn(9, 32), randn(2, 3, 5 * 48)
    before = qk.view(6, 5, 48).clone()
    C.rotary_embedding(positions, qk[..., :144], qk[..., 144:].view(2, 3, 2, 48), 48, table, neox, offset, inverse)
    table[:, 16:] *= -1 if inverse else 1
    exact, size = oracles.rope(before[..., offset:], table[positions.flatten()], not neox)
    assert_rounded(qk.view(6, 5, 48)[..., offset:], exact, 8 * FLOAT32_STEP * size)
    assert_same_bits(qk.view(6, 5, 48)[..., :offset], before[..., :offset])


@pytest.mark.parametrize("kind", ["auto", "fp8"])
def test_cache_writes(device, kind):
    def new(*shape):
        return torch.zeros(shape, dtype=torch.uint8 if kind == "fp8" else torch.bfloat16)

    def kept(x):
        return oracles.to_fp8(x.float() * 2).view(torch.uint8) if kind == "fp8" else x

    slots, scale, (k, v), latent = torch.tensor([5, -1]), torch.tensor(0.5), randn(2, 3, 2, 64), randn(3, 576)
    CACHE.reshape_and_cache_flash(k, v, keys := new(2, 4, 2, 64), values := new(2, 4, 2, 64), slots, kind, scale, scale)
    CACHE.concat_and_cache_mla(latent[:, :512], latent[:, 512:], latents := new(2, 4, 576), slots, kind, scale)
    for cache, x in ((keys, k), (values, v), (latents, latent)):
        expected = torch.zeros_like(cache)
        expected[1, 1] = kept(x[0])
        assert_same_bits(cache, expected)
    with pytest.raises(ValueError, match="kv_cache_dtype is 'fp8_e5m2'"):
        CACHE.reshape_and_cache_flash(k, v, keys, values, slots, "fp8_e5m2", scale, scale)


def test_merge(device):
    (a, b), (a_lse, b_lse), scale = randn(2, 5, 3, 64), torch.randn(2, 3, 5), torch.tensor([0.25])
    merged = wootz.merge_attn_states(a, a_lse, b, b_lse)
    C.merge_attn_states(out := nans(5, 3, 64), lse := torch.empty(3, 5), a, a_lse, b, b_lse, 2)
    assert_same_bits(out, torch.cat([merged[:2], b[2:]]))
    torch.testing.assert_close(lse, torch.cat([a_lse.logaddexp(b_lse)[:, :2], b_lse[:, 2:]], 1))
    C.merge_attn_states(out := codes(5, 3, 64), None, a, a_lse, b, b_lse, None, scale)
    assert_same_bits(out, oracles.to_fp8(merged.float() * 4))


def test_routers(device):
    logits, bias = torch.randn(5, 32), torch.randn(32) / 10
    weights, ids, sources = torch.empty(5, 3), torch.empty(5, 3, dtype=torch.int64), torch.empty(5, 3).int()
    MOE.topk_softmax(weights, ids, sources, logits, False, None)
    torch.testing.assert_close((weights, ids), tuple(logits.softmax(1).topk(3)))
    assert sources[1].tolist() == [1, 6, 11]
    for scoring, scores in (("sigmoid", logits), ("softmax", logits.softmax(1))):
        exact, wanted, _ = oracles.route(
            logits, 3, scoring=scoring, bias=bias, groups=4, top_groups=2, renormalize=True, scale=2.5
        )
        got = MOE.grouped_topk(scores, 4, 2, 3, True, 2.5, bias, int(scoring == "sigmoid"))
        torch.testing.assert_close(got, (exact.float(), wanted.int()))
    weights, ids = MOE.grouped_topk(logits, 4, 2, 3, True, 2.5, bias, 1, torch.arange(5) > 2)
    assert ids[:3].ge(0).all() and ids[3:].eq(-1).all() and not weights[3:].any()


def test_deepseeks_products(device):
    x, w = randn(3, 256), randn(96, 256)
    C.dsv3_fused_a_gemm(out := nans(3, 96), x, w.T)
    assert_same_bits(out, wootz.linear(x, w))
    MOE.dsv3_router_gemm(out := torch.empty(3, 96), x, w)
    assert_same_bits(out, wootz.linear(x, w, out_dtype=torch.float32))


@pytest.mark.slow
def test_ops_that_return_tensors_compile():
    def run(x, logits):
        quantized = C.scaled_fp4_quant(C.permute_cols(x, torch.arange(64).flip(0)), torch.tensor(64.0), True)
        return *quantized, *MOE.grouped_topk(logits, 4, 2, 3, True, 1.0, logits[0], 1)

    given = randn(5, 64), torch.randn(5, 32)
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(*given), run(*given))


def test_an_extensions_op_is_replaced_unless_its_schema_has_drifted(monkeypatch):
    theirs = torch.library.Library("_theirs", "FRAGMENT")
    for text in ("older(Tensor! x) -> ()", "newer(Tensor! x, int a, int b) -> ()"):
        theirs.impl(theirs.define(text), lambda x, *_: x.fill_(1) and None, "CPU")
    adapters = {
        ("_theirs", f"{name}(Tensor! x, int a=0) -> ()"): lambda x: x.fill_(2) and None for name in ("older", "newer")
    }
    monkeypatch.setattr(ops, "_ADAPTERS", adapters)
    monkeypatch.setattr(ops, "_LIBRARIES", [])
    with pytest.warns(UserWarning, match="leaves _theirs::newer"):
        register_ops()
    torch.ops._theirs.older(older := torch.zeros(()))
    torch.ops._theirs.newer(newer := torch.zeros(()), 0, 0)
    assert (older.item(), newer.item()) == (2, 1)


def test_the_switch(monkeypatch):
    def read(text):
        monkeypatch.setenv(SWITCH, text)
        return Switch.read()

    assert read("") == Switch(set(PARTS), False)
    assert read("OFF") == Switch(set(), False)
    assert read("-moe, force,-mla") == Switch(set(PARTS) - {"moe", "mla"}, True)
    with pytest.raises(ValueError, match="WOOTZ_VLLM has 'moe', expected off, force, or some of -native, -activations"):
        read("moe")


def test_a_vllm_without_our_hooks_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__="9.0.0"))
    monkeypatch.delenv(SWITCH, raising=False)
    plugin.register.__wrapped__()
    [record] = caplog.records
    assert record.levelname == "WARNING" and "a hook has moved" in record.getMessage()
