from dataclasses import replace

from wootz.layers.attention import AttentionConfig
from wootz.layers.moe import MoeConfig
from wootz.models.family import Family
from wootz.ops.activation import ALPHA


class GptOss(Family):
    title, model_type, interleaved = "gpt-oss", "gpt_oss", True

    def mixer(self, layer: int) -> AttentionConfig:
        bias = bool(self.config.attention_bias)
        return self.gqa(layer, window=self.windows[layer], qkv_bias=bias, out_bias=bias, sinks=True)

    def mlp(self, layer: int) -> MoeConfig:
        usual = self.mixture("num_local_experts", "intermediate_size", router="mlp.router", linear_bias=True)
        alpha, limit = self.number("swiglu_alpha", ALPHA), self.number("swiglu_limit", 7)
        return replace(usual, activation="swigluoai", alpha=alpha, limit=limit)
