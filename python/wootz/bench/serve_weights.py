"""Importing this has vLLM load a random checkpoint, which is the same with the plugin off and on."""

from typing import Any

from vllm.model_executor.model_loader import DefaultModelLoader

from wootz.models.random import random_checkpoint
from wootz.runtime import resolve_device


class Worker:
    """vLLM imports its workers' extension before they load a model."""


def _load_weights(loader: Any, model: Any, config: Any) -> None:
    model.load_weights(random_checkpoint(config.hf_config.to_dict(), resolve_device(), config.dtype))


DefaultModelLoader.load_weights = _load_weights
