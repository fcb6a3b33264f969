from wootz.layers.attention import AttentionConfig
from wootz.models.deepseek_v3 import GroupedExperts


class Glm4Moe(GroupedExperts):
    title, model_type, partial_rope = "GLM-4.5 to 4.7", "glm4_moe", True

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(layer, qkv_bias=bool(self.config.attention_bias), qk_norm=bool(self.config.use_qk_norm))
