"""With `batch_invariant`, a token's bits depend on nothing but its own request."""

import itertools
import random

import pytest
import torch

import wootz
from checkpoints import DEEPSEEK, QWEN3_MOE, tiny_by_kind
from wootz.check.gemms import check, make_weight
from wootz.check.moe_layers import FORMATS as MIXTURE_FORMATS
from wootz.check.moe_layers import random_moe, random_routing
from wootz.check.paged import Latent, Paged
from wootz.check.tensors import HALVES, assert_same_bits, int32, randn
from wootz.runner import generation
from wootz.runner.generation import Generation
from wootz.runner.sampling import Sampling
from wootz.runner.speculation import Speculation


@pytest.fixture
def invariant():
    with wootz.settings(batch_invariant=True):
        yield


def some_ranges(total):
    """Of each size at which a kernel or a tile might change."""
    pick = random.Random(total)
    sizes = [size for size in (1, 2, 8, 9, 16, 17, 33, 50, 64, 65, 130, 256, 600) if size < total]
    return [slice(start := pick.randrange(total - size), start + size) for size in sizes]


@pytest.mark.parametrize(
    "format",
    ["plain", "dense", "nvfp4", "rows", "rows fp8", "blocks", "blocks fp8", "mxfp4", "int4", "int4-32-sym", "lossless"],
)
@pytest.mark.parametrize(("n", "k"), [(256, 3584), (2048, 1216), (4352, 2048), (10752, 320), (70, 50)])
def test_linear(device, invariant, format, n, k):
    tokens, shrink = (1100, 1) if device.type == "cuda" else (20, 8)
    n = n // shrink // 2 * 2
    x, bias, residual = randn(tokens, k), randn(n), randn(tokens, n)
    w, gated, scale = make_weight(format, n, k), make_weight(format, n, k, gated=True)[0], torch.tensor(0.02)
    check(x[:70], *w, bias=bias)
    for run in (
        lambda own: wootz.linear(x[own], w[0], bias=bias, residual=residual[own]),
        lambda own: wootz.linear(x[own], w[0], out_dtype=torch.float32, norm=(x[0], 1e-6)),
        lambda own: wootz.linear(x[own], gated, activation="silu"),
        lambda own: wootz.linear(x[own], gated, activation="gelu", quantize=wootz.Quantizer("fp8", scale)).data,
    ):
        together = run(slice(None))
        for own in some_ranges(tokens):
            assert_same_bits(run(own), together[own])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("k", [64, 256, 320, 2560, 4096, 7168, 8192])
def test_a_norm_inside_linear_has_the_bits_of_its_own_kernel(gpu, invariant, dtype, k):
    x, weight, w = randn(600, k, dtype=dtype), randn(k, dtype=dtype), make_weight("nvfp4", 96, k, dtype)[0]
    normalized = torch.empty_like(x)
    for row in range(0, len(x), 2):
        wootz.linear(x[row : row + 2], w, norm=(weight, 1e-6), normalized=normalized[row : row + 2])
    assert_same_bits(normalized, wootz.rms_norm(x, weight, 1e-6))


def test_linear_per_head(device, invariant):
    x, w = randn(300 if device.type == "cuda" else 20, 16, 512), wootz.pack(randn(16, 128, 512))
    together = wootz.linear(x, w)
    for own in some_ranges(len(x)):
        assert_same_bits(wootz.linear(x[own], w), together[own])


@pytest.mark.parametrize("format", MIXTURE_FORMATS)
def test_moe(device, invariant, format):
    tokens, hidden, width = (1100, 1280, 1152) if device.type == "cuda" else (20, 128, 64)
    experts, x = random_moe(format, 6, hidden, width, shared=True).packed, randn(tokens, hidden)
    weights, ids = random_routing(tokens, 6, 2)
    together = wootz.moe(x, experts, weights, ids)
    for own in some_ranges(tokens):
        assert_same_bits(wootz.moe(x[own], experts, weights[own], ids[own]), together[own])


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (Paged, {"heads": 8, "dim": 128}, {}),
        (Paged, {"heads": 6, "dim": 64}, {"window": 300, "softcap": 4.0, "sinks": True}),
        (Paged, {"heads": 2, "dim": 192, "value_dim": 128}, {"split_len": 64}),
        (Paged, {"heads": 40, "dim": 256}, {"window": 4000}),
        (Latent, {"heads": 16}, {}),
        (Latent, {"heads": 40}, {"sinks": True}),
    ],
)
def test_attention_alone_in_a_crowd_and_in_any_chunk(device, invariant, make, shape, options, fp8):
    queries, keys, crowds = (150, 4700, (1, 3, 12, 40, 64, 132, 255)) if device.type == "cuda" else (12, 330, (1, 3))
    batch, pick = make([(queries, keys), (1, 700)], fp8=fp8, **shape), random.Random(0)
    options = options | ({"sinks": torch.randn(shape["heads"])} if "sinks" in options else {})
    batch.check(**options)
    q, table, (whole, whole_lse) = batch.q, batch.table, batch.run(return_lse=True, **options)

    for crowd, count in itertools.product(crowds, (1, 3, 9)):
        # All the requests are spans of the first, some longer than the hint says.
        counts = [count if count < 9 else pick.choice([1, 2, 9, 11]) for _ in range(crowd)]
        ends = [pick.randint(own, queries) for own in counts]
        tokens = [token for own, end in zip(counts, ends, strict=True) for token in range(end - own, end)]
        batch.q, batch.table, batch.kv_lens = q[tokens], table[[0] * crowd], int32(ends) + (keys - queries)
        batch.starts = int32([0, *itertools.accumulate(counts)]) if count > 1 else None
        out, lse = batch.run(return_lse=True, max_q_len=pick.choice([None, 1, max(counts)]), **options)
        assert_same_bits(out, whole[tokens])
        assert_same_bits(lse, whole_lse[:, tokens])


def test_a_kernel_that_varies_cannot_be_forced(gpu, invariant):
    with wootz.settings(kernel="cuda_attention"), pytest.raises(RuntimeError, match="it is not batch-invariant"):
        Paged([(1, 5)]).run()


KINDS = {
    "llama": ({"hidden_size": 512, "intermediate_size": 1280}, None),
    "qwen3, nvfp4": ({"model_type": "qwen3", "hidden_size": 512, "intermediate_size": 1280}, "nvfp4"),
    "mistral, fp8": ({"model_type": "mistral", "hidden_size": 512, "sliding_window": 100}, "fp8"),
    "qwen3_moe, nvfp4": (QWEN3_MOE | {"hidden_size": 512}, "nvfp4"),
    "deepseek": (DEEPSEEK, None),
    "deepseek, fp8": (DEEPSEEK, "fp8-block"),
}
STEPS = 3


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return tiny_by_kind(tmp_path_factory, lambda kind: KINDS[kind][0])


def logits_by_step(network, prompts, monkeypatch, drafts=None):
    """[steps, requests, vocabulary]. `drafts` are checked in one step, which is the second."""
    seen, logits = [], network.logits
    job = network, [len(prompt) for prompt in prompts], STEPS + 1, Sampling()
    state = Generation(*job) if drafts is None else Speculation(*job, drafts.shape[1], None)
    with monkeypatch.context() as patch:
        patch.setattr(network, "logits", lambda *given: seen.append(logits(*given)) or seen[-1])
        state._begin(torch.stack([h[-1] for span, h in state.prefill(prompts) if span.end == job[1][span.request]]))
        if drafts is not None:
            state.tokens[:, 1:] = drafts
        for _ in range(STEPS if drafts is None else 1):
            state.step()
    return torch.cat([step.view(len(prompts), -1, step.shape[1]).transpose(0, 1) for step in seen])


@pytest.mark.parametrize("kind", KINDS)
def test_a_requests_logits_in_random_batches_and_chunks_and_with_drafts(device, written, kind, monkeypatch):
    network = wootz.load(
        written(kind), device=device, dtype="bfloat16", quantize=KINDS[kind][1], batch_invariant=True
    ).network
    pick, (count, longest) = random.Random(0), (256, 400) if device.type == "cuda" else (5, 30)
    prompts = [
        [pick.randrange(256) for _ in range(pick.choice([1, 7, pick.randint(1, longest)]))] for _ in range(count)
    ]
    together = logits_by_step(network, prompts, monkeypatch)
    for size, chunk in ((1, 5), (1, 2048), (2, 64), (17, 300), (70, 999), (pick.randint(1, 256), 2048)):
        chosen = pick.sample(range(count), min(size, count))
        monkeypatch.setattr(generation, "PREFILL_TOKENS", chunk)
        own, expected = [prompts[i] for i in chosen], together[:, chosen]
        assert_same_bits(logits_by_step(network, own, monkeypatch), expected)
        assert_same_bits(logits_by_step(network, own, monkeypatch, expected[1:STEPS].argmax(2).T), expected)


def test_activations_that_share_a_measured_scale_are_refused(written):
    with pytest.raises(ValueError, match="cannot be batch-invariant"):
        wootz.load(written("llama"), quantize="nvfp4", activations="quantized", batch_invariant=True)
