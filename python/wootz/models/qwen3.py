from functools import cached_property

from wootz.layers.attention import AttentionConfig
from wootz.layers.mlp import MlpConfig
from wootz.layers.moe import MoeConfig
from wootz.models.family import Family
from wootz.models.qwen2 import experts_or_dense


class Qwen3(Family):
    title, model_type, patchable = "Qwen3", "qwen3", True

    def mixer(self, layer: int) -> AttentionConfig:
        bias = bool(self.config.attention_bias)
        return self.gqa(layer, window=self.windows[layer], qkv_bias=bias, out_bias=bias, qk_norm=True)


class Qwen3Moe(Qwen3):
    title, model_type = "Qwen3-MoE", "qwen3_moe"

    @cached_property
    def windows(self) -> list[int | None]:
        return [self.window()] * self.layers

    def mlp(self, layer: int) -> MlpConfig | MoeConfig:
        return experts_or_dense(self, layer)
