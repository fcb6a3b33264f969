"""The families beyond Llama's kind against transformers, on small models that it saved."""

import itertools
import re
import shutil

import pytest
import torch

import wootz
from checkpoints import (
    FEW_TOKENS,
    add_qwens_predictor,
    assert_tokens_match,
    dtypes_on,
    edit_json,
    edit_tensors,
    errors_of,
    reference,
    tiny_by_kind,
    write_adapter,
    write_block_fp8,
    write_int4,
    write_multimodal,
    write_nvfp4,
    write_tiny,
)
from families import CONFIGS, LINEAR, MULTIMODAL
from support import continuations
from wootz.checkpoint.files import CheckpointError
from wootz.models import FAMILIES, WRAPPERS
from wootz.runner import generation
from wootz.runner.generation import Generation
from wootz.runner.sampling import Sampling

TOKENS = [(7 * i * i + 3) % 256 for i in range(150)]
PROMPTS = [TOKENS[:5], TOKENS[5:120], TOKENS[120:121], TOKENS[121:]]
ROUND = {"intermediate_size": 256, "hidden_size": 256, "head_dim": 128}  # For block scales.
ROUND_STATES = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return tiny_by_kind(tmp_path_factory, CONFIGS.get)


def test_every_family_and_wrapper_has_a_config():
    elsewhere = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss"}
    assert {own["model_type"] for own in CONFIGS.values()} | elsewhere == set(FAMILIES)
    assert set(MULTIMODAL) == set(WRAPPERS)


@pytest.mark.parametrize("kind", CONFIGS)
def test_prefill_matches_transformers(device, written, kind, monkeypatch):
    for dtype, chunk in zip(dtypes_on(device), (83, 2048), strict=True):
        monkeypatch.setattr(generation, "PREFILL_TOKENS", chunk)
        assert_tokens_match(wootz.load(written(kind), device=device, dtype=dtype), written(kind), TOKENS)


@pytest.mark.parametrize("kind", CONFIGS)
def test_decoding_matches_transformers(device, written, kind, monkeypatch):
    """Two requests go on with given tokens, until every window has passed their prompts."""

    def decoded(tokens):
        state = Generation(model.network, [90, 7], 60, Sampling())
        for own in (tensor for cache in state.cache.layers for tensor in cache):
            own.fill_(torch.nan)
        hidden = [own for span, own in state.prefill([tokens[:90], tokens[:7]]) if span.request == 0]
        for token in tokens[90:]:
            state.cursor.add_(1)
            hidden.append(state.hidden_states(torch.tensor([token, 1]), state.batch)[:1])
        return model.network.logits(torch.cat(hidden))

    monkeypatch.setattr(generation, "PREFILL_TOKENS", 32)
    model = wootz.load(written(kind), device=device, dtype=dtypes_on(device)[0])
    assert_tokens_match(model, written(kind), TOKENS, decoded)


@pytest.mark.graphs
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next", "gemma4_text, shared", "olmo3"])
def test_neither_drafts_nor_the_batch_change_a_token(device, kind, tmp_path):
    write_tiny(tmp_path, **CONFIGS[kind] | FEW_TOKENS)
    model = wootz.load(tmp_path, device=device, batch_invariant=True)
    prompts = [[token % 6 for token in own] for own in PROMPTS]
    plain = continuations(model, prompts, 60, 0.7, seed=3)
    assert continuations(model, prompts, 60, 0.7, seed=3, draft_tokens=3) == plain
    assert 0 < model.drafts.accepted < model.drafts.proposed
    assert continuations(model, prompts[1:2], 60, 0.7, seed=4) == plain[1:2]


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "qwen3_next"])
def test_qwens_prediction_layer(device, kind, tmp_path):
    """transformers has none. A model of one layer that attends stands in for it, from the joined states on."""
    folder = write_tiny(tmp_path / "model", **CONFIGS[kind] | {"mlp_only_layers": []})
    added = add_qwens_predictor(folder, layer := tmp_path / "layer", **CONFIGS[kind])

    trunk, tokens = reference(folder).model, torch.tensor(TOKENS)
    states = trunk(tokens[None, :-1]).last_hidden_state[0]
    token_norm, state_norm, join = (
        added[f"mtp.{own}.weight"].to(device) for own in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
    )
    both = [
        torch.rms_norm(x, [128], 1 + w, 1e-6)
        for x, w in ((trunk.embed_tokens(tokens[1:]), token_norm), (states, state_norm))
    ]
    exact = reference(layer).model(inputs_embeds=(torch.cat(both, 1) @ join.T)[None]).last_hidden_state[0]

    model = wootz.load(folder, device=device, dtype=dtypes_on(device)[0])
    state = Generation(model.network, [len(states)], 0, Sampling(), predicting=True)
    step = generation.PagedStep(state.cache, state.cache.prefill([generation.Span(0, 0, len(states))]), state.cos_sin)
    errors = errors_of(model.predictor(states.to(model.dtype), tokens[1:], step), exact)
    assert errors.quantile(1 if device.type == "cpu" else 0.9) <= max(4 * torch.finfo(model.dtype).eps, 1e-5)
    model = wootz.load(folder, device=device, batch_invariant=True)
    assert continuations(model, PROMPTS, 9, draft_tokens=2) == continuations(model, PROMPTS, 9)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_model_is_read_out_of_a_multimodal_one(kind, tmp_path, caplog):
    folder = write_multimodal(tmp_path, kind, *MULTIMODAL[kind])
    caplog.clear()
    model = wootz.load(folder, device="cpu")
    assert not [own for own in caplog.records if own.name == "wootz"]
    assert_tokens_match(model, folder, TOKENS)
    assert model.generate("Hello", 3) and 256 in model.end_tokens


@pytest.mark.parametrize("write", [write_nvfp4, write_block_fp8, write_int4])
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "qwen3_next", "gemma4_text", "mixtral", "phi3"])
def test_quantised_checkpoints(device, kind, write, tmp_path):
    sizes = ROUND | (ROUND_STATES if LINEAR in CONFIGS[kind].get("layer_types", ()) else {})
    sizes = {key: own for key, own in sizes.items() if (kind, key) != ("phi3", "head_dim")}
    source = write_tiny(tmp_path / "source", **CONFIGS[kind] | sizes | {"shared_expert_intermediate_size": 128})
    folder, plain = write(source, tmp_path / "stored", tmp_path / "plain", ("in_proj_a", "in_proj_b"))
    dtype = torch.bfloat16 if write is write_int4 and device.type == "cuda" else dtypes_on(device)[0]
    assert_tokens_match(wootz.load(folder, device=device, dtype=dtype, activations="16bit"), plain, TOKENS)


@pytest.mark.parametrize(("kind", "format"), [*zip(CONFIGS, itertools.cycle(["mxfp4", "fp8", "fp8-block"]))])
def test_quantising_while_loading(device, written, kind, format, tmp_path):
    def rounded(weight):
        return (
            torch.stack([rounded(own) for own in weight])
            if weight.dim() == 3
            else wootz.pack(weight, format).dequantize()
        )

    def edit(tensors):
        for name in tensors:
            if re.search(r"layers.*(_proj(_qkvz?|_z)?|_mqa|\.w[123]|input_gate|_projection)(\.weight)?$", name):
                tensors[name] = rounded(tensors[name]) if "kv_b_proj" not in name else tensors[name]

    with torch.device("cpu"):
        edit_tensors(shutil.copytree(written(kind), tmp_path / "plain"), edit)
    model = wootz.load(written(kind), device=device, dtype=dtypes_on(device)[0], quantize=format, activations="16bit")
    assert_tokens_match(model, tmp_path / "plain", TOKENS[:60])


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "gemma4_text, shared"])
def test_lossless_weights(device, written, kind):
    assert_tokens_match(
        wootz.load(written(kind), device=device, dtype="bfloat16", lossless=True), written(kind), TOKENS
    )


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text", "phi3"])
def test_adapters(device, written, kind, tmp_path):
    import peft

    adapter = write_adapter(written(kind), tmp_path / "adapter", r=8, target_modules=r".*_proj(_\w+)?")
    with torch.device("cpu"):
        peft.PeftModel.from_pretrained(reference(written(kind)), adapter).merge_and_unload().save_pretrained(tmp_path)
    model = wootz.load(written(kind), device=device, dtype=dtypes_on(device)[0], adapters={"own": adapter})
    assert_tokens_match(model, tmp_path, TOKENS, lambda tokens: model.logits(tokens, adapter="own"), roundings=2)


def test_a_shared_layers_own_keys_are_ignored(written, tmp_path):
    folder, own = (
        shutil.copytree(written("gemma4_text, shared"), tmp_path / "stale"),
        "model.layers.{}.self_attn.{}.weight",
    )
    edit_tensors(
        folder,
        lambda tensors: tensors.update(
            {own.format(3, name): tensors[own.format(0, name)].clone() for name in ("k_proj", "v_proj", "k_norm")}
        ),
    )
    assert_tokens_match(wootz.load(folder, device="cpu"), written("gemma4_text, shared"), TOKENS)


def test_longrope_follows_a_texts_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 16, "long_factor": [9.0] * 16}
    write_tiny(
        tmp_path,
        "phi3",
        pad_token_id=None,
        eos_token_id=None,
        original_max_position_embeddings=32,
        rope_parameters=rope,
    )
    (tmp_path / "tokenizer.json").unlink()  # And with it the end token.
    model, oracle = wootz.load(tmp_path, device="cpu"), reference(tmp_path)
    for length in 32, 33:
        assert_tokens_match(model, tmp_path, TOKENS[:length])
    prompts = [TOKENS[:28], TOKENS[:40], TOKENS[:3], TOKENS[:32]]
    for prompt, tokens in zip(prompts, continuations(model, prompts, 8), strict=True):
        assert tokens == [int(oracle(torch.tensor([prompt + tokens[:i]])).logits[0, -1].argmax()) for i in range(8)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "the model type is 'mamba', expected one of llama, mistral, .*gemma4, "),
        (
            {"model_type": "mistral3", "text_config": {"model_type": "gemma2"}},
            "its text model is 'gemma2', expected one of",
        ),
        ({"linear_num_value_heads": 5}, "linear_num_value_heads is 5, expected a multiple of 2"),
        ({"linear_key_head_dim": 256}, "linear_key_head_dim is 256, expected a whole number from 1 to 128"),
        (
            {"model_type": "gemma3_text", "layer_types": None, "rope_parameters": None, "attn_logit_softcapping": 5.0},
            "expected null",
        ),
    ],
)
def test_a_model_is_refused_from_its_config(written, tmp_path, changes, message):
    shutil.copy(written("qwen3_5_text") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        wootz.load(tmp_path, device="cpu")
