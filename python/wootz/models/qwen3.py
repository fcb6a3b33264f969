from functools import cached_property

from wootz.layers.attention import AttentionConfig
from wootz.layers.mlp import MlpConfig
from wootz.layers.moe import MoeConfig
from wootz.models.family import Family


class Qwen3(Family):
    model_type, patchable = "qwen3", True

    def mixer(self, layer: int) -> AttentionConfig:
        bias = bool(self.config.attention_bias)
        return self.gqa(window=self.windows[layer], qkv_bias=bias, out_bias=bias, qk_norm=True)


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"

    @cached_property
    def windows(self) -> list[int | None]:
        return [self.window()] * self.layers

    def mlp(self, layer: int) -> MlpConfig | MoeConfig:
        step, experts = self.size("decoder_sparse_step"), self.size("num_experts", least=0, most=1024)
        if not experts or (layer + 1) % step or layer in self.config.mlp_only_layers:
            return self.gated_mlp()
        width, top_k = self.size("moe_intermediate_size"), self.size("num_experts_per_tok", most=experts)
        return MoeConfig(
            self.hidden, width, self.activation, experts, top_k, renormalize=bool(self.config.norm_topk_prob)
        )
