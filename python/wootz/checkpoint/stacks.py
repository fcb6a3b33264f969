"""Experts that a checkpoint has in one tensor, seen as experts that are saved one by one."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

View = Callable[[Tensor], Tensor]

# By a stack's suffix, the name of an expert's tensor.
ROLES = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_blocks": "weight",
    "_scales": "weight_scale",
    "_bias": "bias",
}
_STACK = re.compile(rf"(.*\.experts)\.(gate_up|down)_proj({'|'.join(ROLES)})")
_DIMENSIONS = {"_blocks": 4, "_bias": 2}
_MOST_EXPERTS = 4096
BLOCK_BYTES = 16  # Of MXFP4's groups, which have a dimension of their own.


def _expert(index: int, rows: slice, transposed: bool, stack: Tensor) -> Tensor:
    own = stack[index].T if transposed else stack[index]
    return own[rows].flatten(1) if own.dim() == 3 else own[rows]


def unstacked(name: str, shape_of: Callable[[], Sequence[int]], interleaved: bool) -> Iterator[tuple[str, View | None]]:
    """Any other tensor stays as it is. If `interleaved`, gates and values alternate, and floats are [experts, K, N]."""
    match = _STACK.fullmatch(name)
    shape = shape_of() if match else []
    if not match or len(shape) != _DIMENSIONS.get(match[3], 3) or shape[0] > _MOST_EXPERTS:
        yield name, None
        return
    gate, up = (
        (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(shape[1] // 2), slice(shape[1] // 2, None))
    )
    rows = {"down": slice(None)} if match[2] == "down" else {"gate": gate, "up": up}
    for index in range(shape[0]):
        for role, own in rows.items():
            view = partial(_expert, index, own, interleaved and not match[3])
            yield f"{match[1]}.{index}.{role}_proj.{ROLES[match[3]]}", view


def interleave(prefix: str, experts: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The way back, for a layer's experts in floats or in MXFP4."""
    count = sum(name.endswith(".down_proj.weight") for name in experts)
    quantized = f"{prefix}.0.down_proj.weight_scale" in experts
    for suffix in ("_blocks", "_scales", "_bias") if quantized else ("", "_bias"):
        gate, up, down = (
            torch.stack([experts[f"{prefix}.{index}.{role}_proj.{ROLES[suffix]}"] for index in range(count)])
            for role in ("gate", "up", "down")
        )
        for role, stack in ("gate_up", torch.stack([gate, up], 2).flatten(1, 2)), ("down", down):
            blocked = stack.unflatten(2, (-1, BLOCK_BYTES)) if suffix == "_blocks" else stack
            yield f"{prefix}.{role}_proj{suffix}", blocked if suffix else blocked.mT.contiguous()
