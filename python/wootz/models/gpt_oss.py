from wootz.layers.attention import AttentionConfig
from wootz.layers.moe import MoeConfig
from wootz.models.family import Family
from wootz.ops.activation import ALPHA


class GptOss(Family):
    model_type, interleaved = "gpt_oss", True

    def mixer(self, layer: int) -> AttentionConfig:
        bias = bool(self.config.attention_bias)
        return self.gqa(window=self.windows[layer], qkv_bias=bias, out_bias=bias, sinks=True)

    def mlp(self, layer: int) -> MoeConfig:
        experts = self.size("num_local_experts", most=1024)
        width, top_k = self.size("intermediate_size"), self.size("num_experts_per_tok", most=experts)
        return MoeConfig(
            self.hidden, width, "swigluoai", experts, top_k, alpha=self.number("swiglu_alpha", ALPHA),
            limit=self.number("swiglu_limit", 7), router="router", linear_bias=True,
        )  # fmt: skip
