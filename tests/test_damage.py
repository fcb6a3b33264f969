"""Configs, shard indexes and adapters, damaged at random or saved as other programs do."""

import json
import shutil
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wootz
from checkpoints import DEEPSEEK, QWEN3_MOE, edit_json, write_adapter, write_block_fp8, write_nvfp4, write_tiny
from wootz.checkpoint.files import CheckpointError

pytestmark = pytest.mark.slow

INDEX, ADAPTER = "model.safetensors.index.json", "adapter/adapter_config.json"
FILES = [(kind, "config.json") for kind in ("qwen2", "qwen3_moe", "deepseek", "fp8")]
FILES += [("nvfp4", "hf_quant_config.json"), ("qwen2", "generation_config.json"), ("qwen2", INDEX), ("qwen2", ADAPTER)]
ABSENT = object()
VALUES = [ABSENT, None, True, False, 0, 1, -1, 3, 0.5, 2**30, 10**30, 10**400, float("nan"), float("inf")]
VALUES += ["", "x", "(", "\0", "..", "../model.safetensors", "/", [], [[]], ["x"], [-1], {}, {"x": None}, {"(": 1}]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    sliding = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}
    qwen2 = write_tiny(root / "qwen2", "qwen2", shard="300KB", **sliding)
    write_adapter(qwen2, qwen2 / "adapter", r=8, target_modules=["q_proj", "up_proj"], alpha_pattern={"up_proj": 3})
    write_tiny(root / "qwen3_moe", **QWEN3_MOE | {"num_hidden_layers": 2, "num_experts": 4})
    write_tiny(root / "deepseek", **DEEPSEEK | {"num_hidden_layers": 2, "n_routed_experts": 8, "kv_lora_rank": 64})
    llama = write_tiny(root / "llama", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0})
    write_block_fp8(llama, root / "fp8", root / "plain8")
    write_nvfp4(llama, root / "nvfp4", root / "plain4")
    return root


def outcome(folder, text=True):
    adapter = "a" if (folder / "adapter").exists() else None
    model = wootz.load(folder, device="cpu", activations="quantized", adapters=adapter and {"a": folder / "adapter"})
    prompt = model.tokenizer.encode("Hi", chat=True) if text else [1, 2, 3]
    return model.logits(prompt, adapter=adapter), model.defaults.end_tokens


def places(value):
    for key, own in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(own, dict | list):
            yield from places(own)


@pytest.mark.parametrize(("kind", "name"), FILES)
def test_a_damaged_value_loads_or_is_named(originals, tmp_path, kind, name):
    folder = shutil.copytree(originals / kind, tmp_path / "model")

    @settings(max_examples=8 * settings.default.max_examples)
    @given(st.integers(0, 10_000), st.sampled_from(VALUES))
    def check(place, value):
        spots = list(places(content := json.loads((originals / kind / name).read_text())))
        holder, key = spots[place % len(spots)]
        holder.pop(key) if value is ABSENT else holder.__setitem__(key, value)
        (folder / name).write_text(json.dumps(content))
        try:
            logits, _ = outcome(folder, text=False)
        except ValueError as error:
            assert isinstance(error, CheckpointError) or "the context is" in str(error), (key, value)
            assert "\n" not in str(error)
        else:
            assert logits.shape == (3, 260) and logits.isfinite().all(), (key, value)

    check()


@pytest.mark.parametrize(("kind", "name"), [*FILES[3:], ("qwen2", "adapter/adapter_model.safetensors")])
def test_a_damaged_file_is_named(originals, tmp_path, kind, name):
    path = shutil.copytree(originals / kind, tmp_path / "model") / name
    whole = path.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], b"\xff" * 64, b"[" * 100_000, b"7", whole + whole):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=path.name):
            outcome(tmp_path / "model")


@pytest.mark.parametrize("shard", ["../model.safetensors", "{root}/model.safetensors", "sub/../../model.safetensors"])
def test_an_index_cannot_name_a_file_outside_its_folder(originals, tmp_path, shard):
    folder = shutil.copytree(originals / "qwen2", tmp_path / "model")
    shutil.copy(originals / "llama/model.safetensors", tmp_path)
    edit_json(folder / INDEX, weight_map={"lm_head.weight": shard.format(root=tmp_path)})
    with pytest.raises(CheckpointError, match="expected a file beside it"):
        wootz.load(folder, device="cpu")


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe", "deepseek"])
def test_absurd_sizes_take_no_memory(originals, tmp_path, kind):
    folder = shutil.copytree(originals / kind, tmp_path / "model")
    clean = json.loads((folder / "config.json").read_text()) | {"layer_types": None}
    outcome(folder)
    refused = set()
    for key in {"num_labels", "head_dim"} | {key for key, value in clean.items() if type(value) is int}:
        (folder / "config.json").write_text(json.dumps(clean | {key: 2**28}))
        tracemalloc.start()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
            try:
                wootz.load(folder, device="cpu")
            except CheckpointError:
                refused.add(key)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert max(peak, *(event.nbytes() for event in trace.profiler.kineto_results.events()), 0) < 2**24, key
    assert refused >= {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"}


def with_names_in_upper_case(value):
    """Those of dtypes and of schemes."""
    names = ("dtype", "peft_type", "quant_method", "quant_algo", "activation_scheme")
    if not isinstance(value, dict):
        return value
    return {key: own.upper() if key in names else with_names_in_upper_case(own) for key, own in value.items()}


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe", "deepseek", "fp8", "nvfp4"])
def test_other_programs_files_load_as_clean_ones_do(originals, tmp_path, kind):
    folder = shutil.copytree(originals / kind, tmp_path / "model")
    for path in (*folder.rglob("*.json"), *folder.glob("*.jinja")):
        text = path.read_text()
        if path.suffix == ".json":
            text = json.dumps(with_names_in_upper_case(json.loads(text)), indent=2)
        path.write_text(text, encoding="utf-8" if "token" in path.name else "utf-8-sig", newline="\r\n")
    (logits, end), (clean_logits, clean_end) = outcome(folder), outcome(originals / kind)
    assert logits.equal(clean_logits) and end == clean_end
