"""PEFT's adapter_config.json. An option that is set must be known here."""

import re
from pathlib import Path
from typing import Any

from wootz.checkpoint.files import CheckpointError, read_json

CONFIG = "adapter_config.json"

_HONOURED = {
    "peft_type", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "init_lora_weights",
    "target_modules", "exclude_modules", "layers_to_transform", "ensure_weight_tying",
}  # fmt: skip
# Those that say how it was made, or that matter only beside an option that is refused.
_IRRELEVANT = {
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version",
    "runtime_config", "lora_dropout", "layers_pattern", "megatron_core", "qalora_group_size", "eva_config",
    "corda_config", "astra_config", "loftq_config", "velora_config",
}  # fmt: skip
# The ways to begin training that leave the base model as it is.
_INITIALISATIONS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULT = 8  # PEFT's, of the rank and of alpha.


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        self._path, self._options = path, read_json(path)
        self._expect("peft_type", self._text("peft_type") == "lora", "'LORA'")
        self._expect("bias", self._text("bias") == "none", "'none': Wootz does not support trained biases")
        keeps_base = self._text("init_lora_weights") in _INITIALISATIONS
        self._expect("init_lora_weights", keeps_base, "one that is known to need no changed base model")
        for option in self._options.keys() - _HONOURED - _IRRELEVANT:
            self._expect(option, not self._options[option], "it unset: Wootz does not support this option")

    def _text(self, option: str) -> str:
        return str(self._options.get(option)).lower()

    def _expect(self, option: str, holds: bool, expected: str) -> None:
        if not holds:
            raise CheckpointError(f"{self._path}: {option} is {self._options.get(option)!r}, expected {expected}")

    def _selects(self, option: str, layer: str) -> bool:
        """By a pattern for the whole name, or by a list of its endings."""
        given = self._options.get(option) or []
        try:
            if isinstance(given, str):
                return given == "all-linear" or bool(re.fullmatch(given, layer))
            return any(f".{layer}".endswith(f".{ending}") for ending in given)
        except (TypeError, re.error) as error:
            raise CheckpointError(f"{self._path}: {option} is malformed: {error}") from error

    def _of_layer(self, layer: str, patterns: str, otherwise: str) -> Any:
        try:
            given = (self._options.get(patterns) or {}).items()
            own = (value for pattern, value in given if re.fullmatch(rf"(.*\.)?({pattern})", layer))
            return next(own, self._options.get(otherwise, _DEFAULT))
        except (AttributeError, re.error) as error:
            raise CheckpointError(f"{self._path}: {patterns} is malformed: {error}") from error

    def check_layer(self, layer: str, rank: int) -> None:
        """PEFT goes by the config where that and the tensors disagree."""
        having = f"{layer}, which the adapter has tensors for"
        if self._options.get("target_modules") is not None:
            self._expect("target_modules", self._selects("target_modules", layer), f"it to name {having}")
        self._expect("exclude_modules", not self._selects("exclude_modules", layer), f"it not to name {having}")
        chosen, index = self._options.get("layers_to_transform"), re.search(r"\.(\d+)\.", layer)
        if index and chosen not in (None, []):
            is_chosen = int(index[1]) in (chosen if isinstance(chosen, list) else [chosen])
            self._expect("layers_to_transform", is_chosen, f"it to name {having}")
        if layer == "lm_head":
            self._expect("ensure_weight_tying", not self._options.get("ensure_weight_tying"), "the embedding unadapted")
        if (stated := self._of_layer(layer, "rank_pattern", "r")) != rank:
            raise CheckpointError(f"{self._path}: r or rank_pattern gives {stated!r} for {layer}, expected {rank}")

    def scaling(self, layer: str, rank: int) -> float:
        alpha = self._of_layer(layer, "alpha_pattern", "lora_alpha")
        if not isinstance(alpha, int | float) or not abs(alpha) < 2**30:
            raise CheckpointError(f"{self._path}: the alpha of {layer} is {alpha!r}, expected a number")
        return float(alpha / rank ** (0.5 if self._options.get("use_rslora") else 1))
