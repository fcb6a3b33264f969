"""One vLLM model for all families. The embedding and the head are vLLM's own modules, which its drafts borrow."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper, is_breakable_cudagraph_enabled
from vllm.compilation.counter import compilation_counter
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.interfaces import EagleModelMixin, SupportsEagle, SupportsEagle3, SupportsPP
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    make_empty_intermediate_tensors_factory,
    make_layers,
)
from vllm.sequence import IntermediateTensors

from wootz.checkpoint.split import Split
from wootz.checkpoint.tensors import HeldTensors
from wootz.checkpoint.weights import WeightReader
from wootz.formats.schemes import read_scheme
from wootz.integrations.vllm.native.choice import Recipe
from wootz.integrations.vllm.native.state import ModelState
from wootz.integrations.vllm.native.step import VllmStep, cache_owner
from wootz.integrations.vllm.native.weights import StreamedLayer
from wootz.integrations.vllm.peers import tp_peers
from wootz.integrations.vllm.switch import Switch
from wootz.layers.hidden import Hidden
from wootz.layers.vocabulary import EMBEDDING, HEAD
from wootz.ops.norm import Norm
from wootz.runtime import resolve_device

Stream = Iterable[tuple[str, Tensor]]

STATES = "hidden_states"
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_OF_CACHE = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$")


class Decoder(nn.Module, EagleModelMixin):  # type: ignore[misc]
    cos_sin: Tensor
    aux_hidden_state_layers: tuple[int, ...]

    def __init__(self, recipe: Recipe, switch: Switch, config: Any) -> None:
        super().__init__()
        c, stage, ranks = recipe.config, get_pp_group(), get_tp_group()
        split = Split(ranks.rank_in_group, ranks.world_size, config.parallel_config.enable_expert_parallel)
        device, scheme = resolve_device(config.device_config.device_type), read_scheme(recipe.quantization)
        reader = WeightReader(
            HeldTensors(),
            device,
            recipe.dtype,
            recipe.quantize,
            scheme,
            split=split,
            lossless_from=switch.lossless_from,
        )
        self.eps, self.specs, self.peers = c.eps, c.cache_specs(split), tp_peers(config, switch)
        self.owners: dict[int, Any] = {}
        self.stage: dict[int, StreamedLayer] = {}

        def make_layer(prefix: str) -> StreamedLayer:
            index = int(prefix.rpartition(".")[2])
            self.stage[index] = layer = StreamedLayer(c.layers[index], prefix, reader, c.interleaved)
            self.owners[index] = cache_owner(c.layers[index].mixer, split, config, f"{prefix}.self_attn.attn")
            layer.self_attn = nn.ModuleDict({"attn": self.owners[index]})
            if getattr(self.owners[index], "has_sink", False):  # For when vLLM attends by itself.
                layer.self_attn.sinks = self.owners[index].impl.sinks
            return layer

        embeds = stage.is_first_rank or (stage.is_last_rank and c.tied)
        self.embed_tokens = VocabParallelEmbedding(c.vocabulary, c.hidden) if embeds else PPMissingLayer()
        self.start_layer, self.end_layer, self.layers = make_layers(len(c.layers), make_layer, "model.layers")
        self.norm = nn.RMSNorm(c.hidden).requires_grad_(False) if stage.is_last_rank else PPMissingLayer()
        self.register_buffer("cos_sin", c.rope.table(config.model_config.max_model_len, device), persistent=False)

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, intermediate_tensors: Any, inputs_embeds: Tensor | None
    ) -> Any:
        given = inputs_embeds if intermediate_tensors is None else intermediate_tensors[STATES]
        states = self.embed_tokens(input_ids) if given is None else given.clone()
        hidden, step = (
            Hidden(states, self.peers),
            VllmStep(self.owners, self.specs, positions, self.cos_sin, states.dtype),
        )
        for_drafts = [states.clone()] if 0 in self.aux_hidden_state_layers else []
        for index, own in self.stage.items():
            own.layer.add_to(hidden, step, index)
            if index + 1 in self.aux_hidden_state_layers:
                for_drafts.append(hidden.settled().clone())
        if isinstance(self.norm, PPMissingLayer):
            return IntermediateTensors({STATES: hidden.settled()})
        states = hidden.normalized(Norm(self.norm.weight, self.eps))
        return (states, for_drafts) if for_drafts else states

    def take_weights(self, weights: Stream, loaded: set[str]) -> Iterator[tuple[str, Tensor]]:
        """Passes on the tensors of vLLM's own modules. A layer is tried whenever the stream leaves it."""
        current = None
        for name, tensor in weights:
            layer = self.stage.get(int(found[1])) if (found := _IN_LAYER.match(name)) else None
            if current is not None and layer is not current:
                loaded.update(current.pack_if_whole())
            if not found:
                yield name, tensor
            elif (current := layer) is None:  # It is of another stage, or of a draft.
                continue
            elif not _OF_CACHE.search(name):
                current.offer(name, tensor)
                if name.endswith(".sinks"):
                    yield name, tensor
            elif hasattr(self.owners[int(found[1])], "k_scale"):
                yield name, tensor
        if current is not None:
            loaded.update(current.pack_if_whole())
        for layer in self.stage.values():
            layer.keep()


class Piecewise(nn.Module, TorchCompileWithNoGuardsWrapper):  # type: ignore[misc]
    """Captures a model between its attention calls, with no compiler.

    vLLM's own switch for that would stop it compiling drafts too. So this stands where a compiled module would.
    """

    do_not_compile = False

    def __init__(self, run: Callable[..., Any], config: Any) -> None:
        super().__init__()
        self.graphs = BreakableCUDAGraphWrapper(run, config, CUDAGraphMode.PIECEWISE)
        compilation_counter.num_models_seen += 1

    def forward(self, *inputs: Any) -> Any:
        return self.graphs(*inputs)

    def cleanup(self) -> None:
        self.graphs.clear_graphs()


class WootzForCausalLM(nn.Module, SupportsPP, SupportsEagle, SupportsEagle3):  # type: ignore[misc]
    recipe: Recipe
    switch: Switch

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        c, compilation = self.recipe.config, vllm_config.compilation_config
        self.config, self.quant_config = vllm_config.model_config.hf_config, vllm_config.quant_config
        self.model = Decoder(self.recipe, self.switch, vllm_config)
        self.lm_head = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.lm_head = ParallelLMHead(c.vocabulary, c.hidden, quant_config=self.quant_config, prefix="lm_head")
            if c.tied:
                self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(c.vocabulary)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory([STATES], c.hidden)
        compiles = compilation.mode == CompilationMode.VLLM_COMPILE and not is_breakable_cudagraph_enabled(compilation)
        self.run: Any = Piecewise(self.model.forward, vllm_config) if compiles else self.model.forward
        self._may_be_tied = c.tied or vllm_config.model_config.word_embeddings_untied_by_checkpoint
        self._has_embedding = False
        self.unread = {EMBEDDING} if c.tied else {EMBEDDING, HEAD}  # vLLM would not miss these.
        self.remarks = self.model.peers.remark() if self.model.peers else ""

    @staticmethod
    def get_model_state_cls() -> type:
        return ModelState

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.model.embed_tokens(input_ids)

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:  # fmt: skip
        return self.run(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor, skip_gather: bool = False) -> Any:
        """It is all of a step that no graph replays, and so the place to find that something has gone wrong."""
        if self.model.peers:
            self.model.peers.check()
        if self.awaited:
            raise RuntimeError(f"only some weights of {self.awaited} were updated, and Wootz needs all of a layer's")
        return self.logits_processor(self.lm_head, hidden_states, skip_gather=skip_gather)

    def compute_logits_local(self, hidden_states: Tensor) -> Any:
        return self.compute_logits(hidden_states, skip_gather=True)

    def _with_embedding(self, weights: Stream) -> Iterator[tuple[str, Tensor]]:
        """A tied model may store only its head."""
        for name, tensor in weights:
            self._has_embedding |= name == EMBEDDING
            stands_in = name == HEAD and self._may_be_tied and not self._has_embedding and tensor.itemsize > 1
            for own in (name, EMBEDDING) if stands_in else (name,):
                self.unread.discard(own.removesuffix("_packed"))
                yield own, tensor

    def load_weights(self, weights: Stream) -> set[str]:
        loaded: set[str] = set()
        loaded |= AutoWeightsLoader(self).load_weights(self.model.take_weights(self._with_embedding(weights), loaded))
        self.process_weights_after_loading()
        return loaded

    def process_weights_after_loading(self) -> None:
        self.awaited = next((layer.name for layer in self.model.stage.values() if layer.awaited), None)


def create(recipe: Recipe, switch: Switch, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    """As a loader's `create_model`."""
    own = type(WootzForCausalLM.__name__, (WootzForCausalLM,), {"recipe": recipe, "switch": switch})
    return initialize_model(vllm_config, prefix=prefix, model_class=own, model_config=model_config)
