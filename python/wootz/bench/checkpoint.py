"""Models of real shapes with random weights, from a checkpoint that is made up as it is read."""

import copy
import dataclasses
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

import wootz
from wootz.bench.case import random
from wootz.checkpoint.adapters import Lora
from wootz.checkpoint.config import ModelConfig
from wootz.checkpoint.projection import Projection
from wootz.checkpoint.schemes import STATIC, WEIGHT_ONLY, Activations
from wootz.checkpoint.weights import WeightReader
from wootz.models.attention import Attention
from wootz.models.mlp import Mixture, Mlp
from wootz.models.predictor import Predictor
from wootz.models.transformer import Transformer
from wootz.runtime import resolve_device

# In a mixture, what layers add is small beside the embedding. Otherwise all tokens would drift together, and choose the
# same experts.
BRANCH_SCALE = 0.05

FP8_SPREAD = 64  # Of the codes, so that the largest of a weight's are near 448.
FP8_INPUT_SCALE = 1 / 16

# From a linear layer's name, and whether it is in the prediction layer: "nvfp4", "fp8" with static scales, or None.
Stored = Callable[[str, bool], str | None]


def _weight_shapes(c: ModelConfig) -> dict[str, tuple[int, ...]]:
    """By a module's own name. Those of MLPs, and norms as wide as the model, are left out."""
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    rows = {"embed_tokens": c.vocabulary, "lm_head": c.vocabulary, "q_proj": q, "k_proj": kv, "v_proj": kv}
    rows["gate"] = c.mixture.experts if c.mixture else 0
    shapes: dict[str, tuple[int, ...]] = {name: (n, c.hidden) for name, n in rows.items()}
    shapes |= {"o_proj": (c.hidden, q), "q_norm": (c.head_dim,), "k_norm": (c.head_dim,)}
    if (m := c.latent) and m.q_rank:
        shapes |= {
            "q_a_proj": (m.q_rank, c.hidden), "q_a_layernorm": (m.q_rank,),
            "q_b_proj": (c.heads * m.key_dim + q, m.q_rank), "kv_a_proj_with_mqa": (m.kv_rank + c.head_dim, c.hidden),
            "kv_a_layernorm": (m.kv_rank,), "kv_b_proj": (c.heads * (m.key_dim + m.value_dim), m.kv_rank),
            "o_proj": (c.hidden, c.heads * m.value_dim), "eh_proj": (c.hidden, 2 * c.hidden),
        }  # fmt: skip
    return shapes


class RandomTensors:
    def __init__(self, config: ModelConfig, stored: Stored) -> None:
        self._config, self._stored, self._shapes = config, stored, _weight_shapes(config)

    def format_of(self, name: str) -> str | None:
        return self._stored(name, f".layers.{self._config.layers}." in name) if "_proj" in name else None

    def scheme(self, layer: str) -> Activations:
        return STATIC if self.format_of(layer) == "fp8" else WEIGHT_ONLY

    def _shape(self, name: str) -> tuple[int, ...]:
        c = self._config
        width = c.mixture.width if c.mixture and "experts" in name else c.intermediate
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
        adds = self._config.mixture and ("o_proj" in name or "down_proj" in name)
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
    config: ModelConfig, stored: Stored = lambda *_: None, quantize: str | None = None
) -> tuple[Transformer, Predictor | None]:
    """Experts are slow to read one by one, so all but the first layer that has them are copies, with new routers."""
    first = dataclasses.replace(config, layers=config.mixture.layers[0] + 1) if config.mixture else config
    tensors = RandomTensors(first, stored)
    reader = WeightReader(tensors, resolve_device("cuda"), torch.bfloat16, quantize, tensors.scheme)
    model = Transformer(first, reader)
    predictor = Predictor.read(model, reader)
    while len(model.layers) < config.layers:
        model.layers.append(layer := copy.deepcopy(model.layers[-1]))
        assert isinstance(layer.mlp, Mixture)
        layer.mlp.router.weights[0].tensors[0].normal_(0, config.hidden**-0.5)
    wootz.fence(model.device)
    return model, predictor


def with_adapter(model: Transformer, rank: int = 16) -> Transformer:
    """Gives a dense model one on each of a layer's seven projections."""
    c = model.config

    def adapted(projection: Projection, *widths: int) -> Projection:
        k = projection.weights[0].spec.k
        a_slices = tuple(random(1, rank, k, scale=k**-0.5) for _ in widths)
        return dataclasses.replace(
            projection, lora=Lora(a_slices, tuple(random(1, n, rank, scale=0.1) for n in widths))
        )

    for index, layer in enumerate(model.layers):
        own, mlp = layer.attention, layer.mlp
        assert isinstance(own, Attention) and isinstance(mlp, Mlp)
        qkv = adapted(own.qkv, *(heads * c.head_dim for heads in (c.heads, c.kv_heads, c.kv_heads)))
        own = dataclasses.replace(own, qkv=qkv, out=adapted(own.out, c.hidden))
        gate_up = adapted(mlp.gate_up, c.intermediate, c.intermediate)
        mlp = dataclasses.replace(mlp, gate_up=gate_up, down=adapted(mlp.down, c.hidden))
        model.layers[index] = dataclasses.replace(layer, attention=own, mlp=mlp)
    return model
