from dataclasses import replace
from typing import Any

from wootz.layers.attention import AttentionConfig
from wootz.layers.norms import NormConfig
from wootz.layers.transformer import ModelConfig
from wootz.layers.vocabulary import Scales
from wootz.models.llama import Llama


class Granite(Llama):
    """Its branches are multiplied by a number. Counting the hidden states in units of that saves doing so."""

    title, model_type, patchable = "Granite 3", "granite", False

    def __init__(self, config: Any, whole: Any) -> None:
        super().__init__(config, whole)
        self.unit = self.positive("residual_multiplier")
        self.norm = NormConfig(self.norm.eps / self.unit**2)

    def mixer(self, layer: int) -> AttentionConfig:
        return replace(super().mixer(layer), scale=self.number("attention_multiplier"))

    def model(self) -> ModelConfig:
        entering, logits = self.number("embedding_multiplier") / self.unit, 1 / self.positive("logits_scaling")
        return replace(super().model(), scales=Scales(entering=entering, unit=self.unit, logits=logits))
