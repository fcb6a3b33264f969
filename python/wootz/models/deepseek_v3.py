from wootz.checkpoint.config import MOST_HEAD_DIM
from wootz.layers.mla import MlaConfig
from wootz.layers.mlp import MlpConfig
from wootz.layers.moe import MoeConfig
from wootz.models.family import Family


class DeepseekV3(Family):
    model_type, patchable = "deepseek_v3", True

    def rotary_dim(self) -> int:
        return self.size("qk_rope_head_dim", most=MOST_HEAD_DIM)

    def predicts(self) -> bool:
        return self.size("num_nextn_predict_layers", least=0) > 0

    def mixer(self, layer: int) -> MlaConfig:
        config, size = self.config, self.size
        return MlaConfig(
            self.hidden, self.heads, q_rank=None if config.q_lora_rank is None else size("q_lora_rank"),
            kv_rank=size("kv_lora_rank"), key_dim=size("qk_nope_head_dim"), rope_dim=self.rotary_dim(),
            value_dim=size("v_head_dim"), score_gain=self.rope.score_gain, interleaved=bool(config.rope_interleave),
            bias=bool(config.attention_bias),
        )  # fmt: skip

    def mlp(self, layer: int) -> MlpConfig | MoeConfig:
        config, size = self.config, self.size
        if layer < min(size("first_k_dense_replace", least=0), self.layers):
            return self.gated_mlp()
        for name, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1)):
            self.expect(getattr(config, name, only) == only, name, repr(only))
        experts, width, groups = size("n_routed_experts", most=1024), size("moe_intermediate_size"), size("n_group", 1)
        self.expect(experts % groups == 0, "n_group", f"a divisor of {experts}")
        top_groups = size("topk_group", 1, most=groups)
        top_k = size("num_experts_per_tok", most=experts // groups * top_groups)
        return MoeConfig(
            self.hidden, width, self.activation, experts, top_k, width * size("n_shared_experts", least=0), biased=True,
            scoring="sigmoid", groups=groups, top_groups=top_groups, renormalize=bool(config.norm_topk_prob),
            scale=self.number("routed_scaling_factor"),
        )  # fmt: skip
