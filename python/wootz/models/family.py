"""What families share. Each overrides the methods in which it differs."""

from functools import cached_property
from typing import Any, ClassVar

from wootz.checkpoint.config import MOST_HEAD_DIM, Fields
from wootz.checkpoint.rope import read_rope
from wootz.checkpoint.tensors import WEIGHTS
from wootz.formats.format import FLOATS
from wootz.layers.attention import AttentionConfig
from wootz.layers.mlp import MlpConfig
from wootz.layers.transformer import LayerConfig, MixerConfig, ModelConfig, SublayerConfig

# From transformers' names to those of `linear` and `moe`.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh")


class Family(Fields):
    """Reads transformers' config, and says what each layer is."""

    model_type: ClassVar[str]
    patchable: ClassVar[bool] = False  # Whether `wootz.patch` has all that its modules in transformers do.
    window_in_config: ClassVar[bool] = False  # Whether transformers' attention looks there, and not at itself.
    interleaved: ClassVar[bool] = False  # Whether its stacks of experts have gates and values in turn.

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.expect(config.hidden_act in _ACTIVATIONS, "hidden_act", f"one of {', '.join(_ACTIVATIONS)}")
        self.expect(bool(getattr(config, "is_causal", True)), "is_causal", "true")
        if getattr(config, "is_heterogeneous", False):
            raise ValueError("per_layer_config is set, expected layers that are alike")
        self.activation, self.eps = _ACTIVATIONS[config.hidden_act], self.number("rms_norm_eps")
        self.hidden, self.heads = self.size("hidden_size"), self.size("num_attention_heads")
        self.layers = self.size("num_hidden_layers")
        self.head_dim = self.size("head_dim", self.hidden // self.heads, most=MOST_HEAD_DIM)  # Rope is sized by it.
        self.size("max_position_embeddings")
        self.rope, self.max_context = read_rope(config, self.rotary_dim())

    def rotary_dim(self) -> int:
        return self.head_dim

    def mixer(self, layer: int) -> MixerConfig:
        raise NotImplementedError

    def mlp(self, layer: int) -> SublayerConfig:
        return self.gated_mlp()

    def predicts(self) -> bool:
        """Whether a layer for multi-token prediction may follow the last."""
        return False

    def gqa(self, **options: Any) -> AttentionConfig:
        if self.heads % (kv_heads := self.size("num_key_value_heads", self.heads)):
            raise ValueError(f"{self.heads} attention heads cannot share {kv_heads} key-value heads")
        return AttentionConfig(self.hidden, self.heads, kv_heads, self.head_dim, self.eps, **options)

    def gated_mlp(self, bias: bool = False) -> MlpConfig:
        return MlpConfig(self.hidden, self.size("intermediate_size"), self.activation, bias)

    def window(self) -> int | None:
        return None if self.config.sliding_window is None else self.size("sliding_window")

    @cached_property
    def windows(self) -> list[int | None]:
        """Of each layer, by the config's `layer_types`."""
        if (kinds := getattr(self.config, "layer_types", None)) is None:
            return [self.window()] * self.layers
        known = len(kinds) == self.layers and all(kind in ("full_attention", "sliding_attention") for kind in kinds)
        self.expect(known, "layer_types", "'full_attention' or 'sliding_attention' for each layer")
        return [self.size("sliding_window") if kind == "sliding_attention" else None for kind in kinds]

    def layer(self, index: int) -> LayerConfig:
        return LayerConfig(self.hidden, self.eps, self.mixer(index), self.mlp(index))

    def model(self) -> ModelConfig:
        config, weights = self.config, getattr(self.config, "transformers_weights", None) or WEIGHTS
        is_safetensors = isinstance(weights, str) and weights.removesuffix(".index.json").endswith(".safetensors")
        self.expect(is_safetensors, "transformers_weights", "a safetensors file or its index")
        return ModelConfig(
            self.size("vocab_size"), self.hidden, self.eps, self.rope, self.max_context,
            layers=[self.layer(index) for index in range(self.layers)],
            predictor=self.layer(self.layers) if self.predicts() else None, tied=bool(config.tie_word_embeddings),
            dtype=config.dtype if config.dtype in FLOATS else None, weights=weights, original=config,
            interleaved=self.interleaved,
        )  # fmt: skip
