"""Native kernels for LLM inference."""

from typing import TYPE_CHECKING, Any

from wootz.memory import free_memory
from wootz.ops.activation import (
    fatrelu_and_mul,
    gelu_and_mul,
    gelu_fast,
    gelu_new,
    gelu_quick,
    gelu_tanh_and_mul,
    mul_and_silu,
    silu_and_mul,
    swigluoai_and_mul,
)
from wootz.ops.attention import attention
from wootz.ops.linear import linear
from wootz.ops.norm import rms_norm
from wootz.ops.packing import pack
from wootz.ops.permute import permute_cols
from wootz.ops.quantize import Quantized, Quantizer, quantize
from wootz.ops.rope import rope
from wootz.ops.sample import sample
from wootz.ops.weights import PackedWeight, WeightSpec
from wootz.runtime import fence, info, settings

if TYPE_CHECKING:
    from wootz.model import Model as Model
    from wootz.model import load as load

__version__: str = info("cpu")["version"]

__all__ = [
    "PackedWeight",
    "Quantized",
    "Quantizer",
    "WeightSpec",
    "attention",
    "fatrelu_and_mul",
    "fence",
    "free_memory",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "info",
    "linear",
    "mul_and_silu",
    "pack",
    "permute_cols",
    "quantize",
    "rms_norm",
    "rope",
    "sample",
    "settings",
    "silu_and_mul",
    "swigluoai_and_mul",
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
