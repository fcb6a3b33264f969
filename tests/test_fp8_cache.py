"""The runner with an FP8 cache."""

import json
import shutil

import pytest
import torch
import transformers

import wootz
from checkpoints import edit_json, edit_tensors, reference, write_tiny
from wootz import cli
from wootz.check import oracles

TOKENS = [(7 * i * i + 3) % 256 for i in range(90)]
SCALES = {"k": 0.02, "v": 0.004}  # Values saturate under the second, so a wrong scale shows.
SPELLINGS = {"modelopt": "{side}_proj.{side}_scale", "compressed-tensors": "{side}_scale", "legacy": "kv_scale"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


def with_tensors(source, folder, added):
    def add(tensors):
        for layer in range(2):
            tensors.update({f"model.layers.{layer}.self_attn.{name}": x.cpu().clone() for name, x in added.items()})

    with torch.device("cpu"):
        edit_tensors(shutil.copytree(source, folder), add)
    return folder


def rounded_cache_logits(folder, scales):
    """Those of transformers, if what it caches goes through FP8."""

    class Rounding(transformers.DynamicCache):
        def update(self, k, v, *args, **kwargs):
            k, v = (oracles.to_fp8(x / scales[side]).float() * scales[side] for side, x in (("k", k), ("v", v)))
            return super().update(k, v, *args, **kwargs)

    return reference(folder)(torch.tensor([TOKENS]), past_key_values=Rounding()).logits[0]


@pytest.mark.parametrize("spelling", [*SPELLINGS, None])
def test_follows_the_checkpoints_scales(device, tiny, tmp_path, spelling):
    scales = {None: {"k": 1.0, "v": 1.0}, "legacy": dict.fromkeys("kv", SCALES["v"])}.get(spelling, SCALES)
    added = {SPELLINGS[spelling].format(side=side): torch.tensor(scales[side]) for side in "kv"} if spelling else {}
    folder = with_tensors(tiny, tmp_path / "model", added)
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    expected, unrounded = (
        rounded_cache_logits(tiny, scales),
        wootz.load(folder, device=device, dtype=dtype).logits(TOKENS),
    )
    logits = wootz.load(folder, device=device, dtype=dtype, kv_cache="fp8").logits(TOKENS)
    # The dtype's own rounding flips a few codes, which is far less than the rounding of all of them.
    assert (logits - expected).norm() < (unrounded - expected).norm() / 2


@pytest.mark.graphs
def test_generates_from_the_command_line(device, tiny, capsys):
    arguments = ["generate", str(tiny), "Hello", "--raw", "--max-new-tokens", "6", "--device", str(device)]
    assert cli.main([*arguments, "--kv-cache", "fp8"]) == 0
    assert capsys.readouterr().out == wootz.load(tiny, device=device, kv_cache="fp8").generate("Hello", 6)[0] + "\n"


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ([0.0], "expected positive"),
        ([torch.nan], "expected positive"),
        ([1.0] * 3, "expected 1 value or 2"),
        ([1], "dtype"),
    ],
)
def test_a_bad_scale_is_named_if_it_is_needed(tiny, tmp_path, scale, message):
    folder = with_tensors(tiny, tmp_path / "model", {"k_scale": torch.tensor(scale)})
    wootz.load(folder, device="cpu")
    with pytest.raises(ValueError, match=f"self_attn.k_scale .*{message}"):
        wootz.load(folder, device="cpu", kv_cache="fp8")


def test_other_cache_formats_are_refused_by_name(tiny, tmp_path):
    with pytest.raises(ValueError, match="kv_cache is 'int8', expected one of auto, fp8"):
        wootz.load(tiny, kv_cache="int8")
    folder = shutil.copytree(tiny, tmp_path / "model")
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "int", "num_bits": 8}}
    edit_json(folder / "config.json", quantization_config=scheme)
    with pytest.raises(ValueError, match="type of kv_cache_scheme is 'int'"):
        wootz.load(folder, device="cpu", kv_cache="fp8")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"kv_cache_quant_algo": "NVFP4"}}))
    with pytest.raises(ValueError, match="kv_cache_quant_algo is 'NVFP4'"):
        wootz.load(folder, device="cpu", kv_cache="fp8")
