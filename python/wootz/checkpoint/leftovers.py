"""The tensors of a checkpoint that no layer has read."""

import logging
import re
from collections.abc import Iterable, Sequence

from wootz.checkpoint.files import CheckpointError
from wootz.formats.spellings import is_of_language_model

# By the last part of their names, those that do not change what a model computes.
_IRRELEVANT = {
    # Buffers that follow from the config.
    "inv_freq", "original_inv_freq", "cos_cached", "sin_cached", "position_ids",
    # For quantising activations or the cache, where those stay 16-bit.
    "input_scale", "input_global_scale", "output_scale", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale",
    "k_bias", "v_bias", "_amax",
    # Of symmetric schemes. The others have read their zero points.
    "weight_zero_point", "input_zero_point", "q_zero_point", "k_zero_point", "v_zero_point", "weight_shape",
}  # fmt: skip


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _relevant(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.rpartition(".")[2] not in _IRRELEVANT]


def refuse_leftovers(names: Iterable[str]) -> None:
    """For tensors of layers that run. The model that saved them computed something else."""
    if relevant := _relevant(names):
        raise CheckpointError(f"the checkpoint has {_listed(relevant)}, which a model of its config has no use for")


def check_leftovers(names: Iterable[str], layers: int, predictor: str | None, multimodal: bool) -> None:
    """Those beside the model, such as another head or layers that the config cuts off, get a warning.

    `predictor` is the prefix of any prediction layer. A `multimodal` model is known to have other parts.
    """
    within: list[str] = []
    beside: list[str] = []
    for name in _relevant(names):
        if not (layer := re.match(r"model\.layers\.(\d+)\.", name)):
            if is_of_language_model(name):
                within.append(name)
            elif not (multimodal or (predictor and name.startswith(predictor))):
                beside.append(name)
        elif int(layer[1]) < layers:
            within.append(name)
        elif not predictor:
            beside.append(name)
    refuse_leftovers(within)
    if beside:
        logging.getLogger("wootz").warning(
            "wootz: leaving out %s, which are not of the language model", _listed(beside)
        )
