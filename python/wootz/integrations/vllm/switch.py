"""What the user lets the plugin take, and how it says no."""

import logging
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

SWITCH = "WOOTZ_VLLM"
PARTS = (
    "native",
    "activations",
    "norms",
    "rope",
    "linear",
    "moe",
    "attention",
    "mla",
    "lora",
    "all_reduce",
    "lossless",
    "step",
)
MOVED = (AttributeError, ImportError, TypeError)  # What comes of a hook that is no longer as we know it.
MISFIT = f"a new weight has too many outliers to replace a lossless one: start vLLM with {SWITCH}=-lossless"

logger = logging.getLogger("vllm.wootz")  # vLLM shows only its own.


class Left(Exception):
    """The reason why vLLM keeps something."""


def leave_if(reasons: Mapping[str, object]) -> None:
    for reason, holds in reasons.items():
        if holds:
            raise Left(reason)


class Switch(NamedTuple):
    parts: frozenset[str]
    forced: bool  # Whether to take a release of vLLM, or a card, that Wootz is not known to suit.
    lossless_from: float = math.inf  # The values from which a bfloat16 weight becomes lossless. Loading settles it.

    @staticmethod
    def read() -> "Switch":
        words = {word.strip().lower() for word in os.environ.get(SWITCH, "").split(",")} - {"", "1", "on"}
        if unknown := words - {"0", "off", "force", *(f"-{part}" for part in PARTS)}:
            expected = f"off, force, or some of {', '.join(f'-{part}' for part in PARTS)}"
            raise ValueError(f"{SWITCH} has {min(unknown)!r}, expected {expected}")
        return Switch(frozenset(part for part in PARTS if not words & {"0", "off", f"-{part}"}), "force" in words)

    def require(self, *parts: str) -> None:
        leave_if({f"{SWITCH} has -{part}": part not in self.parts for part in parts})
