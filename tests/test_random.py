"""Checkpoints of random weights, which dummy loading, the trial of vLLM and the benchmarks use."""

import pytest
import torch
from safetensors.torch import save_file

import wootz
from wootz.formats.schemes import read_declarations
from wootz.models import FAMILIES, model_config
from wootz.models.random import RandomTensors, as_modelopt, random_checkpoint, write_config

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "pad_token_id": None}
SIZES |= {"tie_word_embeddings": False}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
EXPERTS = {
    "num_experts": 4,
    "n_routed_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
EXPERTS |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0}
EXPERTS |= {"shared_expert_intermediate_size": 128, "vocab_size_per_layer_input": 64}
SCHEMES = {
    None: None,
    "nvfp4": as_modelopt("NVFP4")["quantization_config"],
    "fp8-tensor": as_modelopt("FP8")["quantization_config"],
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32},
    "gptq": {"quant_method": "gptq", "bits": 4},
    "mxfp4": {"quant_method": "mxfp4"},
}


def random(config, scheme):
    return RandomTensors(model_config(config), read_declarations(scheme), torch.device("cpu"))


@pytest.mark.parametrize("format", SCHEMES)
@pytest.mark.parametrize("family", FAMILIES)
def test_they_open_as_their_config_says(tmp_path, family, format):
    config = SIZES | EXPERTS | {"model_type": family, "quantization_config": SCHEMES[format]}
    if "linear_attention" in FAMILIES[family].layer_types:
        config |= {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
        config |= {"linear_num_key_heads": 1, "linear_num_value_heads": 8}
    write_config(tmp_path, config)
    save_file(tensors := dict(random_checkpoint(config, torch.device("cpu"))), tmp_path / "model.safetensors")
    stored = {None: torch.bfloat16, "mxfp4": torch.bfloat16, "nvfp4": torch.uint8}.get(format, torch.float8_e4m3fn)
    name, stored = ("qweight", torch.int32) if format in ("awq", "gptq") else ("weight", stored)
    assert tensors[f"model.layers.0.self_attn.o_proj.{name}"].dtype == stored
    assert tensors["lm_head.weight"].dtype == torch.bfloat16
    assert 0.5 < wootz.load(tmp_path, device="cpu").logits([1, 2, 3, 4]).std() < 2


def test_a_tensor_is_the_same_in_any_order_and_like_ones_share_their_scale():
    config = SIZES | {"model_type": "llama"}
    streamed, asked = dict(iter(random(config, SCHEMES["nvfp4"]))), random(config, SCHEMES["nvfp4"])
    assert all(asked.read(name).float().equal(streamed[name].float()) for name in reversed(streamed))
    q, k = (f"model.layers.0.self_attn.{own}_proj" for own in "qk")
    assert not streamed[f"{q}.weight"].equal(streamed[f"{k}.weight"])
    config |= {"hidden_size": 512}  # So that each has a value at its bound.
    large = random(config, SCHEMES["nvfp4"])
    assert large.read(f"{q}.weight_scale_2") == large.read(f"{k}.weight_scale_2")


@pytest.mark.parametrize("ignored", ["model.layers.0.mlp.up_proj", "*.0.mlp.up_*", r"re:.*\.0\.mlp\.up"])
def test_an_ignored_layer_stays_floats(ignored):
    declared = read_declarations(SCHEMES["nvfp4"] | {"ignore": [ignored]})
    layers = ("0.mlp.up_proj", "0.mlp.down_proj", "10.mlp.up_proj")
    assert [declared(f"model.layers.{layer}").format for layer in layers] == [None, "nvfp4", "nvfp4"]
