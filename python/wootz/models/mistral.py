from wootz.layers.attention import AttentionConfig
from wootz.models.family import Family


class Mistral(Family):
    model_type, patchable, window_in_config = "mistral", True, True

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(window=self.windows[layer])
