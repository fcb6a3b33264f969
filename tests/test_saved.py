"""Checkpoints as users save and edit them, against transformers on the same folder."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import wootz
from checkpoints import (
    DEEPSEEK,
    QWEN3_MOE,
    assert_logits_match,
    edit_json,
    edit_tensors,
    reference,
    write_block_fp8,
    write_tiny,
)  # fmt: skip

TOKENS = [(7 * i * i + 3) % 256 for i in range(40)]
EMBEDDING, HEAD, INDEX = "model.embed_tokens.weight", "lm_head.weight", "model.safetensors.index.json"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}


def load(folder, **options):
    return wootz.load(folder, device="cpu", **options)


def assert_as_in_transformers(folder):
    assert_logits_match(load(folder), folder, TOKENS)


TIED = {
    "a different head": lambda tensors: tensors.update({HEAD: torch.randn(260, 128) / 10}),
    "an equal head": lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
    "only the head": lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
    "no prefix": lambda tensors: tensors.update(
        {name.removeprefix("model."): tensors.pop(name) for name in [*tensors]}
    ),
}


@pytest.mark.parametrize("stored", TIED)
def test_a_tied_model(tmp_path, stored):
    edit_tensors(write_tiny(tmp_path, tie_word_embeddings=True), TIED[stored])
    assert_as_in_transformers(tmp_path)
    vocabulary = load(tmp_path).network.vocabulary
    shares = vocabulary.head.weights[0].tensors[0].data_ptr() == vocabulary.embedding.data_ptr()
    assert shares == (stored != "a different head")


@pytest.mark.parametrize("config", [QWEN3_MOE, DEEPSEEK], ids=["qwen3_moe", "deepseek"])
def test_stacked_experts(tmp_path, config):
    reference(write_tiny(tmp_path / "apart", **config)).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert load(tmp_path).logits(TOKENS).equal(load(tmp_path / "apart").logits(TOKENS))


def test_stacked_fp8_experts(tmp_path):
    def stack(tensors):
        for layer in (0, 2):
            for stacked, roles in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
                for end in ("", "_scale_inv"):
                    own = f"model.layers.{layer}.mlp.experts"
                    parts = [[tensors.pop(f"{own}.{i}.{role}_proj.weight{end}") for role in roles] for i in range(8)]
                    tensors[f"{own}.{stacked}_proj{end}"] = torch.stack([torch.cat(one) for one in parts])

    folder, _ = write_block_fp8(write_tiny(tmp_path / "tiny", **QWEN3_MOE), tmp_path / "fp8", tmp_path / "plain")
    apart = load(folder).logits(TOKENS)
    edit_tensors(folder, stack)
    assert load(folder).logits(TOKENS).equal(apart)


@pytest.mark.parametrize("stale", [0, -1])
def test_the_index_decides_among_a_tensors_copies(tmp_path, stale):
    before = load(write_tiny(tmp_path, shard="300KB")).logits(TOKENS)
    files, shard = (
        json.loads((tmp_path / INDEX).read_text())["weight_map"],
        sorted(tmp_path.glob("*.safetensors"))[stale],
    )
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    tensors |= {name: 2 * load_file(tmp_path / file)[name] for name, file in files.items() if name not in tensors}
    save_file(tensors, shard)
    assert load(tmp_path).logits(TOKENS).equal(before)


def test_the_config_may_name_the_weights(tmp_path):
    other = write_tiny(tmp_path / "other", seed=2) / "model.safetensors"
    other.rename(write_tiny(tmp_path) / "best.safetensors")
    edit_json(tmp_path / "config.json", transformers_weights="best.safetensors")
    assert_as_in_transformers(tmp_path)


def test_stale_buffers_load_without_a_word(tmp_path, caplog):
    names = (
        "model.rotary_emb.inv_freq",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
    )
    edit_tensors(write_tiny(tmp_path), lambda tensors: tensors.update({name: torch.ones(16) for name in names}))
    load(tmp_path)
    assert not [record for record in caplog.records if record.name == "wootz"]
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda folder: edit_tensors(folder, lambda t: t.update({"score.weight": torch.ones(2, 128)})), "score.weight"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=1), "model.layers.1."),
    ],
)
def test_tensors_beside_the_model_are_named(tmp_path, caplog, edit, named):
    edit(write_tiny(tmp_path))
    assert_as_in_transformers(tmp_path)
    assert any(named in record.getMessage() for record in caplog.records if record.name == "wootz")


EDITS = {
    "a key beside its twin": ({}, {"RMS_NORM_EPS": 1.0, "Sliding_Window": 3}),
    "old rope keys": ({}, {"rope_parameters": None, "rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2}}),
    "layer_types that the model ignores": (
        QWEN3_MOE | {"use_sliding_window": True, "sliding_window": 5}, {"layer_types": ["full_attention"] * 3},
    ),
    "alternating mistral": (
        {"model_type": "mistral", "sliding_window": 5}, {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "no experts": (QWEN3_MOE | {"num_experts": 0}, {}),
    "no shared expert": (DEEPSEEK | {"n_shared_experts": 0}, {}),
    "gelu in experts": (DEEPSEEK | {"hidden_act": "gelu_pytorch_tanh"}, {}),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("name", EDITS)
def test_a_config(tmp_path, name):
    config, changes = EDITS[name]
    edit_json(write_tiny(tmp_path, **config) / "config.json", **changes)
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_without_a_dtype_in_the_config_the_weights_decide(tmp_path, dtype):
    reference(write_tiny(tmp_path / "tiny"), dtype).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", dtype=None)
    assert load(tmp_path).dtype == transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == dtype


@pytest.mark.parametrize("rope", [YARN, {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}])
def test_a_scaled_rope_lengthens_the_context(tmp_path, rope):
    write_tiny(tmp_path, rope_parameters=rope, max_position_embeddings=32)
    assert_logits_match(load(tmp_path, max_context=128), tmp_path, list(range(128)))
    with pytest.raises(ValueError, match="max_context is 129, expected 1 to the model's 128"):
        load(tmp_path, max_context=129)


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("config", [{"rope_parameters": YARN}, DEEPSEEK], ids=["llama", "deepseek"])
def test_torchs_default_dtype_changes_nothing(tmp_path, config, default):
    def outcome():
        model = load(tmp_path, quantize="nvfp4")
        return model.logits(TOKENS).tolist(), model.generate("Hi", 4, 1.0, seed=1, draft_tokens=1)

    write_tiny(tmp_path, **config)
    usual = outcome()
    torch.set_default_dtype(default)
    try:
        assert outcome() == usual
    finally:
        torch.set_default_dtype(torch.float32)
