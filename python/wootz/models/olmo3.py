from wootz.layers.attention import AttentionConfig
from wootz.layers.block import Norms
from wootz.models.family import Family


class Olmo3(Family):
    title, model_type, rope_by_type = "OLMo 3", "olmo3", True
    norms = Norms(after="post_attention_layernorm"), Norms(after="post_feedforward_layernorm")

    def mixer(self, layer: int) -> AttentionConfig:
        bias = bool(self.config.attention_bias)
        return self.gqa(layer, window=self.windows[layer], qkv_bias=bias, out_bias=bias, qk_norm=True, spans_heads=True)
