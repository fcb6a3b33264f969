"""Loads the native library, which defines `torch.ops.wootz`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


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


def call(op: Callable[..., Any], *args: Any) -> Any:
    """Calls an op of `native`, and raises its argument errors as ValueError."""
    try:
        return op(*args)
    except RuntimeError as error:
        _, marked, message = str(error).partition("bad argument: ")
        if not marked:
            raise
    raise ValueError(message)
