"""Loads the native library, which defines `torch.ops.wootz`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def _load() -> None:
    if torch.__version__ < "2.10.0.dev0":
        raise ImportError(f"Wootz needs torch 2.10 or later, and this is {torch.__version__}")
    # An editable install has two folders: the sources, and what was built.
    for folder in sys.modules["wootz"].__path__:
        if (library := Path(folder, "libwootz_torch.so")).exists():
            torch.ops.load_library(str(library))
            return
    raise ImportError("Wootz's native library has not been built: run `pip install .` in the repository")


_load()
native = torch.ops.wootz


def call(op: Callable[..., Any], *args: Any) -> Any:
    """Calls an op of `native`, and raises its argument errors as ValueError."""
    try:
        return op(*args)
    except RuntimeError as error:
        _, marked, message = str(error).partition("bad argument: ")
        if not marked:
            raise
    raise ValueError(message)
