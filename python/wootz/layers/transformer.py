"""A decoder of any family. Its config says what each layer is made of."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from wootz.checkpoint.leftovers import check_leftovers
from wootz.checkpoint.rope import Rope
from wootz.checkpoint.split import Split
from wootz.checkpoint.weights import Pending, WeightReader
from wootz.layers.block import LayerConfig, MixerConfig, together
from wootz.layers.layer_inputs import LayerInputsConfig
from wootz.layers.norms import NormConfig
from wootz.layers.step import CacheSpec, StateSpec, Step
from wootz.layers.vocabulary import Scales, Vocabulary
from wootz.memory import require_memory
from wootz.ranks.peers import Peers
from wootz.runtime import settings

T = TypeVar("T")


class PredictorConfig(NamedTuple):
    """A layer for multi-token prediction, and the names of its parts after `prefix`."""

    layer: LayerConfig
    prefix: str
    within: str  # The layer's own.
    token_norm: str
    state_norm: str
    join: str
    norm: str


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    norm: NormConfig
    max_context: int
    layers: Sequence[LayerConfig]
    predictor: PredictorConfig | None  # If the checkpoint may have one.
    tied: bool
    dtype: torch.dtype | None
    weights: str  # Their file, or its index.
    original: Any = field(repr=False)  # transformers' config, which may be a multimodal model's.
    interleaved: bool = False  # How stacks of experts lie, if the checkpoint has such.
    scales: Scales = field(default_factory=Scales)
    layer_inputs: LayerInputsConfig | None = None

    @property
    def is_multimodal(self) -> bool:
        return self.original.get_text_config() is not self.original

    def _mixers(self, predicting: bool) -> list[MixerConfig]:
        layers = [*self.layers, self.predictor.layer] if predicting and self.predictor else self.layers
        return [layer.mixer for layer in layers]

    def cache_specs(self, split: Split, predicting: bool = False) -> list[CacheSpec | StateSpec]:
        """By layer. They need no weights, so an engine can ask before it has any."""
        return [mixer.cache(split) for mixer in self._mixers(predicting)]

    @functools.cached_property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(rope for mixer in self._mixers(predicting=True) for rope in mixer.ropes))

    @property
    def rope_switch(self) -> float:
        """A text of more tokens is rotated otherwise from its start."""
        return min((rope.switch for rope in self.ropes), default=math.inf)


class Transformer:
    def __init__(
        self, config: ModelConfig, reader: WeightReader, progress: bool = False, peers: Peers | None = None
    ) -> None:
        """With `peers`, it is the share that `reader.split` names."""
        self.config, self.device, self.dtype = config, reader.device, reader.dtype
        self.cache_dtype = torch.float8_e4m3fn if reader.fp8_cache else self.dtype
        self.batch_invariant, self.split, self.peers = reader.batch_invariant, reader.split, peers

        layers = [layer.name(reader, f"model.layers.{index}") for index, layer in enumerate(config.layers)]
        vocabulary = Vocabulary.name(reader, config.vocabulary, config.hidden, config.tied, config.scales, peers)
        norm = config.norm.name(reader, "model.norm", config.hidden)
        inputs: Pending[Any] = config.layer_inputs.name(reader) if config.layer_inputs else Pending(0, lambda: None)
        reader.adapters.check_all_are_used()
        check_leftovers(
            reader.source.unused(), len(layers), config.predictor and config.predictor.prefix, config.is_multimodal
        )
        self.nbytes = sum(layer.nbytes for layer in layers) + vocabulary.nbytes + norm.nbytes + inputs.nbytes
        require_memory("the model", self.nbytes, self.device)

        bar = tqdm(desc="Loading", total=self.nbytes, unit="B", unit_scale=True, leave=False, disable=not progress)
        with bar, self._settings():  # They decide which kernels are on, and so the precision of activations.

            def read(part: Pending[T]) -> T:
                weights = part.read()
                bar.update(part.nbytes)
                return weights

            # The layers first: packing one takes some room for a moment, and the embeddings take none.
            self.layers = [read(layer) for layer in layers]
            self.vocabulary, self.norm, self.layer_inputs = read(vocabulary), read(norm), read(inputs)

    def _settings(self) -> contextlib.AbstractContextManager[None]:
        return settings(batch_invariant=True) if self.batch_invariant else contextlib.nullcontext()

    def hidden_states(self, tokens: Tensor, step: Step) -> Tensor:
        """Runs the layers, and writes the tokens' keys and values to the cache."""
        hidden = self.vocabulary.embed(tokens)
        with self._settings():
            if inputs := self.layer_inputs:
                hidden.layer_inputs = inputs(hidden.settled(), inputs.look_up(tokens))
            with together(self.layers, hidden, step):
                for index, layer in enumerate(self.layers):
                    layer.add_to(hidden, step, index)
                return hidden.settled()

    def logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        with self._settings():
            return self.vocabulary.logits(hidden, self.norm, adapters)

    def wait(self, event: Any = None) -> None:
        """For a CUDA event, if there is one. On several ranks, it raises if what has run since may be wrong."""
        if self.peers:
            self.peers.wait(event)
        elif event:
            event.synchronize()
