from dataclasses import replace
from functools import cached_property

from wootz.layers.attention import AttentionConfig
from wootz.layers.block import LayerConfig
from wootz.layers.layer_inputs import InputGateConfig, LayerInputsConfig
from wootz.layers.mlp import MlpConfig
from wootz.layers.parallel import ParallelConfig
from wootz.layers.transformer import ModelConfig
from wootz.models.family import FULL
from wootz.models.gemma3 import Gemma


class Gemma4(Gemma):
    title, model_type, wrappers = "Gemma 4", "gemma4_text", ("gemma4",)
    per_layer_keys = frozenset({"head_dim", "num_key_value_heads"})

    @cached_property
    def sources(self) -> list[int | None]:
        """The last layers read the keys of the last of their type before them."""
        own = self.layers - self.size("num_kv_shared_layers", least=0, most=self.layers)
        last = {kind: layer for layer, kind in enumerate(self.types[:own])}
        self.expect(last.keys() == set(self.types), "num_kv_shared_layers", "an earlier layer of each type")
        return [None if layer < own else last[kind] for layer, kind in enumerate(self.types)]

    @cached_property
    def input_width(self) -> int:
        return self.size("hidden_size_per_layer_input", least=0)

    def mixer(self, layer: int) -> AttentionConfig:
        v_from_k = bool(self.config.attention_k_eq_v) and self.types[layer] == FULL
        return self.attention(
            layer, scale=1.0, v_norm=True, v_from_k=v_from_k, local_images=True, source=self.sources[layer]
        )

    def mlp(self, layer: int) -> MlpConfig | ParallelConfig:
        dense = self.gated_mlp()
        if self.config.use_double_wide_mlp and self.sources[layer] is not None:
            dense = replace(dense, width=2 * dense.width)
        if not self.config.enable_moe_block:
            return dense
        names = {"router": "router.proj", "routed": "experts", "expert_scales": "router.per_expert_scale"}
        return ParallelConfig(
            dense, self.mixture("num_experts", "moe_intermediate_size", "top_k_experts", **names), self.norm
        )

    def layer(self, index: int) -> LayerConfig:
        last = InputGateConfig(self.hidden, self.input_width, self.activation) if self.input_width else None
        return replace(super().layer(index), last=last, scale="layer_scalar")

    def model(self) -> ModelConfig:
        if not self.input_width:
            return super().model()
        tokens = self.size("vocab_size_per_layer_input")
        return replace(
            super().model(),
            layer_inputs=LayerInputsConfig(tokens, self.hidden, self.layers, self.input_width, self.norm),
        )
