"""Quantised checkpoints from their real producers."""

import json
import shutil
from functools import partial

import pytest
import torch

import producers
import wootz
from checkpoints import QWEN3_MOE, assert_logits_match, edit_json, edit_tensors, reference, write_nvfp4, write_tiny
from producers import KINDS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return partial(producers.written, tmp_path_factory.getbasetemp())


def weights_of(model):
    for layer in model.network.layers:
        for projection in (layer.mixer.qkv, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down):
            yield torch.cat([weight.dequantize() for weight in projection.weights])


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_the_producers(device, written, kind):
    folder, plain = written(kind)
    ours, theirs = wootz.load(folder, device=device), wootz.load(plain, device="cpu", dtype=torch.float32)
    # compressed-tensors gives 4 bits back in 16, as auto-round does.
    rounding = 2**-8 if kind.startswith("compressed") and "fp8" not in kind else 2**-11 if "int4" in kind else 2**-21
    for own, expected in zip(weights_of(ours), weights_of(theirs), strict=True):
        torch.testing.assert_close(own.cpu(), expected, rtol=rounding, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_runs_in_every_precision(device, written, kind):
    (folder, plain), tokens = written(kind), list(range(40, 110))
    assert_logits_match(wootz.load(folder, device=device, dtype=torch.bfloat16, activations="16bit"), plain, tokens)

    model, exact = (
        wootz.load(folder, device=device, activations="quantized"),
        reference(plain)(torch.tensor([tokens])).logits[0],
    )
    assert getattr(model.network.layers[0].mlp.down.quantizer, "format", None) == KINDS[kind][2]
    # Eight quantisers, whose errors of at most half the format's step add up at random.
    step = 2**-1 if KINDS[kind][2] == "nvfp4" else 2**-3
    assert (model.logits(tokens) - exact).norm() / exact.norm() < 8**0.5 * step / 2

    native = "fp8" in str(KINDS[kind][2]) and "fp8_mma" in wootz.info(device)["features"]
    assert (wootz.load(folder, device=device).network.layers[0].mlp.down.quantizer is not None) == native


def edited(folder, tmp_path, edit):
    folder = shutil.copytree(folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit(config)
    (folder / "hf_quant_config.json").unlink(missing_ok=True)
    edit_json(folder / "config.json", quantization_config=config)
    return folder


def group_weights(**changes):
    return lambda config: config["config_groups"]["group_0"]["weights"].update(changes)


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("compressed-fp8", group_weights(type="int"), "type of weights is 'int'"),
        ("compressed-int4", group_weights(actorder="group"), "act-order may not permute groups, is 'group'"),
        ("compressed-int4", group_weights(group_size=16), "group_size is 16"),
        ("compressed-int4", group_weights(symmetric=False), "q_proj has no zero points"),
        (
            "compressed-int4",
            lambda config: config["config_groups"]["group_0"].update(input_activations={"num_bits": 8}),
            "input_activations of INT4",
        ),
        ("gptq-int4-zeros", lambda config: config.update(sym=True), "zero points are not all 8"),
        ("gptq-int4", lambda config: config.update(checkpoint_format="gptq_v2"), "zero points are not all 8"),
        ("gptq-int4", lambda config: config.update(bits=8), "bits is 8"),
        ("gptq-int4", lambda config: config.update(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        ("awq-int4", lambda config: config.update(version="gemv"), "version is 'gemv'"),
        ("compressed-fp8", group_weights(strategy="group"), "strategy of 8-bit weights is 'group'"),
        ("compressed-nvfp4", group_weights(group_size=32), "group_size is 32"),
        ("compressed-fp8-block", group_weights(block_structure=[64, 64]), r"block_structure is \[64, 64\]"),
        (
            "compressed-fp8",
            lambda config: config.update(transform_config={"config_groups": {"R1": {}}}),
            "transform_config",
        ),
        ("compressed-fp8", lambda config: config.update(config_groups=[1]), "malformed"),
        ("deepseek", lambda config: config.update(fmt="e5m2"), "fmt is 'e5m2'"),
        ("deepseek", lambda config: config.update(activation_scheme="static"), "q_proj.input_scale is missing"),
        ("modelopt-fp8", lambda config: config.update(quant_algo="MXFP8"), "quant_algo is 'MXFP8'"),
    ],
)
def test_other_schemes_are_refused_by_name(written, tmp_path, kind, edit, message):
    with pytest.raises(ValueError, match=message):
        wootz.load(edited(written(kind)[0], tmp_path, edit), device="cpu")


def test_gptq_as_its_other_writers_save_it(written, tmp_path):
    def logits(folder):
        return wootz.load(folder, device="cpu").logits([1, 2, 3])

    def as_v2(tensors):
        tensors.update({name: own + 0x11111111 for name, own in tensors.items() if name.endswith("qzeros")})

    def with_biases(value, tensors):
        scales = {name: own for name, own in tensors.items() if name.endswith(".scales")}
        tensors.update({name.replace("scales", "bias"): torch.full_like(own[0], value) for name, own in scales.items()})

    exact = logits(source := written("gptq-int4")[0])
    edit_tensors(second := edited(source, tmp_path / "v2", lambda own: own.update(checkpoint_format="gptq_v2")), as_v2)
    assert torch.equal(logits(second), exact)

    old = shutil.copytree(source, tmp_path / "old")
    edit_json(old / "config.json", quantization_config=None)
    (old / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "desc_act": False, "sym": True}))
    edit_tensors(old, partial(with_biases, 0))
    assert torch.equal(logits(old), exact)
    edit_tensors(old, partial(with_biases, 1))
    with pytest.raises(ValueError, match=r"bias, .* has no use for"):
        logits(old)

    order = {"model.layers.1.mlp.up_proj.g_idx": torch.arange(256).int() % 4}
    edit_tensors(second, lambda tensors: tensors.update(order))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj: g_idx permutes the groups, and act-order"):
        logits(second)


def test_options_of_schemes(written, tmp_path):
    def quantizers(kind, **changes):
        folder = edited(
            written(kind)[0], tmp_path / str(len([*tmp_path.iterdir()])), lambda config: config.update(changes)
        )
        layer = wootz.load(folder, device="cpu", activations="quantized").network.layers[0]
        return layer.mixer.out.quantizer, layer.mlp.down.quantizer

    assert quantizers("deepseek", scale_fmt="UE8M0")[0].power_of_two
    assert quantizers("modelopt-fp8-block", quant_algo="fp8_pb_wo") == (None, None)
    assert {own.format for own in quantizers("modelopt-fp8-block", quant_algo="FP8_BLOCK_SCALES")} == {"fp8-block"}
    layers = {"model.layers.0.mlp.down_proj": {"quant_algo": "FP8"}}
    out, down = quantizers("modelopt-fp8", quant_algo="MIXED_PRECISION", quantized_layers=layers)
    assert (out, down.format) == (None, "fp8-tensor")


@pytest.mark.parametrize("names", [["experts"], ["experts.gate_up_proj", "experts.down_proj"]], ids=len)
def test_mixed_precision_may_name_a_layers_experts_together(tmp_path, names):
    folder, _ = write_nvfp4(write_tiny(tmp_path / "tiny", **QWEN3_MOE), tmp_path / "nvfp4", tmp_path / "plain")
    entries = {f"model.layers.0.mlp.{name}": {"quant_algo": "NVFP4"} for name in names}
    edit_json(
        folder / "hf_quant_config.json", quantization={"quant_algo": "MIXED_PRECISION", "quantized_layers": entries}
    )
    first, _, last = wootz.load(folder, device="cpu", activations="quantized").network.layers
    assert (first.mlp.experts.quantizer.format, last.mlp.experts.quantizer) == ("nvfp4", None)
