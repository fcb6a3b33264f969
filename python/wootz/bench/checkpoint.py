"""The runner's models in real shapes, with random weights."""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

import wootz
from wootz.bench.case import random
from wootz.checkpoint.adapters import Lora
from wootz.checkpoint.weights import WeightReader
from wootz.formats.schemes import Declared
from wootz.layers.attention import Attention
from wootz.layers.block import Layer
from wootz.layers.mlp import Mlp
from wootz.layers.moe import Moe, MoeConfig
from wootz.layers.predictor import Predictor
from wootz.layers.projection import Projection
from wootz.layers.transformer import Transformer
from wootz.models import model_config
from wootz.models.random import RandomTensors
from wootz.ops.packing import lossless_gains_from
from wootz.runtime import resolve_device

# From a linear layer's name, and whether it is in the prediction layer.
Stored = Callable[[str, bool], Declared]


def random_model(
    fields: dict[str, Any], stored: Stored = lambda *_: Declared(), quantize: str | None = None, lossless: bool = True
) -> tuple[Transformer, Predictor | None]:
    """Experts are slow to read one by one, so all but the first layer that has them are copies, with new routers."""
    config = model_config(fields)
    dense = sum(not isinstance(layer.mlp, MoeConfig) for layer in config.layers)
    first = dataclasses.replace(config, layers=config.layers[: dense + 1])
    if own := config.predictor:
        first = dataclasses.replace(first, predictor=own._replace(prefix=f"model.layers.{len(first.layers)}."))

    def declared(layer: str) -> Declared:
        return stored(layer, f".layers.{len(first.layers)}." in layer)

    tensors = RandomTensors(first, declared, device := resolve_device("cuda"))
    reader = WeightReader(
        tensors,
        device,
        torch.bfloat16,
        quantize,
        declared,
        lossless_from=lossless_gains_from(device, torch.bfloat16) if lossless else math.inf,
    )
    model = Transformer(first, reader)
    predictor, model.config = Predictor.read(model, reader), config
    while len(model.layers) < len(config.layers):
        model.layers.append(layer := copy.deepcopy(model.layers[-1], {id(own): own for own in config.ropes}))
        assert isinstance(layer.mlp, Moe)
        layer.mlp.router.weights[0].tensors[0].normal_(0, config.hidden**-0.5)
    wootz.fence(model.device)
    return model, predictor


def with_adapter(model: Transformer, rank: int = 16) -> Transformer:
    """Gives a dense model one on each of a layer's seven projections."""

    def adapted(projection: Projection, *widths: int) -> Projection:
        k = projection.weights[0].spec.k
        a_slices = tuple(random(1, rank, k, scale=k**-0.5) for _ in widths)
        return dataclasses.replace(
            projection, lora=Lora(a_slices, tuple(random(1, n, rank, scale=0.1) for n in widths))
        )

    for index, layer in enumerate(model.layers):
        own, mlp = layer.mixer, layer.mlp
        assert isinstance(own, Attention) and isinstance(mlp, Mlp)
        c, width = own.config, mlp.down.weights[0].spec.k
        qkv = adapted(own.qkv, *(heads * c.head_dim for heads in (c.heads, c.kv_heads, c.kv_heads)))
        own = dataclasses.replace(own, qkv=qkv, out=adapted(own.out, c.hidden))
        gate_up = adapted(mlp.gate_up, width, width)
        mlp = dataclasses.replace(mlp, gate_up=gate_up, down=adapted(mlp.down, c.hidden))
        first, second = layer.blocks
        model.layers[index] = Layer(
            (dataclasses.replace(first, sublayer=own), dataclasses.replace(second, sublayer=mlp))
        )
    return model
