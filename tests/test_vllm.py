"""The official vLLM wheel on the CPU, with the plugin, against transformers and the runner."""

import re

import pytest
import torch

import producers
import wootz
from checkpoints import edit_json, edit_tensors, write_tiny
from vllm_jobs import (
    CONFIGS,
    FEW,
    MARKS,
    Models,
    assert_native,
    assert_right,
    by_layers,
    exchanging,
    job,
    layer_jobs,
    native_jobs,
    run_jobs,
    taken_in,
    varied,
)

pytestmark = MARKS
NATIVE, LAYERS = (list(jobs(Models(None), "float32")) for jobs in (native_jobs, layer_jobs))
KINDS = ["modelopt-fp8", "modelopt-fp8-block", "compressed-nvfp4", "compressed-mixed"]
KINDS += (FOUR_BITS := ["awq-int4", "gptq-int4", "compressed-mxfp4"])
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SAVED = {
    "tied, with both": ("qwen3", lambda own: own.update({HEAD: own[EMBEDDING].clone()})),
    "tied, with another head": ("qwen3", lambda own: own.update({HEAD: own[EMBEDDING].flip(0)})),
    "tied, with only the head": ("qwen3", lambda own: own.update({HEAD: own.pop(EMBEDDING)})),
    "with a buffer": ("qwen2", lambda own: own.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})),
    "without a head": ("qwen2", lambda own: own.pop(HEAD)),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def jobs(models, tmp_path_factory):
    jobs = {name: make() for name, make in native_jobs(models, "float32").items()}
    jobs |= {f"layers: {name}": make() for name, (make, _) in layer_jobs(models, "float32").items()}
    for kind in KINDS:
        jobs[kind] = job(producers.written(tmp_path_factory.getbasetemp(), kind)[0], "bfloat16")
    unusual = write_tiny(models.root / "unusual", **CONFIGS["qwen3"])
    edit_tensors(
        unusual, lambda own: own.update({"model.layers.1.mlp.up_proj.bias": own["model.norm.weight"].repeat(2)})
    )
    dynamic = write_tiny(models.root / "dynamic", **CONFIGS["qwen3"])
    edit_json(dynamic / "config.json", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    for name, (config, edit) in SAVED.items():
        edit_tensors(folder := write_tiny(models.root / name, **CONFIGS[config]), edit)
        jobs[name] = job(folder, "float32")
    dropped = "model.layers.1.mlp.up_proj.weight"
    jobs |= exchanging(models)
    jobs |= {f"layers: {kind}": by_layers(jobs[kind]) for kind in ("modelopt-fp8", *FOUR_BITS)}
    misfit = write_tiny(models.root / "misfit", **CONFIGS["qwen3"])
    edit_tensors(misfit, lambda own: own[dropped][:, 9].zero_())
    lossless, untouched = jobs["lossless"], jobs["lossless"] | {"reload": None}
    for path, own in ("", lambda given: given), ("layers: ", by_layers):
        jobs[f"{path}misfit"] = own(lossless | {"reload": misfit})
        jobs[f"{path}misfit first"] = own(varied(lossless, model=misfit))
        jobs[f"{path}lossless, pushed"] = own(untouched | {"pushed": lossless["reload"]})
    jobs["lossless, dummy"] = varied(untouched, load_format="dummy") | {"pushed": misfit}
    jobs["lossless, off"] = untouched | {"switch": "force,-lossless"}
    return jobs | {
        "regex": job(models.get("llama"), "float32", FEW, regex="[a-f]{2}-[0-9]{2}"),
        "half pushed": jobs["qwen3"] | {"pushed": models.get("qwen3, retrained"), "dropped": dropped},
        "another format": jobs["reloaded"] | {"reload": models.get("qwen3")},
        "unusual": job(unusual, "float32"),
        "dynamic": job(dynamic, "float32"),
        "no norms": jobs["qwen3"] | {"switch": "force,-norms"},
    }


@pytest.fixture(scope="module")
def results(jobs, tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("results"), jobs)


@pytest.mark.parametrize("name", [*NATIVE, *KINDS])
def test_the_native_path(jobs, results, name):
    assert_native(results[name])
    assert_right(jobs[name], results[name])
    assert wootz.info("cpu")["build"] in results[name]["key"]


@pytest.mark.parametrize("name", list(SAVED)[:-1])
def test_checkpoints_as_they_are_saved(jobs, results, name):
    assert_native(results[name])
    assert_right(jobs[name], results[name])


def test_a_missing_head_is_refused(results):
    assert "the checkpoint lacks lm_head.weight" in results["without a head"]["error"]


def test_the_native_path_keeps_the_runners_fusions_and_one_copy_of_the_weights(jobs, results):
    calls = results["qwen3"]["calls"]
    assert (
        set(calls) == {"linear", "rope", "attention", "rms_norm", "sample"} and calls["rope"] == 2 * calls["rms_norm"]
    )
    for name in "nvfp4", "reloaded", "layers: nvfp4", "layers: reloaded":
        assert results[name]["bytes"] < 1.2 * wootz.load(jobs[name]["engine"]["model"], dtype="bfloat16").network.nbytes
        assert "packed weights cannot be saved" in results[name]["saving"]


@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_path(models, jobs, results, name):
    assert_right(jobs[f"layers: {name}"], result := results[f"layers: {name}"])
    assert taken_in(result) == set(layer_jobs(models, "float32")[name][1].split())


@pytest.mark.parametrize("kind", ["modelopt-fp8", *FOUR_BITS])
def test_the_layer_path_takes_the_producers_formats(jobs, results, kind):
    assert_right(jobs[f"layers: {kind}"], result := results[f"layers: {kind}"])
    assert "It leaves linear" not in result["log"][0]


@pytest.mark.parametrize("path", ["", "layers: "])
def test_lossless_weights_are_smaller_and_are_replaced_only_by_those_that_fit(jobs, results, path):
    plain = results["lossless, off"]["bytes"]
    assert results[f"{path}lossless"]["bytes"] < results[f"{path}misfit first"]["bytes"] < 0.9 * plain
    assert "too many outliers to replace a lossless one" in results[f"{path}misfit"]["error"]
    for name in "misfit first", "lossless, pushed":
        assert_right(jobs[path + name], results[path + name])


def test_weights_that_are_meant_to_be_rewritten_stay_plain(jobs, results):
    assert_right(jobs["lossless, dummy"], results["lossless, dummy"])
    assert results["lossless, dummy"]["bytes"] == results["lossless, off"]["bytes"]


@pytest.mark.parametrize("name", ["eagle3", "mtp"])
def test_a_draft_gets_the_states_that_vllms_own_model_would_give_it(results, name):
    assert results[name]["accepted"] == results[f"layers: {name}"]["accepted"]


@pytest.mark.parametrize("format", ["floats", "nvfp4", "fp8-block"])
@pytest.mark.parametrize(("layout", "op"), [("standard", "moe"), ("batched", "moe_batched")])
def test_experts_behind_an_exchange(jobs, results, layout, op, format):
    assert_right(jobs[f"{layout} {format}"], result := results[f"{layout} {format}"])
    assert result["calls"].keys() & {"moe", "moe_batched", "route"} == {op}


def test_structured_output(results):
    assert_native(results["regex"])
    assert all(re.fullmatch("[a-f]{2}-[0-9]{2}", text) for text in results["regex"]["texts"])


def test_an_update_that_cannot_be_applied_raises(results):
    assert "only some weights of model.layers.1 were updated" in results["half pushed"]["error"]
    assert "is not in the format that vLLM started with" in results["another format"]["error"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("unusual", "Wootz cannot read its weights: the checkpoint has model.layers.1.mlp.up_proj.bias"),
        ("dynamic", "its rope is dynamic"),
        ("no norms", "WOOTZ_VLLM has -norms. It leaves norms (9), because WOOTZ_VLLM has -norms"),
        ("layers: lora", "LoRA is on"),
        ("layers: gemma2", "Wootz has no model of type gemma2"),
    ],
)
def test_what_wootz_would_compute_otherwise_is_left_with_a_reason(results, name, reason):
    [line] = results[name]["log"]
    assert f"It leaves the model, because {reason}" in line and results[name]["tokens"]
