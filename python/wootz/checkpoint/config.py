"""The parts of config.json that the runner needs. transformers supplies the defaults and reads old spellings."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoConfig

from wootz.checkpoint.files import CheckpointError, Repository, one_line, read_json
from wootz.checkpoint.rope import Rope, read_rope
from wootz.checkpoint.tensors import WEIGHTS

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")

# Far beyond any model's. These are what memory is taken for before a tensor's shape can contradict them.
MOST_LAYERS, MOST_HEAD_DIM = 4096, 4096
_UNUSED = ("quantization_config", "num_labels", "id2label", "label2id")

# From transformers' names to those of `linear` and `moe`.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh")


@dataclass(frozen=True)
class MixtureConfig:
    """The layers whose MLP is a mixture of experts. The last five fields are arguments of `wootz.route`."""

    layers: range
    experts: int
    width: int
    top_k: int
    dense_layers: frozenset[int] = frozenset()  # Exceptions.
    shared_width: int = 0
    biased: bool = False
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0


@dataclass(frozen=True)
class LatentConfig:
    """MLA. A key is `key_dim` values from the latent, and then `ModelConfig.head_dim` rotated ones."""

    q_rank: int | None
    kv_rank: int
    key_dim: int
    value_dim: int
    interleaved: bool = True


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
    rope: Rope
    eps: float = 1e-5
    activation: str = "silu"
    dtype: torch.dtype | None = None
    tied: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: dict[int, int] = field(default_factory=dict)  # By layer, of those that slide.
    mixture: MixtureConfig | None = None
    latent: LatentConfig | None = None
    predicts: bool = False  # Whether a layer for multi-token prediction may follow the last.
    weights: str = WEIGHTS  # Their file, or its index.
    original: Any = field(default=None, repr=False)  # transformers' config.


class _Fields:
    """A config whose values are checked as they are read."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def expect(self, holds: bool, name: str, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} is {getattr(self.config, name, None)!r}, expected {expected}")

    def size(self, name: str, default: int = 0, least: int = 1, most: int = 2**30) -> int:
        value = default if getattr(self.config, name, None) is None else getattr(self.config, name)
        self.expect(isinstance(value, int) and least <= value <= most, name, f"a whole number from {least} to {most:,}")
        return value

    def number(self, name: str) -> float:
        value = getattr(self.config, name, None)
        self.expect(isinstance(value, int | float) and 0 <= value < 2**30, name, "a number from 0 to 2^30")
        return float(value)  # type: ignore[arg-type]


def _qwen_mixture(fields: _Fields, layers: int) -> MixtureConfig | None:
    config, step = fields.config, fields.size("decoder_sparse_step")
    if not (experts := fields.size("num_experts", least=0, most=1024)):
        return None
    return MixtureConfig(
        layers=range(step - 1, layers, step),
        dense_layers=frozenset(config.mlp_only_layers),
        experts=experts,
        width=fields.size("moe_intermediate_size"),
        top_k=fields.size("num_experts_per_tok", most=experts),
        renormalize=bool(config.norm_topk_prob),
    )


def _deepseek_mixture(fields: _Fields, layers: int) -> MixtureConfig:
    config, size = fields.config, fields.size
    for name, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
        fields.expect(getattr(config, name, only) == only, name, repr(only))
    experts, width, groups = size("n_routed_experts", most=1024), size("moe_intermediate_size"), size("n_group", 1)
    fields.expect(experts % groups == 0, "n_group", f"a divisor of {experts}")
    top_groups = size("topk_group", 1, most=groups)
    return MixtureConfig(
        layers=range(min(size("first_k_dense_replace", least=0), layers), layers + 1),
        experts=experts,
        width=width,
        top_k=size("num_experts_per_tok", most=experts // groups * top_groups),
        shared_width=width * size("n_shared_experts", least=0),
        biased=True,
        scoring="sigmoid",
        groups=groups,
        top_groups=top_groups,
        renormalize=bool(config.norm_topk_prob),
        scale=fields.number("routed_scaling_factor"),
    )


def _latent(fields: _Fields) -> LatentConfig:
    config, size = fields.config, fields.size
    return LatentConfig(
        q_rank=None if config.q_lora_rank is None else size("q_lora_rank"),
        kv_rank=size("kv_lora_rank"),
        key_dim=size("qk_nope_head_dim"),
        value_dim=size("v_head_dim"),
        interleaved=bool(config.rope_interleave),
    )


def _windows(fields: _Fields, layers: int) -> dict[int, int]:
    config = fields.config
    if config.model_type in ("llama", "deepseek_v3"):
        return {}
    kinds = None if config.model_type == "qwen3_moe" else getattr(config, "layer_types", None)
    if kinds is None:
        kinds = ["full_attention" if config.sliding_window is None else "sliding_attention"] * layers
    known = len(kinds) == layers and all(kind in ("full_attention", "sliding_attention") for kind in kinds)
    fields.expect(known, "layer_types", "'full_attention' or 'sliding_attention' for each layer")
    return {layer: fields.size("sliding_window") for layer, kind in enumerate(kinds) if kind == "sliding_attention"}


def _transformers_config(stored: dict[str, Any], name: str) -> Any:
    given = {key: value for key, value in stored.items() if key not in _UNUSED} | {"name_or_path": name}
    if (model_type := given.pop("model_type", None)) not in MODEL_TYPES:
        raise ValueError(f"the model type is {model_type!r}, expected one of {', '.join(MODEL_TYPES)}")
    for key in {"dtype", "torch_dtype"} & {key for key, value in given.items() if isinstance(value, str)}:
        given[key] = given[key].lower().removeprefix("torch.")
    _Fields(SimpleNamespace(**given)).size("num_hidden_layers", 1, most=MOST_LAYERS)  # transformers lists them.
    try:
        config = AutoConfig.for_model(model_type, **given)
    except Exception as error:  # Its validators raise types of their own.
        raise ValueError(one_line(error)) from error

    # transformers would take a default in place of a key whose letters are in another case.
    known = {*vars(config), *(() if "rope_parameters" in stored else ("rope_theta", "rope_scaling"))}
    if miscased := [key for key in stored if key.lower() in known and key.lower() not in stored]:
        raise ValueError(f"there is a key {miscased[0]!r}, expected {miscased[0].lower()!r}")
    return config


def _model_config(config: Any) -> ModelConfig:
    fields, model_type = _Fields(config), config.model_type
    size, deepseek = fields.size, model_type == "deepseek_v3"
    fields.expect(config.hidden_act in _ACTIVATIONS, "hidden_act", f"one of {', '.join(_ACTIVATIONS)}")
    fields.expect(bool(getattr(config, "is_causal", True)), "is_causal", "true")
    if getattr(config, "is_heterogeneous", False):
        raise ValueError("per_layer_config is set, expected layers that are alike")
    weights = getattr(config, "transformers_weights", None) or WEIGHTS
    is_safetensors = isinstance(weights, str) and weights.removesuffix(".index.json").endswith(".safetensors")
    fields.expect(is_safetensors, "transformers_weights", "a safetensors file or its index")

    hidden, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    if heads % (kv_heads := 1 if deepseek else size("num_key_value_heads", heads)):
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    head_dim = size("head_dim", hidden // heads, most=MOST_HEAD_DIM)  # transformers sizes rope by it in every family.
    if deepseek:
        head_dim = size("qk_rope_head_dim", most=MOST_HEAD_DIM)
    size("max_position_embeddings")
    rope, max_context = read_rope(config, head_dim)

    biased = model_type not in ("mistral", "qwen2") and bool(config.attention_bias)
    read_mixture: Any = {"qwen3_moe": _qwen_mixture, "deepseek_v3": _deepseek_mixture}.get(model_type)
    return ModelConfig(
        vocabulary=size("vocab_size"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_context=max_context,
        rope=rope,
        eps=fields.number("rms_norm_eps"),
        activation=_ACTIVATIONS[config.hidden_act],
        dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16, torch.float32) else None,
        tied=bool(config.tie_word_embeddings),
        qkv_bias=biased or model_type == "qwen2",
        out_bias=biased,
        mlp_bias=model_type == "llama" and bool(config.mlp_bias),
        qk_norm=model_type in ("qwen3", "qwen3_moe"),
        windows=_windows(fields, layers),
        mixture=read_mixture(fields, layers) if read_mixture else None,
        latent=_latent(fields) if deepseek else None,
        predicts=deepseek and size("num_nextn_predict_layers", least=0) > 0,
        weights=weights,
        original=config,
    )


def read_config(repository: Repository) -> ModelConfig:
    stored = read_json(path := repository.file("config.json"))
    try:
        return _model_config(_transformers_config(stored, repository.name))
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from error
