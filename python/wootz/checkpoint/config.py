"""The parts of config.json that the runner needs. transformers supplies the defaults and reads old spellings."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from wootz.checkpoint.files import CheckpointError, read_json

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    rope: dict[str, Any]
    eps: float = 1e-5
    dtype: torch.dtype = torch.bfloat16
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: dict[int, int] = field(default_factory=dict)  # By layer, of those that slide.
    end_tokens: frozenset[int] = frozenset()


def _end_tokens(path: Path, value: Any) -> frozenset[int]:
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise CheckpointError(f"{path}: eos_token_id is {value!r}, expected a token id or a list of them")
    return frozenset(tokens)


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    stored = read_json(path)
    model_type = str(stored.pop("model_type", None)).lower()
    if model_type not in MODEL_TYPES:
        raise CheckpointError(f"{path}: the model type is {model_type!r}, expected one of {', '.join(MODEL_TYPES)}")
    try:
        config = AutoConfig.for_model(model_type, **{k: v for k, v in stored.items() if k != "quantization_config"})
    except Exception as error:  # Its validators raise types of their own.
        raise CheckpointError(f"{path}: {' '.join(str(error).split())}") from error

    def size(name: str, default: int = 0) -> int:
        value = default if getattr(config, name, None) is None else getattr(config, name)
        if not isinstance(value, int) or not 0 < value < 2**30:
            raise CheckpointError(f"{path}: {name} is {value!r}, expected a whole number from 1 to 2^30")
        return value

    if config.hidden_act not in ("silu", "swish"):
        raise CheckpointError(f"{path}: hidden_act is {config.hidden_act!r}, expected 'silu'")
    hidden, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    if heads % (kv_heads := size("num_key_value_heads", heads)):
        raise CheckpointError(f"{path}: {heads} attention heads cannot share {kv_heads} key-value heads")

    windows = {}
    if model_type != "llama" and getattr(config, "sliding_window", None):
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        windows = {layer: size("sliding_window") for layer, kind in enumerate(kinds) if kind == "sliding_attention"}

    end_tokens = _end_tokens(path, config.eos_token_id)
    if (generation := folder / "generation_config.json").exists():
        end_tokens = _end_tokens(generation, read_json(generation).get("eos_token_id")) or end_tokens

    biased = model_type in ("llama", "qwen3") and bool(config.attention_bias)
    return ModelConfig(
        vocabulary=size("vocab_size"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size("head_dim", hidden // heads),
        max_context=size("max_position_embeddings"),
        rope=dict(config.rope_parameters),
        eps=config.rms_norm_eps,
        dtype=config.dtype if config.dtype in (torch.float16, torch.float32) else torch.bfloat16,
        tied=bool(config.tie_word_embeddings),
        qkv_bias=biased or model_type == "qwen2",
        out_bias=biased,
        mlp_bias=model_type == "llama" and bool(config.mlp_bias),
        qk_norm=model_type == "qwen3",
        windows=windows,
        end_tokens=end_tokens,
    )
