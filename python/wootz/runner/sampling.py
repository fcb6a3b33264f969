"""How tokens are drawn: as the caller says, or else as the model's authors do in generation_config.json."""

import logging
import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from transformers import GenerationConfig

from wootz.checkpoint.files import CheckpointError, Repository, one_line, read_json

FILTERS = ("top_k", "top_p", "min_p")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")

# The other settings that transformers knows: those that are read here, and those that leave the tokens as they are.
_HARMLESS = {
    "do_sample", "temperature", "max_new_tokens", "eos_token_id", "bos_token_id", "pad_token_id", "max_length",
    "num_return_sequences", "decoder_start_token_id", "early_stopping", "length_penalty", "renormalize_logits",
    "remove_invalid_values", "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config",
    "disable_compile", "prefill_chunk_size", "low_memory", "use_mtp", "prompt_lookup_num_tokens",
    "max_matching_ngram_size", "transformers_version",
}  # fmt: skip
_HARMLESS_PARTS = ("output_", "return_", "assistant", "lookbehind", "_commit", "_from_model", "_hash")


@dataclass(frozen=True)
class Sampling:
    """The settings of `wootz.sample` and `wootz.penalize`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    logprobs: int | None = None  # If they are to be kept: of how many tokens besides the one that is drawn.

    def __post_init__(self) -> None:
        def expect(name: str, kind: type, least: float, most: float, expected: str) -> None:
            if not (isinstance(value := getattr(self, name), kind) and least <= value <= most):  # type: ignore[operator]
                raise ValueError(f"{name} is {value!r}, expected {expected}")

        expect("temperature", Real, 0, math.inf, "0 or more")
        expect("top_k", Integral, -1, 2**62, "a whole number, or 0 for all tokens")
        expect("top_p", Real, 0, 1, "0 to 1")
        expect("min_p", Real, 0, 1, "0 to 1")
        expect("repetition_penalty", Real, 1e-30, 1e30, "a number over 0")
        expect("presence_penalty", Real, -1e30, 1e30, "a number")
        expect("frequency_penalty", Real, -1e30, 1e30, "a number")

    @property
    def penalties(self) -> dict[str, float]:
        """Those that have an effect."""
        return {name: own for name in PENALTIES if (own := getattr(self, name)) != getattr(Sampling, name)}


def _unsupported(config: Any) -> list[str]:
    neutral = GenerationConfig._get_default_generation_params()
    known = vars(GenerationConfig()).keys() - _HARMLESS - {*FILTERS, *PENALTIES}
    changed = (name for name in known if getattr(config, name) not in (None, [], neutral.get(name, False)))
    return sorted(name for name in changed if not any(part in name for part in _HARMLESS_PARTS))


class GenerationDefaults:
    """A checkpoint's. As in transformers, one without a generation_config.json has them in its config.json."""

    def __init__(self, repository: Repository, default_end: Any) -> None:
        is_own = (path := repository.file("generation_config.json")).exists()
        self._path = path if is_own else repository.file("config.json")
        self._stored = read_json(self._path)
        try:
            config = (GenerationConfig.from_dict if is_own else GenerationConfig.from_model_config)(dict(self._stored))
        except Exception as error:  # It compares whatever it is given.
            raise CheckpointError(f"{self._path}: {one_line(error)}") from error
        self._samples, self._unsupported = bool(config.do_sample), _unsupported(config)

        ends = default_end if config.eos_token_id in (None, []) else config.eos_token_id
        listed = [] if ends is None else ends if isinstance(ends, list) else [ends]
        if not all(isinstance(token, int) for token in listed):
            raise CheckpointError(f"{self._path}: eos_token_id is {ends!r}, expected a token id or a list of them")
        if not isinstance(count := config.max_new_tokens, int | None):
            raise CheckpointError(f"{self._path}: max_new_tokens is {count!r}, expected a whole number")
        self.end_tokens: frozenset[int] = frozenset(listed)
        self.max_new_tokens: int | None = count

    def sampling(self, **asked: Any) -> Sampling:
        """With those of the caller's settings that are not None. Asking for a filter is asking to sample."""
        given = {name: value for name, value in asked.items() if value is not None}
        filters = any(getattr(Sampling(**given), name) != getattr(Sampling, name) for name in FILTERS)
        self._refuse_unsupported(overridden="temperature" in given)

        taken = {name: self._stored.get(name) for name in PENALTIES}
        if given.get("temperature", self._samples or filters):
            stored = self._stored.get("temperature")
            taken["temperature"] = 1.0 if stored is None or (filters and not stored) else stored
            taken |= {name: self._stored.get(name) for name in FILTERS}
        try:
            defaults = Sampling(**{name: own for name, own in taken.items() if own is not None and name not in given})
        except ValueError as error:
            raise CheckpointError(f"{self._path}: {error}") from error
        return replace(defaults, **given)

    def _refuse_unsupported(self, overridden: bool) -> None:
        if not self._unsupported:
            return
        fault = f"{self._path} sets {', '.join(self._unsupported)}, which Wootz does not support"
        if not overridden:
            raise CheckpointError(f"{fault}. Give a temperature to generate without that, or 0 for greedy decoding")
        logging.getLogger("wootz").warning("wootz: %s", fault)
