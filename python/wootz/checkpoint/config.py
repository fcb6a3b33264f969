"""A checkpoint's configs. transformers supplies the defaults and reads old spellings."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from transformers import AutoConfig

from wootz.checkpoint.files import CheckpointError, Repository, one_line, read_json

T = TypeVar("T")

# Far beyond any model's. These are what memory is taken for before a tensor's shape can contradict them.
MOST_LAYERS, MOST_HEAD_DIM = 4096, 4096
_UNUSED = ("model_type", "quantization_config", "num_labels", "id2label", "label2id")
_OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class Fields:
    """A config whose values are checked as they are read."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def expect(self, holds: bool, name: str, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} is {getattr(self.config, name, None)!r}, expected {expected}")

    def size(self, name: str, default: int = 0, least: int = 1, most: int = 2**30) -> int:
        value = default if getattr(self.config, name, None) is None else getattr(self.config, name)
        self.expect(isinstance(value, int) and least <= value <= most, name, f"a whole number from {least} to {most:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = getattr(self.config, name, default)
        self.expect(isinstance(value, int | float) and 0 <= value < 2**30, name, "a number from 0 to 2^30")
        return float(value)  # type: ignore[arg-type]

    def positive(self, name: str) -> float:
        self.expect(self.number(name) > 0, name, "a positive number")
        return self.number(name)


def _cleaned(stored: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in stored.items() if key not in _UNUSED}
    for key in {"dtype", "torch_dtype"} & {key for key, value in given.items() if isinstance(value, str)}:
        given[key] = given[key].lower().removeprefix("torch.")
    Fields(SimpleNamespace(**given)).size("num_hidden_layers", 1, most=MOST_LAYERS)  # transformers lists them.
    return given


def _check_case(stored: dict[str, Any], config: Any) -> None:
    """transformers would take a default in place of a key whose letters are in another case."""
    known = {*vars(config), *(() if "rope_parameters" in stored else ("rope_theta", "rope_scaling"))}
    if miscased := [key for key in stored if key.lower() in known and key.lower() not in stored]:
        raise ValueError(f"there is a key {miscased[0]!r}, expected {miscased[0].lower()!r}")


def declared_quantization(stored: dict[str, Any]) -> Any:
    """In the contents of a config.json."""
    own = stored.get("quantization_config") or stored.get("compression_config")
    return own or (declared_quantization(text) if isinstance(text := stored.get("text_config"), dict) else own)


def transformers_config(stored: dict[str, Any], name: str) -> Any:
    given, text = _cleaned(stored) | {"name_or_path": name}, stored.get("text_config")
    if isinstance(text, dict):
        given["text_config"] = _cleaned(text) | {key: text[key] for key in text.keys() & {"model_type"}}
    try:
        config = AutoConfig.for_model(stored["model_type"], **given)
    except Exception as error:  # Its validators raise types of their own.
        raise ValueError(one_line(error)) from error
    _check_case(stored, config)
    if isinstance(text, dict):
        _check_case(text, config.get_text_config())
    return config


def read_quantization(repository: Repository, interpret: Callable[[Any], T]) -> T:
    """What `interpret` makes of the quantisation config, or of None if there is none."""
    if (path := repository.file("hf_quant_config.json")).exists():
        config: Any = read_json(path)
    else:
        config = declared_quantization(read_json(path := repository.file("config.json")))
    for name, method in () if config else _OLD_CONFIGS.items():
        if (own := repository.file(name)).exists():
            config = {"quant_method": method} | read_json(path := own)
    try:
        return interpret(config)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from error
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise CheckpointError(f"{path}: the quantisation config is malformed: {error!r}") from error
