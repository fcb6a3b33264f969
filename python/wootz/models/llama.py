from wootz.layers.attention import AttentionConfig
from wootz.layers.mlp import MlpConfig
from wootz.models.family import Family


class Llama(Family):
    model_type, patchable = "llama", True

    def mixer(self, layer: int) -> AttentionConfig:
        bias = bool(self.config.attention_bias)
        return self.gqa(qkv_bias=bias, out_bias=bias)

    def mlp(self, layer: int) -> MlpConfig:
        return self.gated_mlp(bool(self.config.mlp_bias))
