"""How a checkpoint says that it is quantised."""

from pathlib import Path
from typing import Any

from wootz.checkpoint.files import CheckpointError, read_json

_MODELOPT_METHODS = ("modelopt", "modelopt_fp4")
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")


def _declared(folder: Path) -> tuple[Path, Any]:
    if (path := folder / "hf_quant_config.json").exists():
        stored = read_json(path)
        return path, stored.get("quantization", stored)
    return (path := folder / "config.json"), read_json(path).get("quantization_config")


def check_scheme(folder: Path) -> None:
    """Refuses a scheme that Wootz lacks, by name.

    Which layers are quantised is read from their tensors, so no ignore list can be misread.
    """
    path, scheme = _declared(folder)
    if scheme is None:
        return
    if not isinstance(scheme, dict):
        raise CheckpointError(f"{path}: the quantisation config is {scheme!r}, expected an object")
    if (method := str(scheme.get("quant_method", "modelopt")).lower()) not in _MODELOPT_METHODS:
        raise CheckpointError(f"{path}: the quantisation method is {method!r}, expected 'modelopt'")
    algorithm = scheme.get("quant_algo")
    if algorithm is not None and str(algorithm).upper() not in _MODELOPT_ALGORITHMS:
        raise CheckpointError(f"{path}: quant_algo is {algorithm!r}, expected one of {', '.join(_MODELOPT_ALGORITHMS)}")
