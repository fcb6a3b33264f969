"""A decoder of any supported family. Its config says which attention and which MLP each layer has."""

import functools
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from wootz.checkpoint.config import ModelConfig
from wootz.checkpoint.projection import Projection
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.memory import require_memory
from wootz.models.attention import Attention
from wootz.models.batch import Batch, PagedCache, Pass
from wootz.models.latent_attention import LatentAttention
from wootz.models.mlp import Mixture, Mlp
from wootz.models.rope_table import RopeTable
from wootz.ops.norm import Norm
from wootz.ops.packing import pack
from wootz.runtime import invariant_here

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

    def add_to(self, hidden: Tensor, caches: tuple[Tensor, ...], step: Pass) -> None:
        self.attention.add_to(hidden, caches, step)
        self.mlp.add_to(hidden, Norm(self.mlp_norm, self.eps), step.batch.adapters)


class Transformer:
    def __init__(self, config: ModelConfig, reader: WeightReader, progress: bool = False) -> None:
        self.config, self.device, self.dtype = config, reader.device, reader.dtype
        self.cache_dtype = torch.float8_e4m3fn if reader.fp8_cache else self.dtype
        self.rope_table, self.batch_invariant = RopeTable(config), reader.batch_invariant

        layers = [Layer.name(reader, config, index) for index in range(config.layers)]
        embedding = reader.tensor("model.embed_tokens.weight", config.vocabulary, config.hidden)
        norm = reader.tensor("model.norm.weight", config.hidden)
        head = None if config.tied else reader.projection({"lm_head": config.vocabulary}, config.hidden, quantize=False)
        reader.adapters.check_all_are_used()
        self.nbytes = sum(part.nbytes for part in (*layers, embedding, norm, head) if part)
        require_memory("the model", self.nbytes, self.device)

        with tqdm(
            desc="Loading", total=self.nbytes, unit="B", unit_scale=True, leave=False, disable=not progress
        ) as bar:

            def read(part: Pending[T]) -> T:
                weights = part.read()
                bar.update(part.nbytes)
                return weights

            # The layers first: packing one takes some room for a moment, and the embeddings take none.
            self.layers = [read(layer) for layer in layers]
            self.embedding, self.norm = read(embedding), read(norm)
            self.head = read(head) if head else Projection((pack(self.embedding),))

    def hidden_states(self, tokens: Tensor, batch: Batch, cache: PagedCache, cos_sin: Tensor) -> Tensor:
        """Runs the layers, and writes the tokens' keys and values to the cache."""
        hidden, step = self.embedding[tokens], Pass(batch, cos_sin)
        with invariant_here(self.batch_invariant):
            for index, layer in enumerate(self.layers):
                layer.add_to(hidden, cache.layers[index], step)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        with invariant_here(self.batch_invariant):
            return self.head(hidden, Norm(self.norm, self.config.eps), torch.float32)
