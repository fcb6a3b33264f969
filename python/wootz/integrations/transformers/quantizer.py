"""Lets `from_pretrained` open the quantised checkpoints that the runner does.

Quantised layers are taken out of the model before transformers loads it, and are then read as the runner reads them.
"""

import functools
import re
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers import AutoHfQuantizer, HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from wootz.checkpoint.config import read_quantization
from wootz.checkpoint.files import CheckpointError, Repository
from wootz.checkpoint.leftovers import refuse_leftovers
from wootz.checkpoint.split import Share
from wootz.checkpoint.tensors import WEIGHTS, SafetensorsFolder
from wootz.checkpoint.weights import WeightReader
from wootz.formats.format import NAMES
from wootz.formats.schemes import read_scheme
from wootz.formats.spellings import canonical
from wootz.integrations.transformers.patching import check_activations, patch
from wootz.integrations.transformers.places import places

METHOD = "wootz"
_CONFIGS = "hf_quant_config.json", "quantize_config.json", "quant_config.json"  # transformers fetches none of these.


class WootzConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As `quantization_config`, it has Wootz open a quantised checkpoint. `activations` is as for `wootz.load`."""

    def __init__(self, activations: str = "auto", **stored: Any) -> None:
        check_activations(activations)
        self.__dict__.update(stored, quant_method=METHOD, activations=activations)


def _download_options() -> dict[str, Any]:
    """The token, cache, revision and subfolder that `from_pretrained` was given. It passes none to a quantizer."""
    callers = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "from_pretrained")
    return dict(next((own["download_kwargs"] for own in callers if "download_kwargs" in own), {}))


def _layer_of(tensor: str) -> str:
    """Experts count as one."""
    return re.sub(r"(?<=\.experts)\.\d+\.\w+$", "", tensor.rpartition(".")[0])


class WootzQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable, is_compileable = False, True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        for name in _CONFIGS:
            cached_file(
                model.config.name_or_path, name, _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False, **_download_options(),
            )  # fmt: skip
        self._loading = _Loading(model, Repository(Path(checkpoint_files[0]).parent))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._loading.finish(self.quantization_config.activations)
        del self._loading
        return patch(model)


class _Loading:
    """The quantised layers of a model that is still empty.

    Those that cannot be packed, as when other code reads their weight, are dequantised.
    """

    def __init__(self, model: Any, repository: Repository) -> None:
        self.model, found = model, list(places(model))
        self.scheme = read_quantization(repository, read_scheme)
        weights = getattr(model.config, "transformers_weights", None) or WEIGHTS
        self.source = SafetensorsFolder(repository, weights, any(own.gate and own.gate.interleaved for own in found))
        self.layers = set(map(_layer_of, self.source))
        quantized = {_layer_of(name) for name in self.source if name.rpartition(".")[2] in NAMES["scales"]}

        # A checkpoint would not say whether it has a transposed weight as it is.
        found = [own for own in found if not own.transposed and quantized.intersection(map(self.stored, own.modules))]
        self.packed = [(place, place.empty()) for place in found]
        taken = [name for place in found for name in place.modules]
        self.floats = {
            name: module
            for name, module in model.named_modules()
            if self.stored(name) in quantized and name not in taken and _has_plain_weight(module)
        }
        self._refuse(quantized.difference(map(self.stored, [*taken, *self.floats])))

        # transformers initialises whatever it has not loaded, so each still shows its old parameters, which are meta.
        for place, packed in self.packed:
            place.install(model, packed)
            for name, module in place.modules.items():
                vars(model.get_submodule(name)).update(module._parameters)
        for module in self.floats.values():
            vars(module)["weight"] = module._parameters.pop("weight")
        self.taken = [*taken, *self.floats]
        ignored = [r"\.(q|k|v|kv)_scale$", *(rf"{re.escape(name)}\." for name in self.taken)]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}

    def stored(self, name: str) -> str:
        """A module's name in the checkpoint, which may be of the model with a head or of the one within."""
        prefix = f"{self.model.base_model_prefix}."
        names = [canonical(own) for own in (name, prefix + name, name.removeprefix(prefix))]
        return next((own for own in names if own in self.layers), names[0])

    def _refuse(self, unplaced: set[str]) -> None:
        """transformers would drop their scales. Those of parts that the model lacks do no harm."""
        absent, config = self.model._keys_to_ignore_on_load_unexpected or (), self.model.config.get_text_config()
        for layer in sorted(unplaced):
            number = re.match(r"model\.layers\.(\d+)\.", layer)
            beyond = number and int(number[1]) >= config.num_hidden_layers
            if not beyond and not any(re.search(pattern, f"{layer}.") for pattern in absent):
                raise CheckpointError(f"{layer} is quantised, expected a linear layer or experts that Wootz recognises")

    def finish(self, activations: str) -> None:
        model = self.model

        def reader(name: str) -> WeightReader:
            device = _device_near(model, name)
            return WeightReader(self.source, device, model.dtype, scheme=self.scheme, activations=activations)

        for place, packed in self.packed:
            packed.take(place.weights(reader(place.name), self.stored).read(), model.dtype)
            for name, module in place.modules.items():
                for role in module._parameters:
                    del vars(model.get_submodule(name))[role]
        for name, module in self.floats.items():
            rows, columns = vars(module).pop("weight").shape
            module.weight = nn.Parameter(reader(name).floats(self.stored(name), Share.of(rows), columns).read(), False)
            self.source.skip(f"{self.stored(name)}.{role}" for role in module._parameters)
        taken = tuple(f"{self.stored(name)}." for name in self.taken)
        refuse_leftovers(name for name in self.source.unused() if name.startswith(taken))


def _has_plain_weight(module: nn.Module) -> bool:
    """[outputs, inputs]."""
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 2 and type(module).__name__ != "Conv1D"


def _device_near(model: Any, name: str) -> torch.device:
    while (beside := next(model.get_submodule(name).parameters(), None)) is None:
        name = name.rpartition(".")[0]
    if beside.is_meta:
        raise ValueError(f"{name} is offloaded, expected packed weights to stay on one device")
    device: torch.device = beside.device
    return device


def _register() -> None:
    """transformers has no quantizer for ModelOpt, so that needs no argument. For other methods it would insist on its
    own, whatever is passed, and so its choice is wrapped.
    """
    for method in {METHOD, "modelopt"} - AUTO_QUANTIZER_MAPPING.keys():
        register_quantization_config(method)(WootzConfig)
        register_quantizer(method)(WootzQuantizer)
    merge = AutoHfQuantizer.merge_quantization_configs

    @functools.wraps(merge)
    def choose(quantization_config: Any, quantization_config_from_args: Any) -> Any:
        passed = quantization_config_from_args
        return passed if isinstance(passed, WootzConfig) else merge(quantization_config, passed)

    AutoHfQuantizer.merge_quantization_configs = staticmethod(choose)


_register()
