"""Importing this gives vLLM's own models the dummy weights that Wootz's get, so that their logprobs can be compared."""

from typing import Any

from vllm.model_executor.model_loader import DummyModelLoader

from wootz.formats.schemes import read_declarations
from wootz.models import model_config
from wootz.models.random import RandomTensors
from wootz.runtime import resolve_device


class Worker:
    """vLLM imports its workers' extension before they load a model."""


def _load_weights(loader: Any, model: Any, config: Any) -> None:
    stored = config.hf_config.to_dict()
    declared = read_declarations(stored.get("quantization_config"))
    model.load_weights(iter(RandomTensors(model_config(stored), declared, resolve_device(), config.dtype)))


DummyModelLoader.load_weights = _load_weights
