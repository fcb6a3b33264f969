from typing import ClassVar

from wootz.checkpoint.rope import Rope
from wootz.layers.attention import AttentionConfig
from wootz.layers.block import SublayerConfig
from wootz.layers.delta import DeltaConfig
from wootz.layers.transformer import PredictorConfig
from wootz.models.family import FULL, Family
from wootz.models.qwen2 import experts_or_dense, gated_shared_expert

LINEAR = "linear_attention"
SECTIONS = [11, 11, 10]


class Hybrid(Family):
    """Most of its layers follow the delta rule, and the others gate their attention."""

    norm_offset, layer_types, partial_rope = 1, (FULL, LINEAR), True
    by_key_head: ClassVar[bool] = False

    def mixer(self, layer: int) -> AttentionConfig | DeltaConfig:
        size, bias = self.size, bool(self.config.attention_bias)
        if layer == self.layers or self.types[layer] == FULL:
            return self.gqa(layer, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
        self.expect(self.activation == "silu", "hidden_act", "'silu'")
        key_heads, value_heads = size("linear_num_key_heads"), size("linear_num_value_heads")
        self.expect(value_heads % key_heads == 0, "linear_num_value_heads", f"a multiple of {key_heads}")
        return DeltaConfig(
            self.hidden, key_heads, value_heads // key_heads, size("linear_key_head_dim", most=128),
            size("linear_value_head_dim", most=128), size("linear_conv_kernel_dim", most=4), self.norm.eps,
            self.by_key_head,
        )  # fmt: skip

    def rope(self, layer: int, dim: int) -> Rope:
        rope = super().rope(layer, dim)
        rope.sections = self.config.rope_parameters.get("mrope_section", SECTIONS)
        return rope

    def predictor(self) -> PredictorConfig:
        return PredictorConfig(
            self.layer(self.layers), "mtp.", "layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        )


class Qwen35(Hybrid):
    title, model_type, wrappers = "Qwen3.5", "qwen3_5_text", ("qwen3_5",)


class Qwen35Moe(Hybrid):
    title, model_type, wrappers = "Qwen3.5-MoE", "qwen3_5_moe_text", ("qwen3_5_moe",)

    def mlp(self, layer: int) -> SublayerConfig:
        return self.mixture("num_experts", "moe_intermediate_size", **gated_shared_expert(self))


class Qwen3Next(Hybrid):
    title, model_type, by_key_head = "Qwen3-Next", "qwen3_next", True

    def mlp(self, layer: int) -> SublayerConfig:
        return experts_or_dense(self, layer, **gated_shared_expert(self))
