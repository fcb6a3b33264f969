"""One vLLM model for all families. The embedding and the head are vLLM's own modules, which its drafts borrow."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.interfaces import SupportsEagle, SupportsEagle3, SupportsMRoPE, SupportsPP
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    make_empty_intermediate_tensors_factory,
    maybe_prefix,
)

from wootz.formats.spellings import canonical
from wootz.integrations.vllm.native.choice import Recipe
from wootz.integrations.vllm.native.decoder import STATES, Decoder, Stream
from wootz.integrations.vllm.native.model_state import HybridModelState, ModelState
from wootz.integrations.vllm.native.multimodal import around
from wootz.integrations.vllm.switch import Switch
from wootz.layers.vocabulary import EMBEDDING, HEAD


class WootzForCausalLM(nn.Module, SupportsPP, SupportsEagle, SupportsEagle3, SupportsMRoPE):  # type: ignore[misc]
    recipe: Recipe
    switch: Switch

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        c, about = self.recipe.config, vllm_config.model_config
        self.config, self.quant_config = about.hf_text_config, vllm_config.quant_config
        self.model = Decoder(self.recipe, self.switch, vllm_config, maybe_prefix(prefix, "model"))
        self.lm_head = PPMissingLayer()
        if get_pp_group().is_last_rank:
            name = maybe_prefix(prefix, "lm_head")
            self.lm_head = ParallelLMHead(c.vocabulary, c.hidden, quant_config=self.quant_config, prefix=name)
            if c.tied:
                self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(c.vocabulary, scale=c.scales.logits, soft_cap=c.scales.cap)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory([STATES], c.hidden)
        self._may_be_tied, self._is_hybrid = c.tied or about.word_embeddings_untied_by_checkpoint, about.is_hybrid
        self._has_embedding = False
        self.unread = {EMBEDDING} if c.tied else {EMBEDDING, HEAD}  # vLLM would not miss these.
        self.remarks = self.model.peers.remark() if self.model.peers else ""

    def get_model_state_cls(self) -> type:
        return HybridModelState if self._is_hybrid else ModelState

    @staticmethod
    def get_mamba_state_copy_funcs(kinds: Iterable[Any]) -> dict[Any, Any]:
        return dict.fromkeys(kinds, MambaStateCopyFuncCalculator.gated_delta_net_state_copy_func())

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: Any) -> tuple[Tensor, int]:
        """Text has the same position on every axis."""
        return torch.arange(len(input_tokens), device="cpu").expand(3, -1), 0

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_input_ids(input_ids)

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:  # fmt: skip
        return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor, skip_gather: bool = False) -> Any:
        """It is all of a step that no graph replays, and so the place to find that something has gone wrong."""
        if self.model.peers:
            self.model.peers.check()
        if self.awaited:
            raise RuntimeError(f"only some weights of {self.awaited} were updated, and Wootz needs all of a layer's")
        return self.logits_processor(self.lm_head, hidden_states, skip_gather=skip_gather)

    def compute_logits_local(self, hidden_states: Tensor) -> Any:
        return self.compute_logits(hidden_states, skip_gather=True)

    def _named(self, weights: Stream) -> Iterator[tuple[str, Tensor]]:
        """As Wootz knows them. A tied model may store only its head."""
        for stored, tensor in weights:
            self._has_embedding |= (name := canonical(stored)) == EMBEDDING
            stands_in = name == HEAD and self._may_be_tied and not self._has_embedding and tensor.itemsize > 1
            for own in (name, EMBEDDING) if stands_in else (name,):
                self.unread.discard(own.removesuffix("_packed"))
                yield own, tensor

    def load_weights(self, weights: Stream) -> set[str]:
        loaded: set[str] = set()
        loaded |= AutoWeightsLoader(self).load_weights(self.model.take_weights(self._named(weights), loaded))
        self.process_weights_after_loading()
        return loaded

    def process_weights_after_loading(self) -> None:
        self.awaited = next((layer.name for layer in self.model.streamed if layer.awaited), None)


def create(recipe: Recipe, switch: Switch, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    """As a loader's `create_model`."""
    own = type(WootzForCausalLM.__name__, (WootzForCausalLM,), {"recipe": recipe, "switch": switch})
    whole = around(own, get_model_cls(model_config)) if recipe.config.is_multimodal else own
    return initialize_model(vllm_config, prefix=prefix, model_class=whole, model_config=model_config)
