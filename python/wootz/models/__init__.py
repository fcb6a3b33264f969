"""The list of model families, and the step from a config to one of them."""

from typing import Any

from transformers.models.auto import modeling_auto

from wootz.checkpoint.config import transformers_config
from wootz.checkpoint.files import CheckpointError, Repository, read_json
from wootz.layers.transformer import ModelConfig
from wootz.models.deepseek_v3 import DeepseekV3, KimiK2
from wootz.models.family import Family
from wootz.models.gemma3 import Gemma3
from wootz.models.gemma4 import Gemma4
from wootz.models.glm4_moe import Glm4Moe
from wootz.models.gpt_oss import GptOss
from wootz.models.granite import Granite
from wootz.models.llama import Llama
from wootz.models.minimax_m2 import MinimaxM2
from wootz.models.mistral import Ministral3, Mistral, Mixtral
from wootz.models.olmo3 import Olmo3
from wootz.models.phi3 import Phi3
from wootz.models.qwen2 import Qwen2, Qwen2Moe
from wootz.models.qwen3 import Qwen3, Qwen3Moe
from wootz.models.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from wootz.models.smollm3 import Smollm3

FAMILIES: dict[str, type[Family]] = {
    own.model_type: own
    for own in (
        Llama, Mistral, Ministral3, Mixtral, Qwen2, Qwen2Moe, Qwen3, Qwen3Moe, Qwen3Next, Qwen35, Qwen35Moe, Gemma3,
        Gemma4, DeepseekV3, KimiK2, Glm4Moe, MinimaxM2, GptOss, Phi3, Olmo3, Granite, Smollm3,
    )
}  # fmt: skip
WRAPPERS = list(dict.fromkeys(wrapper for family in FAMILIES.values() for wrapper in family.wrappers))


def _expect_type(model_type: Any, known: list[str], whose: str = "the model type") -> None:
    if model_type not in known:
        raise ValueError(f"{whose} is {model_type!r}, expected one of {', '.join(known)}")


def architecture_of(model_type: str) -> str:
    """transformers' class that generates text with it."""
    if family := FAMILIES.get(model_type):
        return str(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family.config_type or model_type])
    return str(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type])


def model_config(stored: dict[str, Any], name: str = "") -> ModelConfig:
    """From the contents of a config.json."""
    _expect_type(model_type := stored.get("model_type"), [*FAMILIES, *WRAPPERS])
    if family := FAMILIES.get(str(model_type)):
        config = transformers_config(stored | {"model_type": family.config_type or model_type}, name)
        return family(config, config).model()
    whole = transformers_config(stored, name)
    _expect_type((text := whole.get_text_config()).model_type, list(FAMILIES), "the type of its text model")
    return FAMILIES[text.model_type](text, whole).model()


def read_config(repository: Repository) -> ModelConfig:
    stored = read_json(path := repository.file("config.json"))
    try:
        return model_config(stored, repository.name)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from error
