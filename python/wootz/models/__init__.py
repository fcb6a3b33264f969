"""The list of model families, and the step from a config to one of them."""

from typing import Any

from wootz.checkpoint.config import transformers_config
from wootz.checkpoint.files import CheckpointError, Repository, read_json
from wootz.layers.transformer import ModelConfig
from wootz.models.deepseek_v3 import DeepseekV3
from wootz.models.family import Family
from wootz.models.gpt_oss import GptOss
from wootz.models.llama import Llama
from wootz.models.mistral import Mistral
from wootz.models.qwen2 import Qwen2
from wootz.models.qwen3 import Qwen3, Qwen3Moe

FAMILIES: dict[str, type[Family]] = {
    own.model_type: own for own in (Llama, Mistral, Qwen2, Qwen3, Qwen3Moe, DeepseekV3, GptOss)
}


def model_config(stored: dict[str, Any], name: str = "") -> ModelConfig:
    """From the contents of a config.json."""
    if (model_type := stored.get("model_type")) not in list(FAMILIES):
        raise ValueError(f"the model type is {model_type!r}, expected one of {', '.join(FAMILIES)}")
    return FAMILIES[model_type](transformers_config(stored, name)).model()


def read_config(repository: Repository) -> ModelConfig:
    stored = read_json(path := repository.file("config.json"))
    try:
        return model_config(stored, repository.name)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from error
