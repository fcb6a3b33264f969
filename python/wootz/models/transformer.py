"""A decoder of any supported family. Its config says which attention and which MLP each layer has."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from wootz.checkpoint.config import ModelConfig
from wootz.checkpoint.leftovers import check_leftovers
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.memory import require_memory
from wootz.models.attention import Attention
from wootz.models.batch import Batch, PagedCache, Pass
from wootz.models.hidden import Hidden
from wootz.models.latent_attention import LatentAttention
from wootz.models.mlp import Mixture, Mlp
from wootz.models.vocabulary import Vocabulary
from wootz.ops.norm import Norm
from wootz.ranks.peers import Peers
from wootz.runtime import settings

T = TypeVar("T")


@dataclass(frozen=True)
class Layer:
    eps: float
    attention: Attention | LatentAttention
    mlp_norm: Tensor
    mlp: Mlp | Mixture

    @staticmethod
    def name(reader: WeightReader, c: ModelConfig, index: int) -> "Pending[Layer]":
        own, m = f"model.layers.{index}", c.mixture
        attention = LatentAttention.name(reader, c, c.latent, index) if c.latent else Attention.name(reader, c, index)
        mlp: Pending[Mlp] | Pending[Mixture]
        if m and index in m.layers and index not in m.dense_layers:
            mlp = Mixture.name(reader, c, m, f"{own}.mlp")
        else:
            mlp = Mlp.name(reader, c, f"{own}.mlp", c.intermediate)
        mlp_norm = reader.tensor(f"{own}.post_attention_layernorm.weight", c.hidden)
        return assemble(functools.partial(Layer, c.eps), attention=attention, mlp_norm=mlp_norm, mlp=mlp)

    def add_to(self, hidden: Hidden, caches: tuple[Tensor, ...], step: Pass) -> None:
        self.attention.add_to(hidden, caches, step)
        self.mlp.add_to(hidden, Norm(self.mlp_norm, self.eps), step.batch.adapters)


class Transformer:
    def __init__(
        self, config: ModelConfig, reader: WeightReader, progress: bool = False, peers: Peers | None = None
    ) -> None:
        """With `peers`, it is the share that `reader.split` names."""
        self.config, self.device, self.dtype = config, reader.device, reader.dtype
        self.cache_dtype = torch.float8_e4m3fn if reader.fp8_cache else self.dtype
        self.batch_invariant, self.peers = reader.batch_invariant, peers
        self.cache_config = replace(config, kv_heads=reader.split.heads(config.heads, config.kv_heads)[1].size)

        layers = [Layer.name(reader, config, index) for index in range(config.layers)]
        vocabulary = Vocabulary.name(reader, config, peers)
        norm = reader.tensor("model.norm.weight", config.hidden)
        reader.adapters.check_all_are_used()
        check_leftovers(reader.source.unused(), config)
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

    def hidden_states(self, tokens: Tensor, batch: Batch, cache: PagedCache, cos_sin: Tensor) -> Tensor:
        """Runs the layers, and writes the tokens' keys and values to the cache."""
        hidden, step = self.vocabulary.embed(tokens), Pass(batch, cos_sin)
        with self._settings():
            for index, layer in enumerate(self.layers):
                layer.add_to(hidden, cache.layers[index], step)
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
