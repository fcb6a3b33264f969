from dataclasses import replace
from typing import Any

from wootz.layers.attention import AttentionConfig
from wootz.layers.block import Norms
from wootz.layers.transformer import ModelConfig
from wootz.layers.vocabulary import Scales
from wootz.models.family import Family


class Gemma(Family):
    """Each block has a norm on either side."""

    activation_key, rope_by_type = "hidden_activation", True
    norms = (
        Norms("input_layernorm", "post_attention_layernorm"),
        Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        Norms(after="post_per_layer_input_norm"),
    )

    def attention(self, layer: int, **options: Any) -> AttentionConfig:
        self.expect(getattr(self.config, "attn_logit_softcapping", None) is None, "attn_logit_softcapping", "null")
        bias = bool(self.config.attention_bias)
        return self.gqa(layer, window=self.windows[layer], qkv_bias=bias, out_bias=bias, qk_norm=True, **options)

    def model(self) -> ModelConfig:
        cap = None if self.config.final_logit_softcapping is None else self.positive("final_logit_softcapping")
        return replace(super().model(), scales=Scales(embedding=self.hidden**0.5, cap=cap))


class Gemma3(Gemma):
    title, model_type, wrappers, norm_offset = "Gemma 3", "gemma3_text", ("gemma3",), 1

    def mixer(self, layer: int) -> AttentionConfig:
        self.expect(not self.config.use_bidirectional_attention, "use_bidirectional_attention", "false")
        return self.attention(layer, scale=self.positive("query_pre_attn_scalar") ** -0.5)
