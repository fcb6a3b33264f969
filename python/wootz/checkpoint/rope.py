"""Rotary embeddings, with the scalings that stretch a model's context. transformers works out their parameters."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# "dynamic" changes its frequencies with every token beyond the model's context, and so serves only up to there.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")


class Rope:
    """Layers that have the same one share its table.

    Attributes:
        context: The most positions that it serves.
        score_gain: Of MLA's scores.
        switch: A text of more tokens has `long_frequencies`, at all its positions.
        growth: (beta, span). The amplitude is multiplied by 1 + beta * ln(1 + position // span).
        sections: If an image's positions have three axes, how many frequencies follow each.
    """

    def __init__(self, frequencies: Tensor, amplitude: float = 1.0, context: int = 2**30) -> None:
        self.frequencies, self.amplitude, self.context, self.score_gain = frequencies, amplitude, context, 1.0
        self.switch, self.long_frequencies = math.inf, frequencies
        self.growth: tuple[float, int] | None = None
        self.sections: list[int] | None = None

    def growing(self, beta: float, span: int) -> "Rope":
        grown = copy.copy(self)
        grown.growth = beta, span
        return grown

    def axes(self) -> list[int]:
        """Of each frequency. They take turns while their sections last, and the first has the rest."""
        sections = self.sections or [0] * 3
        return [index % 3 if index < 3 * sections[index % 3] else 0 for index in range(len(self.frequencies))]

    def rows(self, angles: Tensor) -> Tensor:
        rows = torch.cat([angles.cos(), angles.sin()], dim=1)
        return rows if self.amplitude == 1 else rows.mul_(self.amplitude)

    def table(self, positions: int, device: torch.device, length: int = 0) -> Tensor:
        """float32 [positions, rotary_dim], as `wootz.rope` takes it, for texts of that `length`."""
        steps = torch.arange(positions, dtype=torch.float32, device=device)
        frequencies = self.long_frequencies if length > self.switch else self.frequencies
        table = self.rows(torch.outer(steps, frequencies.to(device)))
        if self.growth:
            table *= 1 + self.growth[0] * (steps[:, None] // self.growth[1]).log1p()
        return table


NO_ROPE = Rope(torch.empty(0, device="cpu"))


def _read(config: Any, given: dict[str, Any], dim: int, layer_type: str | None) -> Rope:
    context: int = config.max_position_embeddings
    if (kind := given["rope_type"]) == "default":  # In float32, whose rounding the models were trained with.
        steps = torch.arange(0, dim, 2, dtype=torch.float32, device="cpu")
        return Rope(1 / given["rope_theta"] ** (steps / dim), context=context)
    original = given.get("original_max_position_embeddings", context)
    factor = given.get("factor") or context / original
    with torch.device("cpu"):
        rope = Rope(*ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type))
        if kind == "longrope":
            rope.long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=original + 1, layer_type=layer_type)
            rope.switch = int(original)
    if weight := given.get("mscale_all_dim"):
        rope.score_gain = (1 + 0.1 * weight * math.log(max(factor, 1))) ** 2
    # The users of these often leave `max_position_embeddings` as it was.
    rope.context = max(context, min(int(original * factor), 2**30)) if kind in ("linear", "yarn") else context
    return rope


def read_rope(config: Any, dim: int, partial: bool = False, layer_type: str | None = None) -> Rope:
    """From transformers' config, for heads of `dim`. Only a family that can rotate a part of one is `partial`."""
    given = config.rope_parameters.get(layer_type) if layer_type else config.rope_parameters
    if (kind := (given or {}).get("rope_type")) not in ROPE_TYPES:
        raise ValueError(f"the rope type is {kind!r}, expected one of {', '.join(ROPE_TYPES)}")
    share = None if kind == "proportional" else given.get("partial_rotary_factor")
    if share not in (None, 1) and not partial:
        raise ValueError(f"partial_rotary_factor is {share!r}, expected 1")
    try:
        if 0 < (rotated := dim if share is None else int(dim * share)) <= dim:
            rope = _read(config, given, rotated, layer_type)
            factors = (rope.frequencies + rope.long_frequencies) * rope.amplitude * rope.score_gain
            if factors.shape == (rotated / 2,) and factors.isfinite().all() and min(rope.context, rope.switch) > 0:
                return rope
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        pass
    raise ValueError(f"the rope parameters {given} are incomplete, or out of range for heads of {dim}")
