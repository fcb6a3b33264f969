"""Native kernels for LLM inference."""

from typing import TYPE_CHECKING, Any

from wootz.memory import free_memory
from wootz.ops.activation import silu_and_mul
from wootz.ops.attention import attention
from wootz.ops.linear import linear
from wootz.ops.norm import rms_norm
from wootz.ops.packing import PackedWeight, WeightSpec, pack
from wootz.ops.rope import rope
from wootz.ops.sample import sample
from wootz.runtime import fence, info, settings

if TYPE_CHECKING:
    from wootz.model import Model as Model
    from wootz.model import load as load

__version__: str = info("cpu")["version"]

__all__ = [
    "PackedWeight",
    "WeightSpec",
    "attention",
    "fence",
    "free_memory",
    "info",
    "linear",
    "pack",
    "rms_norm",
    "rope",
    "sample",
    "settings",
    "silu_and_mul",
]


def __getattr__(name: str) -> Any:
    """Imports the runner on first use: the ops need torch alone."""
    if name not in ("Model", "load"):
        raise AttributeError(f"module 'wootz' has no attribute {name!r}")
    try:
        from wootz import model
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"running models needs {error.name}: pip install 'wootz[models]'") from error
    return getattr(model, name)
