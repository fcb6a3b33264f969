"""Quantised checkpoints written by the libraries that people make them with, whose dequantisers are the oracle.

Each writer takes a 16-bit checkpoint and a folder to write, and gives the quantised layers' weights in float32.
"""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from checkpoints import edit_json, edit_tensors, let_modelopt_import, reference, write_tiny

CALIBRATION = torch.arange(256).view(4, 64)


def stored_layers(folder):
    layers = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, role = name.rpartition(".")
        layers.setdefault(layer, {})[role] = tensor
    return {name: layer for name, layer in layers.items() if "weight_scale" in layer}


def modelopt(source, folder, recipe, edit=None):
    let_modelopt_import()
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

    model, config = reference(source, torch.bfloat16), getattr(mtq, recipe)
    mtq.quantize(model, edit(config) if edit else config, lambda model: model(CALIBRATION))
    export_hf_checkpoint(model, export_dir=folder)

    def dequantize(weight, weight_scale, weight_scale_2=None, **_):
        if weight_scale_2 is not None:
            stored = NVFP4QTensor((len(weight), 2 * weight.shape[1]), torch.float32, weight)
            return stored.dequantize(scale=weight_scale, double_scale=weight_scale_2, block_sizes={-1: 16})
        if weight.dtype == torch.uint8:
            stored = MXFP4QTensor(torch.Size((len(weight), 2 * weight.shape[1])), torch.float32, weight)
            return stored.dequantize(scale=weight_scale.view(-1, 1), block_sizes={-1: 32})
        stored = FP8QTensor(weight.shape, torch.float32, weight)
        if weight_scale.dim() == 4:
            return stored.dequantize(scale=weight_scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
        return stored.dequantize(scale=weight_scale.view(-1, 1))

    return {name: dequantize(**layer) for name, layer in stored_layers(folder).items()}


def _calibrate(module):
    """What llmcompressor's min-max observers do."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "tensor_group": (1, args.group_size),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    below, above = (
        torch.max_pool2d(own.float()[None], (rows, columns), ceil_mode=True)[0] for own in (-weight, weight)
    )
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(-below, above, args, global_scale)
    module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
    if not args.symmetric:
        module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))

    def observe(module, inputs):
        low, high = inputs[0].float().aminmax()
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data.copy_(generate_gparam(low, high))
        elif hasattr(module, "input_scale"):
            module.input_scale.data.copy_(calculate_qparams(low, high, module.quantization_scheme.input_activations)[0])

    module.register_forward_pre_hook(observe)
    module.quantization_enabled = False


def compressed_tensors(source, folder, targets, ignore=(), dtype=torch.float32, **weights):
    """`targets` maps each preset to the layers that take it, and `weights` changes how the first takes those."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    model = reference(source, dtype)
    groups = {f"group_{i}": preset_name_to_scheme(*entry) for i, entry in enumerate(targets.items())}
    groups["group_0"].weights = type(first := groups["group_0"].weights)(**first.model_dump() | weights)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore]))
    quantized = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    for module in quantized.values():
        _calibrate(module)
    model(CALIBRATION)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: module.weight.data.float() for name, module in quantized.items()}


def deepseek(source, folder, **options):
    """DeepSeek's layout is compressed-tensors' block FP8 under other names."""
    weights = compressed_tensors(source, folder, {"FP8_BLOCK": ["Linear"]})

    def rename(tensors):
        tensors.update({f"{name}.weight_scale_inv": tensors.pop(f"{name}.weight_scale") for name in weights})

    edit_tensors(folder, rename)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=scheme | options)
    return weights


def auto_round(source, folder, format, **options):
    """It rounds to nearest, and packs as AutoGPTQ and AutoAWQ do."""
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rounder = AutoRound(
        reference(source, torch.float16),
        tokenizer,
        scheme="W4A16",
        iters=0,
        disable_opt_rtn=True,
        amp=False,  # Or it would round through bfloat16 on CPUs that have that.
        device_map="cpu",
        **options,
    )
    model, layers = rounder.quantize()
    weights = {name: model.get_submodule(name).weight.data.float() for name in layers if name.endswith("_proj")}
    rounder.save_quantized(str(folder), format=format)
    return weights


ALL = ["Linear"]
MIXED = {
    "FP8_DYNAMIC": ["re:.*self_attn.*"],
    "NVFP4A16": ["re:.*(up|down)_proj", "model.layers.0.self_attn.k_proj"],
    "FP8": ALL,
}


def _by_modelopt(recipe):
    return partial(modelopt, recipe=recipe), "modelopt"


def _by_compressed(targets, ignore=(), **options):
    return partial(compressed_tensors, targets=targets, ignore=ignore, **options), "compressed_tensors"


def _by_auto_round(format, **options):
    return partial(auto_round, format=format, **options), "auto_round"


# The writer, its library, and the format of the first down projection's activations.
KINDS = {
    "modelopt-fp8": (*_by_modelopt("FP8_DEFAULT_CFG"), "fp8-tensor"),
    "modelopt-fp8-channel": (*_by_modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG"), "fp8"),
    "modelopt-fp8-block": (*_by_modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"), None),
    "modelopt-nvfp4": (*_by_modelopt("NVFP4_DEFAULT_CFG"), "nvfp4"),
    "modelopt-nvfp4-mlp": (*_by_modelopt("NVFP4_MLP_ONLY_CFG"), "nvfp4"),
    "modelopt-nvfp4a16": (*_by_modelopt("W4A16_NVFP4_CFG"), None),
    "compressed-fp8": (*_by_compressed({"FP8": ALL}), "fp8-tensor"),
    "compressed-fp8-dynamic": (*_by_compressed({"FP8_DYNAMIC": ALL}, ["re:.*[qkv]_proj"]), "fp8"),
    "compressed-fp8-block": (*_by_compressed({"FP8_BLOCK": ALL}), "fp8-block"),
    "compressed-nvfp4": (*_by_compressed({"NVFP4": ALL}), "nvfp4"),
    "compressed-nvfp4a16": (*_by_compressed({"NVFP4A16": ALL}), None),
    "compressed-mixed": (*_by_compressed(MIXED, ["model.layers.1.self_attn.v_proj"]), None),
    "deepseek": (deepseek, "compressed_tensors", "fp8-block"),
    "modelopt-mxfp4": (*_by_modelopt("MXFP4_MLP_WEIGHT_ONLY_CFG"), None),
    "compressed-mxfp4": (*_by_compressed({"MXFP4A16": ALL}), None),
    "compressed-int4": (*_by_compressed({"W4A16": ALL}, dtype=torch.bfloat16), None),
    "compressed-int4-zeros": (*_by_compressed({"W4A16_ASYM": ALL}, dtype=torch.float16, group_size=32), None),
    "compressed-int4-channel": (
        *_by_compressed({"W4A16": ALL}, dtype=torch.bfloat16, strategy="channel", group_size=None),
        None,
    ),
    "gptq-int4": (*_by_auto_round("auto_gptq", group_size=64), None),
    "gptq-int4-zeros": (*_by_auto_round("auto_gptq", group_size=-1, sym=False), None),
    "awq-int4": (*_by_auto_round("auto_awq", sym=False), None),
}


def written(root, kind):
    """A kind's checkpoint, and its dequantised twin. WOOTZ_TEST_FORMATS names a folder that keeps them."""
    kept = Path(os.environ.get("WOOTZ_TEST_FORMATS") or root / "formats")
    writer, library, _ = KINDS[kind]
    folder, plain = kept / kind, kept / f"{kind}-plain"
    if not plain.exists():
        pytest.importorskip(library)
        source = write_tiny(root / f"{kind}-source", hidden_size=256, intermediate_size=128)
        with torch.device("cpu"):
            weights = {f"{name}.weight": values.contiguous() for name, values in writer(source, folder).items()}
            edit_tensors(shutil.copytree(source, plain), lambda tensors: tensors.update(weights))
    return folder, plain
