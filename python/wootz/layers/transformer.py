"""A decoder of any family. Its config says what each layer is made of."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from wootz.checkpoint.leftovers import check_leftovers
from wootz.checkpoint.rope import Rope
from wootz.checkpoint.split import Split
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.hidden import Hidden
from wootz.layers.step import CacheSpec, Step
from wootz.layers.vocabulary import Vocabulary
from wootz.memory import require_memory
from wootz.ops.norm import Norm
from wootz.ranks.peers import Peers
from wootz.runtime import settings

T = TypeVar("T")


class Sublayer(Protocol):
    def add_to(self, hidden: Hidden, norm: Norm, step: Step, layer: int) -> None:
        """Reads the hidden states through `norm`, and adds its result to them."""


class SublayerConfig(Protocol):
    def name(self, reader: WeightReader, layer: str) -> Pending[Any]:
        """Its `Sublayer`, from the tensors whose names start with `layer`."""


class MixerConfig(SublayerConfig, Protocol):
    """Of the sublayer in which tokens see each other."""

    def cache(self, split: Split) -> CacheSpec: ...


@dataclass(frozen=True)
class LayerConfig:
    hidden: int
    eps: float
    mixer: MixerConfig
    mlp: SublayerConfig

    def name(self, reader: WeightReader, own: str) -> "Pending[Layer]":
        return assemble(
            functools.partial(Layer, self.eps),
            mixer_norm=reader.tensor(f"{own}.input_layernorm.weight", self.hidden),
            mixer=self.mixer.name(reader, own),
            mlp_norm=reader.tensor(f"{own}.post_attention_layernorm.weight", self.hidden),
            mlp=self.mlp.name(reader, own),
        )


@dataclass(frozen=True)
class Layer:
    eps: float
    mixer_norm: Tensor
    mixer: Sublayer
    mlp_norm: Tensor
    mlp: Sublayer

    def add_to(self, hidden: Hidden, step: Step, index: int) -> None:
        self.mixer.add_to(hidden, Norm(self.mixer_norm, self.eps), step, index)
        self.mlp.add_to(hidden, Norm(self.mlp_norm, self.eps), step, index)


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    eps: float
    rope: Rope
    max_context: int
    layers: Sequence[LayerConfig]
    predictor: LayerConfig | None  # For multi-token prediction, if the checkpoint may have one after the last layer.
    tied: bool
    dtype: torch.dtype | None
    weights: str  # Their file, or its index.
    original: Any = field(repr=False)  # transformers' config.
    interleaved: bool = False  # How stacks of experts lie, if the checkpoint has such.

    def cache_specs(self, split: Split, predicting: bool = False) -> list[CacheSpec]:
        """By layer. They need no weights, so an engine can ask before it has any."""
        layers = [*self.layers, self.predictor] if predicting and self.predictor else self.layers
        return [layer.mixer.cache(split) for layer in layers]


class Transformer:
    def __init__(
        self, config: ModelConfig, reader: WeightReader, progress: bool = False, peers: Peers | None = None
    ) -> None:
        """With `peers`, it is the share that `reader.split` names."""
        self.config, self.device, self.dtype = config, reader.device, reader.dtype
        self.cache_dtype = torch.float8_e4m3fn if reader.fp8_cache else self.dtype
        self.batch_invariant, self.split, self.peers = reader.batch_invariant, reader.split, peers

        layers = [layer.name(reader, f"model.layers.{index}") for index, layer in enumerate(config.layers)]
        vocabulary = Vocabulary.name(reader, config.vocabulary, config.hidden, config.tied, peers)
        norm = reader.tensor("model.norm.weight", config.hidden)
        reader.adapters.check_all_are_used()
        check_leftovers(reader.source.unused(), len(layers), config.predictor is not None)
        self.nbytes = sum(layer.nbytes for layer in layers) + vocabulary.nbytes + norm.nbytes
        require_memory("the model", self.nbytes, self.device)

        bar = tqdm(desc="Loading", total=self.nbytes, unit="B", unit_scale=True, leave=False, disable=not progress)
        with bar, self._settings():  # They decide which kernels are on, and so the precision of activations.

            def read(part: Pending[T]) -> T:
                weights = part.read()
                bar.update(part.nbytes)
                return weights

            # The layers first: packing one takes some room for a moment, and the embeddings take none.
            self.layers = [read(layer) for layer in layers]
            self.vocabulary, self.norm = read(vocabulary), read(norm)

    def _settings(self) -> contextlib.AbstractContextManager[None]:
        return settings(batch_invariant=True) if self.batch_invariant else contextlib.nullcontext()

    def hidden_states(self, tokens: Tensor, step: Step) -> Tensor:
        """Runs the layers, and writes the tokens' keys and values to the cache."""
        hidden = self.vocabulary.embed(tokens)
        with self._settings():
            for index, layer in enumerate(self.layers):
                layer.add_to(hidden, step, index)
            return hidden.settled()

    def logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        with self._settings():
            return self.vocabulary.logits(hidden, Norm(self.norm, self.config.eps), adapters)

    def wait(self, event: Any = None) -> None:
        """For a CUDA event, if there is one. On several ranks, it raises if what has run since may be wrong."""
        if self.peers:
            self.peers.wait(event)
        elif event:
            event.synchronize()
