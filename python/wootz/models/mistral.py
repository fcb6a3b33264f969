from functools import cached_property
from types import SimpleNamespace

from wootz.checkpoint.config import Fields
from wootz.checkpoint.rope import Rope
from wootz.layers.attention import AttentionConfig
from wootz.layers.moe import MoeConfig
from wootz.models.family import Family


class Mistral(Family):
    title, model_type, wrappers = "Mistral", "mistral", ("mistral3",)
    patchable = True

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(layer, window=self.windows[layer])


class Ministral3(Family):
    title, model_type, wrappers = "Ministral 3", "ministral3", ("mistral3",)

    @cached_property
    def q_rope(self) -> Rope:
        """Its queries grow with their position."""
        given = Fields(SimpleNamespace(**self.config.rope_parameters))
        growth = given.number("llama_4_scaling_beta"), given.size("original_max_position_embeddings")
        return self.rope(0, self.head_dim(0)).growing(*growth)

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(layer, window=self.window(), q_rope=self.q_rope)


class Mixtral(Family):
    title, model_type = "Mixtral", "mixtral"

    def mixer(self, layer: int) -> AttentionConfig:
        return self.gqa(layer, window=self.window())

    def mlp(self, layer: int) -> MoeConfig:
        return self.mixture("num_local_experts", "intermediate_size")
