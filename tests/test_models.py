"""The runner against transformers, on tiny models of each kind."""

import pytest
import torch

import wootz
from checkpoints import assert_logits_match, dtypes_on, edit_json, reference, write_nvfp4, write_tiny
from wootz.runner import generation

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
SHORT = {"rope_theta": 10000.0, "original_max_position_embeddings": 64}
KINDS = {
    "llama": {},
    "llama3": {"rope_parameters": LLAMA3 | SHORT, "tie_word_embeddings": True, "shard": "200KB"},
    "biased": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    },
    "yarn, no factor": {"rope_parameters": {"rope_type": "yarn", "factor": None} | SHORT},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}},
    "longrope": {"rope_parameters": LONGROPE | SHORT | {"original_max_position_embeddings": 256}},
    "proportional": {
        "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 50.0}
    },
    "gelu": {"hidden_act": "gelu"},
    "mistral": {"model_type": "mistral", "sliding_window": 20},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 64, "rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SHORT},
}
TOKENS = [(7 * i * i + 3) % 256 for i in range(150)]
PROMPTS = ["Hello", "The quick brown fox jumps over the lazy dog, twice over.", "x"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers(device, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 64)
    write_tiny(tmp_path, **KINDS[kind])
    for dtype in dtypes_on(device):
        assert_logits_match(wootz.load(tmp_path, device=device, dtype=dtype), tmp_path, TOKENS)


@pytest.mark.parametrize("ignored", [(), ("q_proj", "k_proj", "v_proj", "layers.1.mlp")])
def test_nvfp4_checkpoints_match_transformers_on_the_same_values(device, tiny, tmp_path, ignored):
    folder, plain = write_nvfp4(tiny, tmp_path / "nvfp4", tmp_path / "plain", ignored)
    model = wootz.load(folder, device=device, dtype=dtypes_on(device)[0])
    assert_logits_match(model, plain, TOKENS)
    if not ignored:
        quantized = wootz.load(tiny, device=device, dtype=model.dtype, quantize="nvfp4")
        assert torch.equal(quantized.logits(TOKENS), model.logits(TOKENS))


@pytest.mark.graphs
def test_a_batch_decodes_what_transformers_finds_likeliest(device, tiny, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 48)
    model, oracle = wootz.load(tiny, device=device, dtype=dtypes_on(device)[0]), reference(tiny)
    prompts, new = [TOKENS[:5], TOKENS[5:120], TOKENS[120:121], TOKENS[121:]], [[], [], [], []]
    for request, token in model.stream_tokens(prompts, 30):
        new[request].append(token)
    assert max(map(len, new)) == 30
    for prompt, tokens in zip(prompts, new, strict=True):
        logits = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        shortfall = logits.amax(1) - logits[torch.arange(len(tokens)), tokens]
        assert shortfall.max() <= 8 * torch.finfo(model.dtype).eps * logits.abs().max()


@pytest.mark.graphs
def test_sampling_follows_its_seed(device, tiny):
    model = wootz.load(tiny, device=device)
    first, again, other = (model.generate(PROMPTS, 12, 1.0, top_k=100, seed=seed) for seed in (5, 5, 9))
    assert first == again != other


def test_more_prompts_than_a_batch_holds(tiny, monkeypatch):
    model = wootz.load(tiny, device="cpu")
    together = model.generate(PROMPTS, 8, 1.0, seed=3)
    monkeypatch.setattr("wootz.runner.model.MAX_REQUESTS", 2)
    assert model.generate(PROMPTS, 8, 1.0, seed=3) == together


@pytest.mark.graphs
def test_stops_at_an_end_token_and_at_the_contexts_end(device, tmp_path):
    def continuation(**options):
        return [token for _, token in wootz.load(tmp_path, device=device, **options).stream_tokens([TOKENS[:9]], 10)]

    write_tiny(tmp_path)
    tokens = continuation()
    assert continuation(max_context=12) == tokens[:3]
    edit_json(tmp_path / "generation_config.json", eos_token_id=[256, tokens[4]])
    assert continuation() == tokens[: tokens.index(tokens[4])]


def test_nothing_to_do(tiny):
    model = wootz.load(tiny, device="cpu")
    assert model.generate([]) == []
    assert model.generate(["a", "b"], max_new_tokens=0) == ["", ""]
