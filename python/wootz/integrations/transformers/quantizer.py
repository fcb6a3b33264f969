"""Lets `from_pretrained` open ModelOpt's checkpoints.

Quantised layers are taken out of the model before transformers loads it, and are then read as the runner reads them.
"""

import dataclasses
import functools
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from wootz.checkpoint.config import read_quantization
from wootz.checkpoint.files import Repository
from wootz.checkpoint.leftovers import refuse_leftovers
from wootz.checkpoint.tensors import SafetensorsFolder
from wootz.checkpoint.weights import Pending, WeightReader
from wootz.formats.schemes import ACTIVATIONS, read_scheme
from wootz.integrations.transformers import layers
from wootz.integrations.transformers.packed import Columns, PackedLinear, PackedMoe
from wootz.integrations.transformers.patching import check_family, mixin_for, patch
from wootz.layers.projection import Projection

METHOD = "modelopt"


class ModelOptConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Pass one as `quantization_config` if `config.json` has none. `activations` is as for `wootz.load`."""

    def __init__(self, activations: str = "auto", **stored: Any) -> None:
        if activations not in ACTIVATIONS:
            raise ValueError(f"activations is {activations!r}, expected one of {', '.join(ACTIVATIONS)}")
        self.__dict__.update(stored, quant_method=METHOD, activations=activations)


@dataclasses.dataclass(frozen=True)
class _Place:
    """A module that is still empty."""

    name: str
    module: PackedLinear | PackedMoe
    weights: Callable[[WeightReader], Pending[Any]]


def _download_options() -> dict[str, Any]:
    """The token, cache, revision and subfolder that `from_pretrained` was given. It passes none to a quantizer."""
    callers = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "from_pretrained")
    return dict(next((own["download_kwargs"] for own in callers if "download_kwargs" in own), {}))


class ModelOptQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable, is_compileable = False, True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        check_family(model.config)
        cached_file(  # transformers does not know of this one.
            model.config.name_or_path, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False, **_download_options(),
        )  # fmt: skip
        repository = Repository(Path(checkpoint_files[0]).parent)
        self._scheme, self._source = read_quantization(repository, read_scheme), SafetensorsFolder(repository)
        self._prefix = "model." if model.base_model is model else ""
        self._places: list[_Place] = []
        self._taken: list[str] = []
        for name, module in list(model.named_modules()):
            if name not in self._taken:
                self._taken += self._take_out(model, name, module)
        ignored = [r"\.[kv]_scale$", *(rf"{re.escape(name)}\." for name in self._taken)]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}

    def _is_quantized(self, layer: str) -> bool:
        return f"{self._prefix}{layer}.weight_scale" in self._source

    def _take_out(self, model: Any, name: str, module: Any) -> list[str]:
        """Replaces the module, or the layers of it that are fused, and gives their names."""
        mixin = mixin_for(module, model.config)
        if mixin is layers.Experts and self._is_quantized(f"{name}.0.down_proj"):
            model.set_submodule(name, experts := PackedMoe())
            count, hidden, width = module.down_proj.shape
            self._places.append(_Place(name, experts, lambda r: r.experts(self._prefix + name, count, hidden, width)))
            return [name]

        fuses = mixin in (layers.Attention, layers.Mlp)
        names = [f"{name}.{own}" for own in mixin.fused] if fuses else [name] * (mixin is layers.Linear)
        if not any(map(self._is_quantized, names)):
            return []
        linears: list[nn.Linear] = [model.get_submodule(own) for own in names]
        weights = functools.partial(
            Projection.name,
            extents={self._prefix + own: layer.out_features for own, layer in zip(names, linears, strict=True)},
            columns=linears[0].in_features,
            bias=linears[0].bias is not None,
            gated=mixin is layers.Mlp,
        )
        self._places.append(_Place(name, packed := PackedLinear(), weights))
        model.set_submodule(f"{name}.packed" if fuses else name, packed)
        start = 0
        for own, layer in zip(names, linears, strict=True) if fuses else ():
            model.set_submodule(own, Columns(packed, start, start := start + layer.out_features))
        return names

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for place in self._places:
            reader = WeightReader(
                self._source, _device_near(model, place.name), model.dtype, scheme=self._scheme,
                activations=self.quantization_config.activations,
            )  # fmt: skip
            place.module.take(place.weights(reader).read())
        taken = tuple(f"{self._prefix}{name}." for name in self._taken)
        refuse_leftovers(name for name in self._source.unused() if name.startswith(taken))
        del self._source, self._scheme, self._places, self._taken
        return patch(model)


def _device_near(model: Any, name: str) -> torch.device:
    while (beside := next(model.get_submodule(name).parameters(), None)) is None:
        name = name.rpartition(".")[0]
    if beside.is_meta:
        raise ValueError(f"{name} is offloaded, expected packed weights to stay on one device")
    device: torch.device = beside.device
    return device


if METHOD not in AUTO_QUANTIZER_MAPPING:
    register_quantization_config(METHOD)(ModelOptConfig)
    register_quantizer(METHOD)(ModelOptQuantizer)
