"""Models of real shapes with random weights, from a checkpoint that is made up as it is read."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz.bench.case import random
from wootz.checkpoint.adapters import Lora
from wootz.checkpoint.weights import WeightReader
from wootz.formats.schemes import STATIC, WEIGHT_ONLY, Activations
from wootz.layers.attention import Attention, AttentionConfig
from wootz.layers.mla import MlaConfig
from wootz.layers.mlp import Mlp
from wootz.layers.moe import Moe, MoeConfig
from wootz.layers.predictor import Predictor
from wootz.layers.projection import Projection
from wootz.layers.transformer import ModelConfig, Transformer
from wootz.models import model_config
from wootz.runtime import resolve_device

# In a MoE model, what layers add is small beside the embedding. Otherwise all tokens would drift together, and choose
# the same experts.
BRANCH_SCALE = 0.05

FP8_SPREAD = 64  # Of the codes, so that the largest of a weight's are near 448.
FP8_INPUT_SCALE = 1 / 16

# From a linear layer's name, and whether it is in the prediction layer: "nvfp4", "fp8" with static scales, or None.
Stored = Callable[[str, bool], str | None]


def _weight_shapes(c: ModelConfig) -> dict[str, tuple[int, ...]]:
    """By a module's own name. Those of MLPs, and norms as wide as the model, are left out."""
    a, mlp, hidden = c.layers[-1].mixer, c.layers[-1].mlp, c.hidden
    rows = {"embed_tokens": c.vocabulary, "lm_head": c.vocabulary, "gate": getattr(mlp, "experts", 0)}
    shapes: dict[str, tuple[int, ...]] = {name: (n, hidden) for name, n in rows.items()}
    if isinstance(a, AttentionConfig):
        q, kv = a.heads * a.head_dim, a.kv_heads * a.head_dim
        shapes |= {"q_proj": (q, hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden), "o_proj": (hidden, q)}
        return shapes | {"q_norm": (a.head_dim,), "k_norm": (a.head_dim,)}
    assert isinstance(a, MlaConfig) and a.q_rank
    return shapes | {
        "q_a_proj": (a.q_rank, hidden), "q_a_layernorm": (a.q_rank,), "eh_proj": (hidden, 2 * hidden),
        "q_b_proj": (a.heads * (a.key_dim + a.rope_dim), a.q_rank), "o_proj": (hidden, a.heads * a.value_dim),
        "kv_a_proj_with_mqa": (a.kv_rank + a.rope_dim, hidden), "kv_a_layernorm": (a.kv_rank,),
        "kv_b_proj": (a.heads * (a.key_dim + a.value_dim), a.kv_rank),
    }  # fmt: skip


class RandomTensors:
    def __init__(self, config: ModelConfig, stored: Stored) -> None:
        self._config, self._stored, self._shapes = config, stored, _weight_shapes(config)

    def format_of(self, name: str) -> str | None:
        return self._stored(name, f".layers.{len(self._config.layers)}." in name) if "_proj" in name else None

    def scheme(self, layer: str) -> Activations:
        return STATIC if self.format_of(layer) == "fp8" else WEIGHT_ONLY

    def _shape(self, name: str) -> tuple[int, ...]:
        c = self._config
        width = c.original.moe_intermediate_size if "experts" in name else c.original.intermediate_size
        mlp = {"gate_proj": (width, c.hidden), "up_proj": (width, c.hidden), "down_proj": (c.hidden, width)}
        return (self._shapes | mlp).get(name.split(".")[-2], (c.hidden,))

    def _tensors(self, name: str) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """Of the module that would have this one."""
        shape, scale = self._shape(name), ((), torch.float32)
        (n, k), format = (shape[0], shape[-1]), self.format_of(name)
        if format == "nvfp4":
            groups = ((n, k // 16), torch.float8_e4m3fn)
            return {"weight": ((n, k // 2), torch.uint8), "weight_scale": groups, "weight_scale_2": scale}
        if format == "fp8":
            return {"weight": (shape, torch.float8_e4m3fn), "weight_scale": scale, "input_scale": scale}
        return {"weight": (shape, torch.bfloat16), "e_score_correction_bias": ((n,), torch.bfloat16)}

    def __contains__(self, name: str) -> bool:
        is_tied = self._config.tied and name.startswith("lm_head.")
        return not is_tied and name.rpartition(".")[2] in self._tensors(name)

    def skip(self, layers: Iterable[str]) -> None:
        pass

    def unused(self) -> list[str]:
        return []

    def peek(self, name: str) -> Tensor:
        shape, dtype = self._tensors(name)[name.rpartition(".")[2]]
        return torch.empty(shape, dtype=dtype, device="meta")

    def read(self, name: str) -> Tensor:
        tensor, role = torch.empty_like(self.peek(name), device="cuda"), name.rpartition(".")[2]
        adds = isinstance(self._config.layers[-1].mlp, MoeConfig) and ("o_proj" in name or "down_proj" in name)
        spread = 1 if "embed" in name else (BRANCH_SCALE if adds else 1) * self._shape(name)[-1] ** -0.5
        scalars = {"weight_scale": spread / FP8_SPREAD, "weight_scale_2": spread / 4, "input_scale": FP8_INPUT_SCALE}
        if tensor.dim() == 0:
            return tensor.fill_(scalars[role])
        if tensor.dim() == 1:
            return tensor.normal_(1, 0.1) if role == "weight" else tensor.normal_(0, 0.001)
        if tensor.dtype == torch.bfloat16:
            return tensor.normal_(0, spread)
        if tensor.dtype == torch.uint8:
            return tensor.random_(256)
        if role == "weight_scale":
            return tensor.view(torch.uint8).random_(48, 66).view(tensor.dtype)  # From 0.5 to about 2.
        return tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, FP8_SPREAD).clamp_(-448, 448))


def random_model(
    fields: dict[str, Any], stored: Stored = lambda *_: None, quantize: str | None = None
) -> tuple[Transformer, Predictor | None]:
    """Experts are slow to read one by one, so all but the first layer that has them are copies, with new routers."""
    config = model_config(fields)
    dense = sum(not isinstance(layer.mlp, MoeConfig) for layer in config.layers)
    first = dataclasses.replace(config, layers=config.layers[: dense + 1])
    tensors = RandomTensors(first, stored)
    reader = WeightReader(tensors, resolve_device("cuda"), torch.bfloat16, quantize, tensors.scheme)
    model = Transformer(first, reader)
    predictor, model.config = Predictor.read(model, reader), config
    while len(model.layers) < len(config.layers):
        model.layers.append(layer := copy.deepcopy(model.layers[-1]))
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
        model.layers[index] = dataclasses.replace(layer, mixer=own, mlp=mlp)
    return model
