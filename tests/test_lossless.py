"""bfloat16 in 12 bits: every bit comes back, and a weight that does not fit stays plain."""

import os

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import wootz
from checkpoints import DEEPSEEK, QWEN3_MOE, edit_tensors, write_tiny
from support import layouts
from wootz.check.tensors import assert_same_bits, laid_out, randn
from wootz.formats.lossless import LOSSLESS

SPECIALS = [0, -0x8000, 1, 0x7F, -0x7FFF, 0x80, 0x7F7F, 0x7F80, -0x80, 0x7FC0, 0x7F81, -1]  # Bits, from zero to NaN.
TOKENS = list(range(3, 90))


def is_lossless(w):
    return w.spec.format == LOSSLESS.code


def packed(weight, fits=True, **options):
    w = wootz.pack(weight, "lossless", **options)
    assert is_lossless(w) == fits
    return w


def assert_holds(w, weight):
    assert_same_bits(w.dequantize().view(torch.int32), weight.view(torch.int16).int() << 16)


def misfit(*shape):
    return randn(*shape).index_fill_(-1, torch.tensor([5]), 0)


@given(st.integers(0, 50), st.integers(0, 200), layouts, st.booleans())
def test_zeros_subnormals_infinities_and_nans_keep_their_bits(device, pairs, k, layout, gated):
    weight = (torch.randn(2 * pairs, k) * torch.randn(2 * pairs, 1).mul(8).exp()).bfloat16()
    places = torch.randperm(weight.numel())[:6]
    weight.view(-1).view(torch.int16)[places] = torch.tensor(SPECIALS).short()[torch.randperm(12)[: len(places)]]
    w = packed(laid_out(weight, layout), gated=gated)
    assert_holds(w, weight)


def test_every_pattern_of_bits(device):
    ordered = torch.arange(-0x8000, 0x8000).short().view(torch.bfloat16)
    for weight, fits in (ordered.view(256, 256), True), (ordered[torch.randperm(1 << 16)].view(256, 256), False):
        w = packed(weight, fits)
        assert_holds(w, weight)


def test_rows_with_one_huge_value(device):
    weight = randn(64, 1024)
    weight[range(64), torch.arange(64) * 67 % 1024] = 1e30
    w = packed(weight)
    assert_holds(w, weight)
    weight[:, 7] = 1e30
    w = packed(weight, fits=False)
    assert_holds(w, weight)


@pytest.mark.parametrize("tokens", [1, 16, 64, 256])
def test_the_gemm_sees_every_escape(device, tokens):
    """Each half of a tile has its 8, in any lane, word and byte."""
    weight = (torch.rand(256, 256) + 1) * torch.randn(256, 256).sign()
    halves = weight.view(16, 16, 4, 64).transpose(1, 2).reshape(64, 1024)
    places = torch.rand(64, 1024).argsort(1)[:, :8]
    halves.scatter_(
        1, places, halves.gather(1, places) * torch.tensor([0, 1e-30, 1e-9, 1e9, 1e30])[torch.randint(5, (64, 8))]
    )
    weight = halves.view(16, 4, 16, 64).transpose(1, 2).reshape(256, 256).bfloat16()
    w = packed(weight)
    assert torch.equal(torch.cat([wootz.linear(x, w) for x in torch.eye(256).bfloat16().split(tokens)]).T, weight)
    weight[0, (weight[0, :64].abs() - 1.5).abs().argmin()] = 0
    packed(weight, fits=False)


@pytest.mark.parametrize("format", [None, "lossless", "nvfp4", "fp8-block"])
@pytest.mark.parametrize("gated", [False, True])
def test_rows_are_looked_up_as_in_an_embedding(device, format, gated):
    w, rows = wootz.pack(randn(70, 100), format, gated=gated), torch.tensor([69, 0, -1, 35, 70, 34, 0])
    exact = w.dequantize()[rows.clamp(0, 69)].bfloat16().index_fill_(0, torch.tensor([2, 4]), 0)
    assert_same_bits(w.dequantize(rows=rows, dtype=torch.bfloat16), exact)


RELOADED = {
    "one": (wootz.pack, lambda make: [make(32, 64)]),
    "heads": (wootz.pack, lambda make: [torch.stack([randn(32, 64), make(32, 64)])]),
    "experts": (wootz.pack_experts, lambda make: [randn(2, 128, 32), torch.stack([randn(32, 64), make(32, 64)])]),
}


@pytest.mark.parametrize("kind", RELOADED)
def test_a_reload_that_does_not_fit_is_refused_before_it_writes(device, kind):
    pack, weights = RELOADED[kind]
    w = pack(*weights(randn), "lossless")
    before = [tensor.clone() for tensor in w.tensors]
    with pytest.raises(ValueError, match="too many outliers"):
        pack(*weights(misfit), "lossless", out=w)
    assert all(map(torch.equal, w.tensors, before))

    plain = pack(*weights(misfit), "lossless")
    for out in w, plain:
        pack(*(given := weights(randn)), "lossless", out=out)
        torch.testing.assert_close(out.dequantize(), pack(*given).dequantize(), rtol=0, atol=0)
    assert {own.dtype for own in plain.tensors} == {torch.bfloat16}


def test_the_library_itself_writes_nothing_of_a_weight_that_does_not_fit(device):
    w, flag = wootz.pack(weight := randn(96, 64), "lossless"), torch.zeros(1, dtype=torch.int32)
    torch.ops.wootz.pack(w.tensors[0], list(w.spec), torch.cat([randn(64, 64), misfit(32, 64)]), None, None, None, flag)
    assert flag.item() == 1
    assert_holds(w, weight)


def test_it_is_for_bfloat16_alone(device, tmp_path):
    with pytest.raises(ValueError, match="bfloat16 for 'lossless'"):
        wootz.pack(randn(8, 64).half(), "lossless")
    with pytest.raises(ValueError, match="x has dtype float16, expected bfloat16"):
        wootz.linear(randn(1, 64).half(), wootz.pack(randn(8, 64), "lossless"))
    with pytest.raises(ValueError, match="expected it only with bfloat16"):
        wootz.load(write_tiny(tmp_path), device=device, dtype="float16", lossless=True)


@pytest.mark.parametrize(
    "config", [{"tie_word_embeddings": True}, QWEN3_MOE, DEEPSEEK], ids=["tied", "qwen3_moe", "deepseek"]
)
def test_a_model_gives_the_logits_of_the_plain_one(device, tmp_path, config):
    """Batch invariance settles the order of summation."""
    edit_tensors(
        write_tiny(tmp_path, **config), lambda own: own["model.layers.0.self_attn.o_proj.weight"][:, 3].zero_()
    )
    options = {"device": device, "dtype": "bfloat16", "batch_invariant": True}
    plain, small = (wootz.load(tmp_path, lossless=own, **options) for own in (False, True))
    first, *_, last = small.network.layers
    assert not is_lossless(first.mixer.out.weights[0]) and is_lossless(last.mixer.out.weights[0])
    assert is_lossless(last.mlp.experts.down if hasattr(last.mlp, "experts") else last.mlp.down.weights[0])
    assert small.network.nbytes < 0.9 * plain.network.nbytes
    if device.type == "cpu" or "wgmma" in wootz.info(device)["features"]:
        assert_same_bits(small.logits(TOKENS), plain.logits(TOKENS))


def test_it_is_the_default_for_large_weights_on_hopper(device, tmp_path):
    write_tiny(tmp_path, vocab_size=1 << 16, num_hidden_layers=1)
    network = wootz.load(tmp_path, device=device, dtype="bfloat16").network
    assert is_lossless(network.vocabulary.head.weights[0]) == ("wgmma" in wootz.info(device)["features"])
    assert not is_lossless(network.layers[0].mlp.down.weights[0])


def test_a_quantised_model_has_a_lossless_head(tmp_path):
    network = wootz.load(write_tiny(tmp_path), device="cpu", dtype="bfloat16", quantize="int4", lossless=True).network
    assert is_lossless(network.vocabulary.head.weights[0]) and network.layers[0].mlp.down.weights[0].spec.group == 128


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_trained_weights_all_fit_in_77_percent(size):
    if "WOOTZ_TEST_MODEL" in os.environ:
        pytest.skip("needs the hub")
    tensors = load_file(hf_hub_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", "model.safetensors")).values()
    nbytes = sum(own.nbytes for own in tensors if own.dim() != 2)
    for weight in (own for own in tensors if own.dim() == 2):
        assert_holds(w := wootz.pack(weight, "lossless"), weight)
        nbytes += w.nbytes
    assert nbytes <= 0.77 * sum(own.nbytes for own in tensors)
