"""Damaged and unusual checkpoints, and the command line."""

import json
import os
import shutil

import pytest
import torch

import wootz
from checkpoints import edit_json, edit_tensors, reference, write_nvfp4, write_tiny
from wootz import cli, memory


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    write_nvfp4(write_tiny(root / "whole"), root / "nvfp4", root / "plain")
    write_tiny(root / "sharded", shard="300KB")
    return root


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


def adding(name, tensor):
    return tensors(lambda stored: stored.update({name: tensor}))


def writing(name, text):
    return lambda folder: (folder / name).write_text(text)


def replacing(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new, 1), "utf-8")


def scheme(**fields):
    return lambda folder: edit_json(folder / "hf_quant_config.json", quantization=fields)


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


UP = "model.layers.1.mlp.up_proj"
DAMAGE = {
    "model type is 'gpt2'": ("whole", config(model_type="gpt2")),
    "model type is 'custom'": ("whole", config(model_type="custom", auto_map={"AutoConfig": "code.Config"})),
    "hidden_act is 'relu'": ("whole", config(hidden_act="relu")),
    "is_causal is False": ("whole", config(is_causal=False)),
    "per_layer_config sets rms_norm_eps": ("whole", config(per_layer_config={"1": {"rms_norm_eps": 0.1}})),
    "layer_types is ['chunked": ("whole", config(model_type="qwen3", layer_types=["chunked_attention"] * 2)),
    "sliding_window is None": ("whole", config(model_type="qwen3", layer_types=["sliding_attention"] * 2)),
    "transformers_weights is 'a.bin'": ("whole", config(transformers_weights="a.bin")),
    "names the shard '../a.safetensors'": ("whole", config(transformers_weights="../a.safetensors")),
    "key 'RMS_NORM_EPS', expected 'rms_norm_eps'": ("whole", replacing("config.json", "rms_norm_eps", "RMS_NORM_EPS")),
    "model type is 'Llama'": ("whole", config(model_type="Llama")),
    "partial_rotary_factor is 0.5": ("whole", config(partial_rotary_factor=0.5)),
    "rope parameters": ("whole", config(rope_parameters={"rope_type": "linear", "factor": 0.0})),
    "chat template failed: No users": ("whole", writing("chat_template.jinja", "{{ raise_exception('No users') }}")),
    "chat template failed: Unexpected end": ("whole", writing("chat_template.jinja", "{% for m in messages %}")),
    "Unexpected UTF-8 BOM": ("whole", replacing("tokenizer_config.json", "{", "\ufeff{")),
    "q_proj.bias, which": ("whole", adding("model.layers.0.self_attn.q_proj.bias", torch.ones(128))),
    "q_norm.weight, which": ("whole", adding("model.layers.1.self_attn.q_norm.weight", torch.ones(32))),
    "lm_head.bias, which": ("whole", adding("lm_head.bias", torch.ones(260))),
    "logits of prompt 0 hold NaN": ("whole", adding("model.norm.weight", torch.full((128,), torch.nan))),
    f"{UP}: weight_scale holds NaN": (
        "nvfp4",
        tensors(lambda t: t[f"{UP}.weight_scale"].view(torch.uint8)[5, 1].fill_(127)),
    ),
    f"{UP}: the global weight scale holds NaN": ("nvfp4", adding(f"{UP}.weight_scale_2", torch.tensor(torch.nan))),
    "quant_algo is missing": ("nvfp4", scheme(QUANT_ALGO="NVFP4")),
    "hidden_size": ("whole", config(hidden_size="wide")),
    "vocab_size is -5": ("whole", config(vocab_size=-5)),
    "no tensor model.layers.2.": ("whole", config(num_hidden_layers=1000)),
    "rope type is 'other'": ("whole", config(rope_parameters={"rope_type": "other", "factor": 2.0})),
    "method is 'hqq'": ("whole", config(quantization_config={"quant_method": "hqq"})),
    "config.json is missing": ("whole", lambda folder: (folder / "config.json").unlink()),
    "config.json is not valid JSON": ("whole", lambda folder: (folder / "config.json").write_text("{")),
    "has no tokenizer.json": ("whole", lambda folder: (folder / "tokenizer.json").unlink()),
    "cannot be read": ("whole", lambda folder: (folder / "tokenizer.json").write_text("[]")),
    "pickles are never loaded": ("whole", lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin")),
    f"{UP}.weight has shape [3, 4], expected [192, 128]": (
        "whole",
        tensors(lambda t: t.update({f"{UP}.weight": torch.ones(3, 4)})),
    ),
    f"{UP}.weight has dtype I8": (
        "whole",
        tensors(lambda t: t.update({f"{UP}.weight": torch.ones(192, 128).char()})),
    ),
    "no tensor lm_head.weight": ("whole", tensors(lambda t: t.pop("lm_head.weight"))),
    ".safetensors is missing": ("sharded", lambda folder: shard(folder).unlink()),
    ".safetensors is cut off": ("sharded", lambda folder: shard(folder).write_bytes(shard(folder).read_bytes()[:-9])),
    "expected a file beside it": (
        "sharded",
        lambda f: edit_json(f / "model.safetensors.index.json", weight_map={"a": "../b"}),
    ),
    "quant_algo is 'INT4_AWQ'": ("nvfp4", scheme(quant_algo="INT4_AWQ")),
    "expected one of weight_scale_2 or weight_global_scale": (
        "nvfp4",
        tensors(lambda t: t.pop(f"{UP}.weight_scale_2")),
    ),
    "has a pre_quant_scale": ("nvfp4", tensors(lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(128)}))),
}


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert cli.main([*map(str, arguments), "--device", "cpu"]) == 1
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    return err


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_gets_one_clear_line(originals, tmp_path, capsys, message):
    kind, damage = DAMAGE[message]
    damage(folder := shutil.copytree(originals / kind, tmp_path / "model"))
    assert message in refusal(capsys, "generate", folder, "Hello")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x" * 600, "--raw"], "the prompt has 600 tokens and the context is 512"),
        (["", "--raw"], "the prompt has no tokens"),
        (["Hi", "--quantize", "int3"], "quantize is 'int3'"),
        (["Hi", "--dtype", "int8"], "dtype is int8"),
        (["Hi", "--temperature", "-1"], "temperature is -1"),
        (["Hi", "--min-p", "2"], "min_p is 2"),
        (["Hi", "--repetition-penalty", "0"], "repetition_penalty is 0"),
        (["Hi", "--revision", "v2"], "expected none for the folder"),
        ([os.fsdecode("caf\xe9".encode("latin-1"))], "the prompt is not valid UTF-8, at character 4"),
        (["Hi", "--max-new-tokens", "-1"], "max_new_tokens is -1"),
    ],
)
def test_bad_arguments_get_one_clear_line(originals, capsys, arguments, message):
    assert message in refusal(capsys, "generate", originals / "whole", *arguments)


def test_other_refusals(tmp_path, capsys):
    assert "is not a folder" in refusal(capsys, "generate", tmp_path / "absent", "Hi")
    assert "needs a GPU" in refusal(capsys, "bench")
    assert "no row matches" in refusal(capsys, "bench", "nothing")


def test_a_model_that_does_not_fit(originals, capsys, monkeypatch):
    needed = sum(parameter.nbytes for parameter in reference(originals / "whole").parameters())
    monkeypatch.setattr(memory, "free_memory", lambda device: 1000)
    assert f"needs {needed:,} bytes on cpu, and 1,000 are free" in refusal(
        capsys, "generate", originals / "whole", "Hi"
    )


def test_page_cache_counts_as_free(tmp_path):
    (path := tmp_path / "meminfo").write_text(f"MemFree: {4 << 20} kB\nMemAvailable:   {100 << 20} kB\n")
    assert memory.available_host_memory(path) == 100 << 30


@pytest.mark.parametrize("method", ["modelopt", "modelopt_fp4", "ModelOpt"])
def test_a_schemes_spellings_load_alike(originals, tmp_path, method):
    folder = shutil.copytree(originals / "nvfp4", tmp_path / "model")
    (folder / "hf_quant_config.json").unlink()
    config(quantization_config={"quant_method": method, "quant_algo": "nvfp4"})(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(*(wootz.load(path, device="cpu").logits([1, 2, 3]) for path in (folder, originals / "nvfp4")))


@pytest.mark.graphs
def test_generate_prints_text_to_stdout_and_speed_to_stderr(originals, capsys, device):
    model = wootz.load(originals / "whole", device=device)
    for flags, prompt in (([], "[Hi]:"), (["--raw"], "Hi")):
        assert (
            cli.main(["generate", str(model.folder), "Hi", "--max-new-tokens", "9", "--device", str(device), *flags])
            == 0
        )
        out, err = capsys.readouterr()
        assert out == model.generate([prompt], 9)[0] + "\n"
        assert "tokens/s" in err


def test_info(capsys, device):
    assert cli.main(["info", "--json", "--device", str(device)]) == 0
    assert json.loads(capsys.readouterr().out)["ops"]["linear"][-1] == f"{device.type}_linear"
    assert cli.main(["info", "--device", str(device)]) == 0
    assert f"{device.type}_linear" in capsys.readouterr().out
