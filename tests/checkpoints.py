"""Writes checkpoints as transformers and ModelOpt do."""

import copy
import functools
import json
import os
import re
import shutil
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import wootz
from wootz.check import oracles

TINY = {
    "vocab_size": 260, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 512, "eos_token_id": 256, "bos_token_id": None,
}  # fmt: skip
FEW_TOKENS = {"vocab_size": 6, "eos_token_id": None}  # So that random drafts are often right.

QWEN3_MOE = {
    "model_type": "qwen3_moe", "head_dim": 64, "num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 8,
    "num_experts_per_tok": 3, "moe_intermediate_size": 128, "norm_topk_prob": True,
}  # fmt: skip
DEEPSEEK = {
    "model_type": "deepseek_v3", "num_key_value_heads": 4, "num_hidden_layers": 3, "first_k_dense_replace": 1,
    "n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "moe_intermediate_size": 128,
    "q_lora_rank": 96, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64,
        "mscale": 1.0, "mscale_all_dim": 1.0,
    },
}  # fmt: skip

GPT_OSS = {
    "model_type": "gpt_oss", "head_dim": 64, "hidden_size": 160, "intermediate_size": 224, "num_local_experts": 6,
    "num_experts_per_tok": 2, "sliding_window": 20, "max_position_embeddings": 2048,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "original_max_position_embeddings": 64,
        "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
    },
}  # fmt: skip


def write_tokenizer(folder, size=260):
    """A token for each byte, then the end token, then made-up words."""
    vocabulary = [
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
        "<end>",
        *(f"\u0120w{i}" for i in range(257, size)),
    ]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}:"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)


def _fill(model):
    """With values that are exact in both 16-bit dtypes."""
    for name, own in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("A_log"):
            own.uniform_(-6, -1)  # A head that forgets all is ill-conditioned wherever q is square to k.
        elif name.endswith("correction_bias"):
            own.normal_(0, 0.1)
        elif name.endswith("layer_scalar"):
            own.uniform_(0.5, 1.5)
        elif isinstance(own, torch.nn.Parameter):
            spread = 1 if name.endswith("sinks") else 0.5 if "conv1d" in name else 0.1 if own.shape[-1] < 256 else 0.03
            # transformers starts a norm's weight at 0 if it adds 1. Scores that are not scaled need short queries.
            mean = float(("norm" in name or name.endswith("scale")) and own.eq(1).all())
            own.normal_(mean, spread).mul_(1 / 8 if "q_norm" in name and "Gemma4" in type(model).__name__ else 1)
        else:
            continue
        own.copy_(own.bfloat16().half())
    return model


def known_as(model_type):
    """By transformers."""
    return "deepseek_v3" if model_type == "kimi_k2" else model_type


def write_tiny(folder, model_type="llama", shard="1GB", seed=1, **config):
    torch.manual_seed(seed)
    with torch.device("cpu"), torch.no_grad():
        whole = transformers.AutoConfig.for_model(known_as(model_type), **copy.deepcopy(TINY | config))
        _fill(transformers.AutoModelForCausalLM.from_config(whole)).save_pretrained(folder, max_shard_size=shard)
    edit_json(folder / "config.json", model_type=model_type)
    write_tokenizer(folder)
    return folder


def write_multimodal(folder, model_type, text, others):
    torch.manual_seed(1)
    with torch.device("cpu"), torch.no_grad():
        whole = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(others | {"text_config": TINY | text}))
        _fill(transformers.AutoModelForImageTextToText.from_config(whole)).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def write_seeing(folder, model_type, text, others, special, processor):
    """With a processor, and special tokens that follow the tokenizer's others."""
    write_multimodal(folder, model_type, text | {"vocab_size": TINY["vocab_size"] + len(special)}, others)
    named = {name: token for token, (name, _) in special.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named, pad_token="<end>")
    tokenizer.save_pretrained(folder)
    edit_json(
        folder / "config.json", **{key: tokenizer.convert_tokens_to_ids(own) for own, (_, key) in special.items()}
    )
    (folder / "processor_config.json").write_text(json.dumps(processor))

    def as_published(tensors):
        for name in list(tensors):
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)

    if model_type == "gemma3":  # vLLM cannot read its tower as transformers saves it.
        edit_tensors(folder, as_published)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_predicting(folder, **config):
    """The last of a DeepSeek's layers becomes the prediction layer."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
    folder, own = write_tiny(folder, **DEEPSEEK | rope | config), "model.layers.2"
    with torch.device("cpu"):
        parts = {f"{own}.{name}.weight": 1 + torch.randn(128) / 4 for name in ("enorm", "hnorm", "shared_head.norm")}
        parts[f"{own}.eh_proj.weight"] = torch.randn(128, 256) / 16

        def add(tensors):
            tensors.update({name: tensor.bfloat16().float() for name, tensor in parts.items()})
            for own_name, name in ("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head"):
                tensors[f"{own}.{own_name}.weight"] = tensors[f"{name}.weight"].clone()

        edit_tensors(folder, add)
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    return folder


def add_qwens_predictor(folder, layer, **config):
    """Its weights are those of a model of one layer that attends, which is written to `layer`. Gives the tensors."""
    alone = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": [], "seed": 2}
    tensors = load_file(write_tiny(layer, **config | alone) / "model.safetensors")
    with torch.device("cpu"):
        added = {f"mtp.pre_fc_norm_{own}.weight": torch.randn(128) / 4 for own in ("embedding", "hidden")}
        added["mtp.fc.weight"] = torch.randn(128, 256) / 16
    added = {name: own.bfloat16().float() for name, own in added.items()}
    added |= {f"mtp{name[5:]}": own for name, own in tensors.items() if re.match("model.(layers|norm)", name)}
    edit_tensors(folder, lambda own: own.update(added))
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return added


def declare_nvfp4(folder, ignored=()):
    scheme = {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "exclude_modules": ["lm_head", "*.mlp.gate", *ignored],
    }
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": scheme}))


def _write_quantized(source, folder, plain_folder, ignored, quantize):
    """`quantize(weight)` gives a layer's tensors and their values. `plain_folder` gets those, for transformers."""

    def convert(tensors, plain):
        for name in [name for name in tensors if re.search(r"(_proj\w*|\.w[123])\.weight$", name)]:
            if not any(part in name for part in (*ignored, "eh_proj")):
                layer, values = quantize(tensors.pop(name))
                stored = {"weight": values.float()} if plain else layer
                tensors.update({name.removesuffix("weight") + key: value for key, value in stored.items()})

    with torch.device("cpu"):
        for target in folder, plain_folder:
            edit_tensors(shutil.copytree(source, target), partial(convert, plain=target == plain_folder))
    return folder, plain_folder


def write_nvfp4(source, folder, plain_folder, ignored=()):
    """As ModelOpt would."""

    def quantize(weight):
        layer = oracles.quantize_nvfp4(weight)
        return layer | {"input_scale": torch.tensor(0.01)}, oracles.nvfp4_values(layer)

    folders = _write_quantized(source, folder, plain_folder, ignored, quantize)
    declare_nvfp4(folder, [f"*{part}*" for part in ignored])
    return folders


def write_block_fp8(source, folder, plain_folder, ignored=()):
    """As DeepSeek would."""

    def quantize(weight):
        scales = torch.nn.functional.max_pool2d(weight.float().abs()[None], 128, ceil_mode=True)[0] / 448
        codes = oracles.to_fp8(weight * oracles.fp8_values(torch.ones_like(weight), 1 / scales, 128, 128).float())
        return {"weight": codes, "weight_scale_inv": scales}, oracles.fp8_values(codes, scales, 128, 128)

    folders = _write_quantized(source, folder, plain_folder, ignored, quantize)
    names = load_file(folder / "model.safetensors")
    routers = [name.removesuffix(".weight") for name in names if name.endswith(".gate.weight")]
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=scheme | {"modules_to_not_convert": routers})
    return folders


def write_int4(source, folder, plain_folder, ignored=(), group=128):
    """Random codes in place of the weights, as compressed-tensors would store them."""

    def quantize(weight):
        torch.manual_seed(int(weight.abs().sum() * 1000))  # It is called once for each folder.
        layer, values = oracles.random_int4(*weight.shape, torch.bfloat16, group)
        return {name: own.contiguous() for name, own in layer.items()}, values

    folders = _write_quantized(source, folder, plain_folder, ignored, quantize)
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": False}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head", "re:.*\\.gate$"]}
    edit_json(
        folder / "config.json",
        quantization_config=scheme | {"config_groups": {"0": {"targets": ["Linear"], "weights": weights}}},
    )
    return folders


def write_gpt_oss_mxfp4(source, folder, plain_folder):
    """ModelOpt quantises the experts, as OpenAI lays them out. transformers dequantises them for `plain_folder`."""

    def convert(tensors):
        from modelopt.torch.quantization.qtensor import MXFP4QTensor

        for name in [name for name in tensors if name.endswith("_proj")]:
            rows = tensors.pop(name).mT.contiguous()
            codes, scales = MXFP4QTensor.quantize(rows, 32)
            tensors[f"{name}_blocks"] = codes._quantized_data.view(*rows.shape[:2], -1, 16)
            tensors[f"{name}_scales"] = scales.view(*rows.shape[:2], -1)

    with torch.device("cpu"):
        let_modelopt_import()
        edit_tensors(shutil.copytree(source, folder), convert)
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
        options = {"dtype": torch.bfloat16, "quantization_config": transformers.Mxfp4Config(dequantize=True)}
        values = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).state_dict()
        experts = {name: own.float().contiguous() for name, own in values.items() if name.endswith("_proj")}
        edit_tensors(shutil.copytree(source, plain_folder), lambda tensors: tensors.update(experts))
    return folder, plain_folder


def let_modelopt_import():
    if not hasattr(torch.jit, "script"):  # It still decorates a function with that.
        torch.jit.script = lambda function: function


def reference(folder, dtype=torch.float32):
    with torch.device("cpu"):
        stored = json.loads((Path(folder) / "config.json").read_text())
        auto = (
            transformers.AutoModelForImageTextToText if "text_config" in stored else transformers.AutoModelForCausalLM
        )
        renamed = (kind := known_as(stored["model_type"])) != stored["model_type"]
        config = transformers.AutoConfig.for_model(**stored | {"model_type": kind}) if renamed else None
        model = auto.from_pretrained(folder, dtype=dtype, config=config)
    return model.requires_grad_(False).to(torch.get_default_device())


def write_adapter(base, folder, **options):
    import peft

    torch.manual_seed(2)
    with torch.device("cpu"):
        peft.get_peft_model(reference(base), peft.LoraConfig(init_lora_weights=False, **options)).save_pretrained(
            folder
        )
    return folder


def assert_logits_match(model, folder, tokens):
    """In float32, to rounding. In 16 bits, as closely as transformers in that dtype matches itself in float32."""
    ids = torch.tensor([tokens])
    exact = reference(folder)(ids).logits[0]

    def error(logits):
        return float((logits.float() - exact).norm() / exact.norm())

    allowed = 1e-5 if model.dtype == torch.float32 else 1.25 * error(reference(folder, model.dtype)(ids).logits[0])
    assert error(model.logits(tokens)) <= allowed


def dtypes_on(device):
    return [torch.float32, torch.bfloat16] if device.type == "cpu" else [torch.float16, torch.bfloat16]


def errors_of(logits, exact):
    return (logits.float() - exact).norm(dim=1) / exact.norm(dim=1)


def assert_tokens_match(model, folder, tokens, logits_of=None, roundings=1):
    """As `assert_logits_match`, token by token.

    In 16 bits, rounding decides a router's near ties, which moves a few tokens far, so the others are compared.
    """
    ids = torch.tensor([tokens])
    twin = reference(folder, torch.float64)  # In float32 it can be further off than we may be.
    twin.set_experts_implementation("eager")
    exact = twin(ids).logits[0].float()
    errors = errors_of((logits_of or model.logits)(tokens), exact) / roundings**0.5
    if model.dtype == torch.float32:
        assert errors.max() <= 1e-5
    else:
        theirs = errors_of(reference(folder, model.dtype)(ids).logits[0], exact)
        assert errors.median() <= 1.25 * theirs.median()
        assert errors.quantile(0.75) <= 2 * theirs.quantile(0.75)


def tiny_by_kind(tmp_path_factory, options_of):
    """Gives a kind's folder, which is written when first asked for."""
    return functools.cache(lambda kind: write_tiny(tmp_path_factory.mktemp("tiny"), **options_of(kind)))


def trained_folder():
    """Of a model with real weights. WOOTZ_TEST_MODEL names another, for a machine without the hub."""
    return wootz.load(os.environ.get("WOOTZ_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"), device="cpu").folder
