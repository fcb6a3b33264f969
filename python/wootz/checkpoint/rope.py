"""Rotary embeddings, with the scalings that stretch a model's context. transformers works out their parameters."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# "dynamic" and "longrope" change their frequencies with a text's length, and so serve only up to the first change.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor
    amplitude: float = 1.0
    score_gain: float = 1.0  # Of MLA's scores.

    def table(self, positions: int, device: torch.device) -> Tensor:
        """float32 [positions, head_dim], as `wootz.rope` takes it."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32, device=device), self.frequencies.to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude


def _read(config: Any, dim: int) -> tuple[Rope, int]:
    given, context = config.rope_parameters, config.max_position_embeddings
    if (kind := given["rope_type"]) == "default":  # In float32, whose rounding the models were trained with.
        steps = torch.arange(0, dim, 2, dtype=torch.float32, device="cpu")
        return Rope(1 / given["rope_theta"] ** (steps / dim)), context
    with torch.device("cpu"):
        rope = Rope(*ROPE_INIT_FUNCTIONS[kind](config))

    original = given.get("original_max_position_embeddings", context)
    factor = given.get("factor") or context / original
    if weight := given.get("mscale_all_dim"):
        rope = replace(rope, score_gain=(1 + 0.1 * weight * math.log(max(factor, 1))) ** 2)
    if kind in ("linear", "yarn"):  # Their users often leave `max_position_embeddings` as it was.
        return rope, max(context, min(int(original * factor), 2**30))
    return rope, min(context, int(original)) if kind == "longrope" else context


def read_rope(config: Any, dim: int) -> tuple[Rope, int]:
    """From transformers' config, for heads of `dim`. Also gives the longest context that it serves."""
    given = config.rope_parameters
    if (kind := given.get("rope_type")) not in ROPE_TYPES:
        raise ValueError(f"the rope type is {kind!r}, expected one of {', '.join(ROPE_TYPES)}")
    if (share := given.get("partial_rotary_factor")) not in (None, 1) and kind != "proportional":
        raise ValueError(f"partial_rotary_factor is {share!r}, expected 1")
    try:
        rope, context = _read(config, dim)
        factors = rope.frequencies * rope.amplitude * rope.score_gain
        if factors.shape == (dim / 2,) and factors.isfinite().all() and context > 0:
            return rope, context
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        pass
    raise ValueError(f"the rope parameters {given} are incomplete, or out of range for heads of {dim}")
