"""Loads the native library, which defines `torch.ops.wootz`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from wootz._autograd import note_writes


def _find() -> Path:
    if given := os.environ.get("WOOTZ_LIBRARY"):
        if not Path(given).is_file():
            raise ImportError(f"WOOTZ_LIBRARY is {given}, expected the path of a libwootz_torch.so")
        return Path(given)
    # An editable install has two folders: the sources, and what was built.
    for folder in sys.modules["wootz"].__path__:
        if (library := Path(folder, "libwootz_torch.so")).exists():
            return library
    raise ImportError("Wootz's native library has not been built: run `pip install .` in the repository")


if torch.__version__ < "2.10.0.dev0":
    raise ImportError(f"Wootz needs torch 2.10 or later, and this is {torch.__version__}")
PATH = _find()
torch.ops.load_library(str(PATH))
native = torch.ops.wootz


def _entry(name: str) -> tuple[Any, list[int]]:
    """An op's only overload, and the places of the tensors that it writes."""
    overload = getattr(native, name).default
    arguments = enumerate(overload._schema.arguments)
    return overload, [place for place, own in arguments if own.is_write and own.type.kind() != "ListType"]


_OPS = {
    name: _entry(name)
    for namespace, _, name in (full.partition("::") for full in torch._C._dispatch_get_all_op_names())
    if namespace == "wootz"
}


def _stray(op: Any, args: tuple[Any, ...]) -> str:
    """What is wrong with a tensor that torch found no kernel for."""
    for parameter, given in zip(op.default._schema.arguments, args, strict=False):
        for x in given if isinstance(given, list | tuple) else [given]:
            if isinstance(x, torch.Tensor) and (x.device.type not in ("cpu", "cuda") or x.layout != torch.strided):
                found = f"is on {x.device}" if x.layout == torch.strided else f"has layout {x.layout}"
                return f"{op.__name__}: {parameter.name} {found}, expected a dense tensor on the CPU or a CUDA device"
    return ""


def call(op: Callable[..., Any], *args: Any) -> Any:
    """Calls an op of `native`, and raises its argument errors as ValueError."""
    overload, places = _OPS[op.__name__]
    if places:
        note_writes(op.__name__, [args[place] for place in places if args[place] is not None], args)
    try:
        return overload(*args)
    except RuntimeError as error:
        if not (message := str(error).partition("bad argument: ")[2] or _stray(op, args)):
            raise
    raise ValueError(message)
