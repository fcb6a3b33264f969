from wootz.layers.attention import AttentionConfig
from wootz.layers.mlp import MlpConfig
from wootz.models.family import Family


class Phi3(Family):
    title, model_type, partial_rope = "Phi-3, Phi-4", "phi3", True

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(layer, window=self.window(), fused=True)

    def mlp(self, layer: int) -> MlpConfig:
        return self.gated_mlp(fused=True)
