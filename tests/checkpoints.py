"""Writes checkpoints as transformers and ModelOpt do."""

import json
import shutil

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import oracles

TINY = {
    "vocab_size": 260, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 512, "eos_token_id": 256, "bos_token_id": None,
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


def write_tiny(folder, model_type="llama", shard="1GB", **config):
    """Its values are exact in both 16-bit dtypes."""
    torch.manual_seed(1)
    with torch.device("cpu"), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(model_type, **TINY | config)
        )
        for name, parameter in model.named_parameters():
            parameter.copy_(parameter.normal_("norm" in name, 0.1).bfloat16().half())
    model.save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def declare_nvfp4(folder, ignored=()):
    scheme = {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "exclude_modules": ["lm_head", *ignored],
    }
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": scheme}))


def write_nvfp4(source, folder, plain_folder, ignored=()):
    """The checkpoint in `source` as ModelOpt's NVFP4, and the same values as float32 for transformers."""

    def convert(tensors, stored):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            prefix = name.removesuffix("weight")
            if not any(part in name for part in ignored):
                layer = stored(oracles.quantize_nvfp4(tensors[name]))
                tensors.update({prefix + key: value for key, value in layer.items()})

    with torch.device("cpu"):
        shutil.copytree(source, folder), shutil.copytree(source, plain_folder)
        edit_tensors(
            folder, lambda tensors: convert(tensors, lambda layer: layer | {"input_scale": torch.tensor(0.01)})
        )
        edit_tensors(
            plain_folder,
            lambda tensors: convert(tensors, lambda layer: {"weight": oracles.nvfp4_values(layer).float()}),
        )
    declare_nvfp4(folder, [f"*{part}*" for part in ignored])
    return folder, plain_folder


def reference(folder, dtype=torch.float32):
    with torch.device("cpu"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model.requires_grad_(False).to(torch.get_default_device())


def assert_logits_match(model, folder, tokens):
    """In float32, to rounding. In 16 bits, as closely as transformers in that dtype matches itself in float32."""
    ids = torch.tensor([tokens])
    exact = reference(folder)(ids).logits[0]

    def error(logits):
        return float((logits.float() - exact).norm() / exact.norm())

    allowed = 1e-5 if model.dtype == torch.float32 else 1.25 * error(reference(folder, model.dtype)(ids).logits[0])
    assert error(model.logits(tokens)) <= allowed
