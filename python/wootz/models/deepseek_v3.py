from typing import ClassVar

from wootz.checkpoint.config import MOST_HEAD_DIM
from wootz.layers.block import MixerConfig
from wootz.layers.mla import MlaConfig
from wootz.layers.mlp import MlpConfig
from wootz.layers.moe import MoeConfig
from wootz.layers.transformer import PredictorConfig
from wootz.models.family import Family


class GroupedExperts(Family):
    """After some dense layers, a corrected router picks among groups of experts. A prediction layer may end it."""

    def mlp(self, layer: int) -> MlpConfig | MoeConfig:
        config, size = self.config, self.size
        if layer < min(size("first_k_dense_replace", least=0), self.layers):
            return self.gated_mlp()
        for name, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
            self.expect(getattr(config, name, only) == only, name, repr(only))
        experts, groups = size("n_routed_experts", most=1024), size("n_group", 1)
        self.expect(experts % groups == 0, "n_group", f"a divisor of {experts}")
        top_groups = size("topk_group", 1, most=groups)
        size("num_experts_per_tok", most=experts // groups * top_groups)
        return self.mixture(
            "n_routed_experts", "moe_intermediate_size", biased=True, scoring="sigmoid", groups=groups,
            shared_width=size("moe_intermediate_size") * size("n_shared_experts", least=0), top_groups=top_groups,
            renormalize=bool(config.norm_topk_prob), scale=self.number("routed_scaling_factor"),
        )  # fmt: skip

    def predictor(self) -> PredictorConfig | None:
        if not self.size("num_nextn_predict_layers", least=0):
            return None
        prefix = f"model.layers.{self.layers}."
        return PredictorConfig(self.layer(self.layers), prefix, "", "enorm", "hnorm", "eh_proj", "shared_head.norm")


class DeepseekV3(GroupedExperts):
    title, model_type, patchable = "DeepSeek V3 and R1", "deepseek_v3", True

    def mixer(self, layer: int) -> MixerConfig:
        config, size = self.config, self.size
        self.head_dim(layer)  # transformers sizes the rope by it.
        rope_dim = size("qk_rope_head_dim", most=MOST_HEAD_DIM)
        return MlaConfig(
            self.hidden, self.heads, q_rank=None if config.q_lora_rank is None else size("q_lora_rank"),
            kv_rank=size("kv_lora_rank"), key_dim=size("qk_nope_head_dim"), rope_dim=rope_dim,
            value_dim=size("v_head_dim"), rope=self.rope(layer, rope_dim), interleaved=bool(config.rope_interleave),
            bias=bool(config.attention_bias),
        )  # fmt: skip


class KimiK2(DeepseekV3):
    title, model_type, patchable = "Kimi K2 and K2.5", "kimi_k2", False
    config_type: ClassVar[str] = DeepseekV3.model_type
    wrappers = ("kimi_k25",)
