from typing import Any

from wootz.layers.attention import AttentionConfig
from wootz.layers.mlp import MlpConfig
from wootz.layers.moe import MoeConfig
from wootz.models.family import Family


def experts_or_dense(family: Family, layer: int, **options: Any) -> MlpConfig | MoeConfig:
    config, step = family.config, family.size("decoder_sparse_step")
    if not family.size("num_experts", least=0) or (layer + 1) % step or layer in config.mlp_only_layers:
        return family.gated_mlp()
    return family.mixture("num_experts", "moe_intermediate_size", renormalize=bool(config.norm_topk_prob), **options)


def gated_shared_expert(family: Family) -> dict[str, Any]:
    width = family.size("shared_expert_intermediate_size")
    return {"shared_width": width, "shared": "mlp.shared_expert", "shared_gate": "mlp.shared_expert_gate"}


class Qwen2(Family):
    title, model_type, patchable = "Qwen2, Qwen2.5", "qwen2", True

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(layer, window=self.windows[layer], qkv_bias=True)


class Qwen2Moe(Family):
    title, model_type = "Qwen2-MoE", "qwen2_moe"

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(layer, window=self.windows[layer], qkv_bias=bool(self.config.qkv_bias))

    def mlp(self, layer: int) -> MlpConfig | MoeConfig:
        return experts_or_dense(self, layer, **gated_shared_expert(self))
