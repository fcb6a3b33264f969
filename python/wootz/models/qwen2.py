from wootz.layers.attention import AttentionConfig
from wootz.models.family import Family


class Qwen2(Family):
    model_type, patchable = "qwen2", True

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(window=self.windows[layer], qkv_bias=True)
