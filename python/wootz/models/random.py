"""A checkpoint of random weights for any config, which is made up as it is read."""

import functools
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wootz.checkpoint.stacks import interleave
from wootz.checkpoint.tensors import HeldTensors
from wootz.checkpoint.weights import WeightReader
from wootz.formats import BY_NAME
from wootz.formats.schemes import Scheme, read_declarations
from wootz.layers.attention import AttentionConfig
from wootz.layers.predictor import Predictor
from wootz.layers.transformer import ModelConfig
from wootz.layers.vocabulary import EMBEDDING, HEAD
from wootz.models import architecture_of, model_config

# In a MoE model, what layers add is small beside the embedding. Otherwise all tokens would drift together, and choose
# the same experts.
BRANCH_SCALE = 0.05
INPUT_SCALE = 1 / 16
# The small layers that published checkpoints leave in 16 bits.
GATES = (
    "mlp.gate",
    "mlp.shared_expert_gate",
    *(f"linear_attn.{own}" for own in ("in_proj_a", "in_proj_b", "in_proj_ba", "conv1d")),
)


@dataclass(frozen=True)
class _Inventory(WeightReader):
    """Notes what a model asks for."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def _check_floats(self, name: str, *shape: int) -> None:
        self.shapes[name] = shape


def _shapes(c: ModelConfig) -> dict[str, tuple[int, ...]]:
    reader = _Inventory(HeldTensors(), torch.device("meta"), torch.bfloat16)
    for name in [EMBEDDING] if c.tied else [EMBEDDING, HEAD]:
        reader.tensor(name, c.vocabulary, c.hidden)
    reader.tensor("model.norm.weight", c.hidden)
    for index, layer in enumerate(c.layers):
        layer.name(reader, f"model.layers.{index}")
    if c.predictor:
        Predictor.parts(c, reader)
    if c.layer_inputs:
        c.layer_inputs.name(reader)
    return reader.shapes


class RandomTensors:
    """A `TensorSource`. Each weight is seeded by its name, so all ranks and all engines get the same."""

    def __init__(
        self, config: ModelConfig, declared: Scheme, device: torch.device, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        self._shapes, self._declared, self._dtype = _shapes(config), declared, dtype
        self._config, self._mixture = config, any(".experts." in name for name in self._shapes)
        self._generator, self._stored = torch.Generator(device), functools.lru_cache(1)(self._store)

    def _factor(self, name: str) -> float:
        """What a vector of factors is stored around, so that what follows it has values of about 1."""
        c, layer = self._config, re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.q_norm\.weight", name)
        mixer = c.layers[int(layer[1])].mixer if layer and int(layer[1]) < len(c.layers) else None
        factor = mixer.head_dim**-0.5 / mixer.scale if isinstance(mixer, AttentionConfig) else 1
        return factor - c.norm.offset * (not name.endswith("linear_attn.norm.weight"))

    def _floats(self, name: str) -> Tensor:
        shape, generator = self._shapes[name], self._generator.manual_seed(zlib.crc32(name.encode()))
        mean, spread = 0.0, 1 / self._config.scales.embedding if name == EMBEDDING else shape[-1] ** -0.5
        if len(shape) == 1 and name.endswith((".weight", "scale", "scalar")):
            mean = self._factor(name)
            spread = 0.1 * (mean or 1)
        elif len(shape) == 1:
            spread = 0.001
        elif self._mixture and name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            spread *= BRANCH_SCALE
        values = torch.empty(shape, dtype=self._dtype, device=generator.device)
        # Like tensors then have the same scale, so an engine that merges their scales loses nothing.
        return values.normal_(mean, spread, generator=generator).clamp_(mean - 4 * spread, mean + 4 * spread)

    def _store(self, name: str) -> dict[str, Tensor]:
        """The tensors that stand for one of floats."""
        values, module = self._floats(name), name.rpartition(".")[0]
        is_linear = values.dim() == 2 and "_proj" in module and not module.endswith("eh_proj")
        declared = self._declared(module)
        if not (is_linear and declared.format):
            return {name: values}
        tensors = BY_NAME[declared.format].store(values, declared)
        if declared.activations.static:
            tensors["input_scale"] = values.new_full((), INPUT_SCALE, dtype=torch.float32)
        return {f"{module}.{role}": tensor for role, tensor in tensors.items()}

    def _beside(self, name: str) -> dict[str, Tensor]:
        origin = name if name in self._shapes else f"{name.rpartition('.')[0]}.weight"
        return self._stored(origin) if origin in self._shapes else {}

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """As the family's checkpoints have them."""
        for (module, experts), names in itertools.groupby(self._shapes, lambda name: name.partition(".experts.")[:2]):
            stored = (own for name in names for own in self._store(name).items())
            stacks = (
                experts
                and self._config.interleaved
                and self._declared(f"{module}{experts}0.down_proj").format in (None, "mxfp4")
            )
            yield from interleave(f"{module}.experts", dict(stored)) if stacks else stored

    def __contains__(self, name: str) -> bool:
        return name in self._beside(name)

    def peek(self, name: str) -> Tensor:
        return self.read(name).to("meta")

    def read(self, name: str) -> Tensor:
        return self._beside(name)[name]

    def skip(self, layers: Iterable[str]) -> None:
        pass

    def unused(self) -> list[str]:
        return []


def as_modelopt(algorithm: str, *ignored: str) -> dict[str, Any]:
    """The fields of a config that ModelOpt has quantised, leaving the head, the gates and those layers."""
    scheme = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16}
    return {"quantization_config": scheme | {"ignore": ["lm_head", *(f"*.{gate}" for gate in GATES), *ignored]}}


def write_config(folder: Path, fields: dict[str, Any]) -> None:
    """With the architecture, by which an engine finds its model."""
    architectures = [architecture_of(fields["model_type"])]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": architectures}))


def random_checkpoint(
    fields: dict[str, Any], device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> Iterator[tuple[str, Tensor]]:
    """The tensors for a config's fields, in the formats that those declare."""
    declared = read_declarations(fields.get("quantization_config"))
    return iter(RandomTensors(model_config(fields), declared, device, dtype))
