"""The layers of one pipeline stage, as the module that vLLM's models have under the name `model`."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphWrapper, is_breakable_cudagraph_enabled
from vllm.compilation.counter import compilation_counter
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.model_executor.models.utils import PPMissingLayer, make_layers
from vllm.sequence import IntermediateTensors

from wootz.checkpoint.split import Split
from wootz.checkpoint.tensors import HeldTensors
from wootz.checkpoint.weights import WeightReader
from wootz.formats.schemes import read_scheme
from wootz.integrations.vllm.native.caches import cache_owner
from wootz.integrations.vllm.native.choice import Recipe
from wootz.integrations.vllm.native.step import RopeTable, VllmStep
from wootz.integrations.vllm.native.weights import StreamedLayer
from wootz.integrations.vllm.peers import tp_peers
from wootz.integrations.vllm.switch import Switch
from wootz.layers.block import together
from wootz.layers.hidden import Hidden
from wootz.layers.layer_inputs import LayerInputsConfig
from wootz.layers.vocabulary import scaled
from wootz.ops.norm import Norm
from wootz.runtime import resolve_device

Stream = Iterable[tuple[str, Tensor]]

STATES = "hidden_states"
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_OF_CACHE = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$")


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


class Decoder(nn.Module, EagleModelMixin):  # type: ignore[misc]
    aux_hidden_state_layers: tuple[int, ...]

    def __init__(self, recipe: Recipe, switch: Switch, config: Any, prefix: str) -> None:
        super().__init__()
        c, stage, ranks, compilation = recipe.config, get_pp_group(), get_tp_group(), config.compilation_config
        split = Split(ranks.rank_in_group, ranks.world_size, config.parallel_config.enable_expert_parallel)
        device, scheme = resolve_device(config.device_config.device_type), read_scheme(recipe.quantization)
        reader = WeightReader(
            HeldTensors(), device, recipe.dtype, recipe.quantize, scheme, split=split,
            lossless_from=switch.lossless_from,
        )  # fmt: skip
        self._config, self._about, self._specs = c, config.model_config, c.cache_specs(split)
        self._steps = "step" in switch.parts
        self.peers, self.owners, self.stage = tp_peers(config, switch), dict[int, Any](), dict[int, StreamedLayer]()

        def make_layer(prefix: str) -> StreamedLayer:
            layers, _, number = prefix.rpartition(".")
            own, index = c.layers[int(number)], int(number)
            self.stage[index] = layer = StreamedLayer(own, f"model.layers.{index}", reader, c.interleaved)
            self.owners[index] = cache_owner(own.mixer, split, config, layers, index)
            layer.self_attn = nn.ModuleDict({"attn": self.owners[index]})
            if getattr(self.owners[index], "has_sink", False):  # For when vLLM attends by itself.
                layer.self_attn.sinks = self.owners[index].impl.sinks
            return layer

        embeds = stage.is_first_rank or (stage.is_last_rank and c.tied)
        self.embed_tokens = VocabParallelEmbedding(c.vocabulary, c.hidden) if embeds else PPMissingLayer()
        self.layer_inputs = StreamedLayer(c.layer_inputs, "model.layer_inputs", reader) if c.layer_inputs else None
        self.start_layer, self.end_layer, self.layers = make_layers(len(c.layers), make_layer, f"{prefix}.layers")
        self.norm = nn.RMSNorm(c.hidden).requires_grad_(False) if stage.is_last_rank else PPMissingLayer()
        self.ropes = nn.ModuleList(RopeTable(rope, self._about, device) for rope in c.ropes)
        self.streamed = [*filter(None, [self.layer_inputs]), *self.stage.values()]
        compiles = compilation.mode == CompilationMode.VLLM_COMPILE and not is_breakable_cudagraph_enabled(compilation)
        self.run: Any = Piecewise(self._forward, config) if compiles else self._forward

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return scaled(self.embed_tokens(input_ids), self._config.scales.embedding)

    def get_per_layer_inputs(self, input_ids: Tensor) -> Any:
        return self.layer_inputs and self.layer_inputs.layer.look_up(input_ids)

    def forward(
        self, input_ids: Tensor | None, positions: Tensor, intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None, per_layer_inputs: Tensor | None = None,
    ) -> Any:  # fmt: skip
        return self.run(input_ids, positions, intermediate_tensors, inputs_embeds, per_layer_inputs)

    def _entering(self, tokens: Any, embedded: Tensor | None, looked_up: Tensor | None) -> Hidden:
        if embedded is None:
            states, looked_up = self.embed_input_ids(tokens), self.get_per_layer_inputs(tokens)
        else:
            states = embedded.clone()
        factor = self._config.scales.entering
        hidden = Hidden(states if factor == 1 else states.mul_(factor), self.peers)
        if self.layer_inputs:
            hidden.layer_inputs = self.layer_inputs.layer(states, looked_up)
        return hidden

    def _forward(self, tokens: Any, positions: Tensor, earlier: Any, *embeddings: Tensor | None) -> Any:
        c, wanted = self._config, self.aux_hidden_state_layers
        hidden = self._entering(tokens, *embeddings) if earlier is None else Hidden(earlier[STATES].clone(), self.peers)
        step = VllmStep(self.owners, self._specs, self.ropes, positions, self._about)
        for_drafts = [hidden.settled() * c.scales.unit] if 0 in wanted else []
        layers = {index: own.layer for index, own in self.stage.items()}
        with together(layers.values(), hidden, step) if self._steps and not wanted else contextlib.nullcontext():
            for index, layer in layers.items():
                layer.add_to(hidden, step, index)
                if index + 1 in wanted:
                    for_drafts.append(hidden.settled() * c.scales.unit)
            if isinstance(self.norm, PPMissingLayer):
                return IntermediateTensors({STATES: hidden.settled()})
            states = hidden.normalized(Norm(self.norm.weight, c.norm.eps, c.norm.offset))
        return (states, for_drafts) if for_drafts else states

    def take_weights(self, weights: Stream, loaded: set[str]) -> Iterator[tuple[str, Tensor]]:
        """Passes on the tensors of vLLM's own modules. A layer is tried whenever the stream leaves it."""
        current, predictor = None, self._config.predictor
        for name, tensor in weights:
            found, is_input = _IN_LAYER.match(name), name.startswith(LayerInputsConfig.MODULES)
            layer = self.stage.get(int(found[1])) if found else self.layer_inputs if is_input else None
            if current is not None and layer is not current:
                loaded.update(current.pack_if_whole())
            if (current := layer) is None:
                if not (
                    found or (predictor and name.startswith(predictor.prefix))
                ):  # Else another stage's or a draft's.
                    yield name, tensor
            elif not (found and _OF_CACHE.search(name)):
                current.offer(name, tensor)
                if name.endswith(".sinks"):
                    yield name, tensor
            elif hasattr(self.owners[int(found[1])], "k_scale"):
                yield name, tensor
        if current is not None:
            loaded.update(current.pack_if_whole())
        for layer in self.streamed:
            layer.keep()
