"""Quantised checkpoints in `from_pretrained`, against their dequantised twins."""

import json

import pytest
import torch
import transformers

import producers
from checkpoints import (
    GPT_OSS,
    QWEN3_MOE,
    edit_json,
    edit_tensors,
    reference,
    write_block_fp8,
    write_gpt_oss_mxfp4,
    write_int4,
    write_multimodal,
    write_nvfp4,
    write_tiny,
)
from families import CONFIGS, MULTIMODAL
from test_transformers import assert_matches, dtype_on, logits, no_gradients, tokens  # noqa: F401
from wootz.integrations.transformers import WootzConfig, report

CPU = torch.device("cpu")


def opened(folder, device=CPU, dtype=None, auto=transformers.AutoModelForCausalLM, activations="16bit"):
    with CPU:
        model, loading = auto.from_pretrained(
            folder, dtype=dtype or dtype_on(device), quantization_config=WootzConfig(activations), device_map=device,
            output_loading_info=True,
        )  # fmt: skip
    assert not any(loading.values())
    assert any(kind.startswith("Packed") for kind in report(model).taken.values())
    return model


def folders(tmp_path, write, **config):
    return write(write_tiny(tmp_path / "source", **config), tmp_path / "quantized", tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.parametrize("kind", producers.KINDS)
def test_every_producers_format(device, tmp_path_factory, kind):
    folder, plain = producers.written(tmp_path_factory.getbasetemp(), kind)
    assert_matches(opened(folder, device, torch.bfloat16), plain, logits)
    quantizer = opened(folder, device, activations="quantized").model.layers[0].mlp.down_proj.packed.quantizer
    assert getattr(quantizer, "format", None) == producers.KINDS[kind][2]


# Every token takes every expert, so that no tie in a router decides a test.
FAMILIES = {
    "mixtral": (write_int4, CONFIGS["mixtral"] | {"num_experts_per_tok": 4}),
    "qwen3_moe": (write_block_fp8, QWEN3_MOE | {"num_experts_per_tok": 8}),
    "phi3": (write_block_fp8, CONFIGS["phi3"]),
    "gemma3": (write_nvfp4, CONFIGS["gemma3_text"]),
    "qwen3_5": (write_block_fp8, CONFIGS["qwen3_5_text"]),
    "cohere": (write_nvfp4, {"model_type": "cohere"}),
    # Its code reads the weights of its projections, which are therefore dequantised.
    "mamba": (write_block_fp8, {"model_type": "mamba", "intermediate_size": 256}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(device, tmp_path, family):
    write, config = FAMILIES[family]
    folder, plain = folders(tmp_path, write, **config)
    assert_matches(opened(folder, device), plain, logits)


@pytest.mark.slow
def test_gpt_oss(device, tmp_path):
    pytest.importorskip("modelopt")
    folder, plain = folders(tmp_path, write_gpt_oss_mxfp4, **GPT_OSS | {"num_experts_per_tok": 6})
    assert_matches(model := opened(folder, device), plain, logits)
    expected = reference(plain, model.dtype).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0, check_device=False)


def test_the_model_within_a_checkpoint(tmp_path):
    folder, plain = folders(tmp_path, write_block_fp8, tie_word_embeddings=True)
    got = opened(folder, auto=transformers.AutoModel)(tokens()).last_hidden_state
    torch.testing.assert_close(got, reference(plain).model(tokens()).last_hidden_state)


def test_a_multimodal_checkpoint(tmp_path):
    source = write_multimodal(tmp_path / "source", "mistral3", *MULTIMODAL["mistral3"])
    folder, plain = write_block_fp8(source, tmp_path / "quantized", tmp_path / "plain", ["patch_merger"])
    assert_matches(opened(folder, auto=transformers.AutoModelForImageTextToText), plain, logits)


def test_a_quantised_router_is_dequantised(tmp_path):
    def quantize(tensors):
        tensors["model.layers.0.mlp.gate.weight"] = torch.ones(8, 128).tril().to(torch.float8_e4m3fn)
        tensors["model.layers.0.mlp.gate.weight_scale_inv"] = torch.full((1, 1), 0.25)

    edit_tensors(folder := folders(tmp_path, write_block_fp8, **QWEN3_MOE)[0], quantize)
    assert opened(folder).model.layers[0].mlp.gate.weight.equal(torch.ones(8, 128).tril() / 4)


def test_a_quantised_layer_that_has_no_place_is_refused(tmp_path):
    folder, _ = folders(tmp_path, write_block_fp8)
    edit_tensors(folder, lambda tensors: tensors.update({"model.norm.weight_scale_inv": torch.ones(1)}))
    with pytest.raises(ValueError, match=r"model\.norm is quantised, expected a linear layer"):
        opened(folder)


def test_a_scheme_that_wootz_lacks_is_refused_by_name(tmp_path):
    folder, _ = folders(tmp_path, write_block_fp8)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 3})
    with pytest.raises(ValueError, match="bits is 3, expected 4"):
        opened(folder)


def test_a_checkpoint_that_is_not_quantised_is_only_patched(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(write_tiny(tmp_path), quantization_config=WootzConfig())
    assert_matches(model, tmp_path, logits)


def test_saving_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not serializable"):
        opened(folders(tmp_path, write_block_fp8)[0]).save_pretrained(tmp_path / "saved")


def test_transformers_keeps_its_own_quantizers(tmp_path):
    stored = json.loads((folders(tmp_path, write_block_fp8)[0] / "config.json").read_text())["quantization_config"]
    chosen = transformers.quantizers.AutoHfQuantizer.merge_quantization_configs(stored, None)
    assert type(chosen) is transformers.FineGrainedFP8Config
