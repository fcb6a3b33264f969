from wootz.layers.attention import AttentionConfig
from wootz.layers.mlp import MlpConfig
from wootz.models.family import Family


class Llama(Family):
    title, model_type, patchable = "Llama 2 and 3, SmolLM2", "llama", True

    def mixer(self, layer: int) -> AttentionConfig:
        bias = bool(self.config.attention_bias)
        return self.gqa(layer, qkv_bias=bias, out_bias=bias)

    def mlp(self, layer: int) -> MlpConfig:
        return self.gated_mlp(bias=bool(self.config.mlp_bias))
