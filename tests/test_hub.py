"""Models by name, from a stand-in for the hub."""

import shutil

import pytest
import torch
import transformers
from huggingface_hub import constants

import wootz
from checkpoints import edit_json, write_nvfp4, write_tiny
from hub import TOKEN, serving
from wootz.integrations.transformers import ModelOptConfig

TOKENS = [1, 2, 3]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    first, second = write_tiny(root / "first"), write_tiny(root / "second", seed=2, shard="300KB")
    write_nvfp4(first, root / "outer/inner", root / "plain")
    return {"first": first, "second": second, "nvfp4": root / "outer/inner", "outer": root / "outer"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "default") as hub:
        yield hub


def logits(source, **options):
    return wootz.load(source, device="cpu", **options).logits(TOKENS)


def test_a_revision(hub, folders, monkeypatch):
    hub.models["own/model"] = {"main": folders["first"], "v2": folders["second"]}
    assert logits("own/model").equal(logits(folders["first"]))
    assert logits("own/model", revision="v2").equal(logits(folders["second"]))
    with pytest.raises(ValueError, match="own/model has no revision 'v3'"):
        logits("own/model", revision="v3")

    expected = wootz.load(folders["second"], device="cpu").generate("Hi", 3, chat=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert wootz.load("own/model", revision="v2", device="cpu").generate("Hi", 3, chat=True) == expected


def test_a_gated_model_asks_for_a_login(hub, folders, monkeypatch):
    hub.models["gated/model"] = {"main": folders["first"]}
    with pytest.raises(ValueError, match=r"gated/model is gated: .*log in"):
        logits("gated/model")
    with pytest.raises(ValueError, match="If it is private, log in"):
        logits("own/absent")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert logits("gated/model").equal(logits(folders["first"]))


@pytest.mark.parametrize(
    "changes",
    [{"model_type": "gpt2"}, {"quantization_config": {"quant_method": "awq"}}, {"rope_parameters": {"rope_type": "x"}}],
    ids=lambda changes: next(iter(changes)),
)
def test_an_unsupported_model_is_refused_before_its_weights_come(hub, folders, tmp_path, changes):
    edit_json((folder := shutil.copytree(folders["first"], tmp_path / "model")) / "config.json", **changes)
    hub.models["own/model"] = {"main": folder}
    with pytest.raises(ValueError, match="expected"):
        logits("own/model")
    assert set(hub.downloads) == {"config.json"}


@pytest.mark.parametrize("option", ["cache_dir", "token", "subfolder"])
def test_the_quantizer_gets_its_config_as_the_weights_came(hub, folders, tmp_path, option):
    name, cache = f"{'gated' if option == 'token' else 'own'}/model", tmp_path / "default"
    hub.models[name] = {"main": folders["outer" if option == "subfolder" else "nvfp4"]}
    value = {"cache_dir": tmp_path / "own", "token": TOKEN, "subfolder": "inner"}[option]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=ModelOptConfig(activations="quantized"), **{option: value}
    )
    [weights] = (value if option == "cache_dir" else cache).rglob("model.safetensors")
    assert [*tmp_path.glob("*/*/snapshots/**/hf_quant_config.json")] == [weights.with_name("hf_quant_config.json")]
    assert model.model.layers[0].mlp.down_proj.packed.quantizer.format == "nvfp4"
