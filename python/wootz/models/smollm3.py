from dataclasses import replace

from wootz.checkpoint.rope import NO_ROPE
from wootz.layers.attention import AttentionConfig
from wootz.models.llama import Llama


class Smollm3(Llama):
    title, model_type, patchable = "SmolLM3", "smollm3", False

    def mixer(self, layer: int) -> AttentionConfig:
        rotates = self.config.no_rope_layers  # Despite its name.
        self.expect(len(rotates) >= self.layers, "no_rope_layers", "0 or 1 for each layer")
        usual = super().mixer(layer)
        return replace(usual, window=self.windows[layer], rope=usual.rope if rotates[layer] else NO_ROPE)
