"""What families share. Each overrides the methods in which it differs."""

from functools import cached_property
from typing import Any, ClassVar

from wootz.checkpoint.config import MOST_HEAD_DIM, Fields
from wootz.checkpoint.rope import Rope, read_rope
from wootz.checkpoint.tensors import WEIGHTS
from wootz.formats.format import FLOATS
from wootz.layers.attention import AttentionConfig
from wootz.layers.block import LayerConfig, MixerConfig, Norms, SublayerConfig
from wootz.layers.mlp import MlpConfig
from wootz.layers.moe import MoeConfig
from wootz.layers.norms import NormConfig
from wootz.layers.transformer import ModelConfig, PredictorConfig

# From transformers' names to those of `linear` and `moe`.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh")

FULL, SLIDING = "full_attention", "sliding_attention"


class Family(Fields):
    """Reads transformers' config, and says what each layer is."""

    title: ClassVar[str]
    model_type: ClassVar[str]
    config_type: ClassVar[str | None] = None  # If transformers knows it only as another.
    wrappers: ClassVar[tuple[str, ...]] = ()  # The types of multimodal models that have it as their text model.

    patchable: ClassVar[bool] = False  # Whether `wootz.patch` knows its attention and masks in transformers.
    interleaved: ClassVar[bool] = False  # Whether its stacks of experts have gates and values in turn.

    activation_key: ClassVar[str] = "hidden_act"
    norm_offset: ClassVar[float] = 0
    norms: ClassVar[tuple[Norms, ...]] = Norms("input_layernorm"), Norms("post_attention_layernorm")
    layer_types: ClassVar[tuple[str, ...]] = FULL, SLIDING
    partial_rope: ClassVar[bool] = False
    rope_by_type: ClassVar[bool] = False  # Whether each type of layer has rope parameters of its own.
    per_layer_keys: ClassVar[frozenset[str]] = frozenset()  # Those that `per_layer_config` may set.

    def __init__(self, config: Any, whole: Any) -> None:
        """`whole` is that config, or the multimodal one around it."""
        super().__init__(config)
        self.whole, self._ropes = whole, dict[str | None, Rope]()
        activation = getattr(config, self.activation_key)
        self.expect(activation in _ACTIVATIONS, self.activation_key, f"one of {', '.join(_ACTIVATIONS)}")
        self.expect(bool(getattr(config, "is_causal", True)), "is_causal", "true")
        if others := set(getattr(config, "per_layer_attributes", None) or ()) - self.per_layer_keys:
            raise ValueError(f"per_layer_config sets {min(others)}, expected layers that are alike in that")
        self.activation, self.norm = _ACTIVATIONS[activation], NormConfig(self.number("rms_norm_eps"), self.norm_offset)
        self.hidden, self.heads = self.size("hidden_size"), self.size("num_attention_heads")
        self.layers = self.size("num_hidden_layers")
        self.size("max_position_embeddings")

    def mixer(self, layer: int) -> MixerConfig:
        raise NotImplementedError

    def mlp(self, layer: int) -> SublayerConfig:
        return self.gated_mlp()

    def layer(self, index: int) -> LayerConfig:
        return LayerConfig(self.hidden, self.norm, self.mixer(index), self.mlp(index), self.norms)

    def predictor(self) -> PredictorConfig | None:
        """The layer for multi-token prediction that its checkpoints may have."""
        return None

    def model(self) -> ModelConfig:
        config, whole = self.config, self.whole
        weights = getattr(whole, "transformers_weights", None) or WEIGHTS
        is_safetensors = isinstance(weights, str) and weights.removesuffix(".index.json").endswith(".safetensors")
        Fields(whole).expect(is_safetensors, "transformers_weights", "a safetensors file or its index")
        layers, dtype = [self.layer(index) for index in range(self.layers)], whole.dtype or config.dtype
        return ModelConfig(
            self.size("vocab_size"), self.hidden, self.norm, layers=layers, predictor=self.predictor(),
            max_context=max([config.max_position_embeddings, *(rope.context for rope in self._ropes.values())]),
            tied=bool(config.tie_word_embeddings or whole.tie_word_embeddings), weights=weights, original=whole,
            dtype=dtype if dtype in FLOATS else None, interleaved=self.interleaved,
        )  # fmt: skip

    # The parts from which those are made.

    def of_layer(self, layer: int) -> Fields:
        differs = self.per_layer_keys and getattr(self.config, "is_heterogeneous", False)
        return Fields(self.config.per_layer_config[layer]) if differs else self

    def head_dim(self, layer: int) -> int:
        return self.of_layer(layer).size("head_dim", self.hidden // self.heads, most=MOST_HEAD_DIM)

    def rope(self, layer: int, dim: int) -> Rope:
        if (kind := self.types[layer] if self.rope_by_type else None) not in self._ropes:
            self._ropes[kind] = read_rope(self.config, dim, self.partial_rope, kind)
        return self._ropes[kind]

    def gqa(self, layer: int, **options: Any) -> AttentionConfig:
        if self.heads % (kv_heads := self.of_layer(layer).size("num_key_value_heads", self.heads)):
            raise ValueError(f"{self.heads} attention heads cannot share {kv_heads} key-value heads")
        dim = self.head_dim(layer)
        usual = {"rope": self.rope(layer, dim), "scale": dim**-0.5}
        return AttentionConfig(self.hidden, self.heads, kv_heads, dim, self.norm, **usual | options)

    def gated_mlp(self, **options: Any) -> MlpConfig:
        return MlpConfig(self.hidden, self.size("intermediate_size"), self.activation, **options)

    def mixture(self, experts: str, width: str, top_k: str = "num_experts_per_tok", **options: Any) -> MoeConfig:
        """The first three are keys of the config."""
        count = self.size(experts, most=1024)
        return MoeConfig(self.hidden, self.size(width), self.activation, count, self.size(top_k, most=count), **options)

    def window(self) -> int | None:
        return None if self.config.sliding_window is None else self.size("sliding_window")

    @cached_property
    def types(self) -> list[str]:
        kinds = self.config.layer_types
        known = len(kinds) == self.layers and all(kind in self.layer_types for kind in kinds)
        self.expect(known, "layer_types", f"{' or '.join(map(repr, self.layer_types))} for each layer")
        return list(kinds)

    @cached_property
    def windows(self) -> list[int | None]:
        """Of each layer, by the config's `layer_types`."""
        if getattr(self.config, "layer_types", None) is None:
            return [self.window()] * self.layers
        return [self.size("sliding_window") if kind == SLIDING else None for kind in self.types]
