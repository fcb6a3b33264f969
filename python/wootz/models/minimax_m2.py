from wootz.layers.attention import AttentionConfig
from wootz.layers.moe import MoeConfig
from wootz.models.family import Family


class MinimaxM2(Family):
    title, model_type, partial_rope = "MiniMax M2", "minimax_m2", True

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(layer, qk_norm=True, spans_heads=True)

    def mlp(self, layer: int) -> MoeConfig:
        return self.mixture("num_local_experts", "intermediate_size", biased=True, scoring="sigmoid")
