"""Native kernels for LLM inference.

The functions below are the kernels, and need only torch. These run whole models, and need `pip install wootz[models]`:

load(name_or_folder, *, quantize=None, device=None, dtype=None, ...) -> Model
    Loads a model from a folder or from the Hugging Face hub. See `help(wootz.load)` and `help(wootz.Model)`.

        model = wootz.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(model.chat([{"role": "user", "content": "What is the capital of France?"}]).text)

patch(model, ...) -> model
    Makes a transformers model run on Wootz's kernels. See `help(wootz.patch)`.

        model = wootz.patch(transformers.AutoModelForCausalLM.from_pretrained(name))
"""

import importlib
from typing import TYPE_CHECKING, Any

from wootz.formats.format import WeightSpec
from wootz.formats.quantize import Quantized, Quantizer, quantize
from wootz.memory import free_memory
from wootz.ops.activation import (
    fatrelu_and_mul,
    gate,
    gelu_and_mul,
    gelu_fast,
    gelu_new,
    gelu_quick,
    gelu_tanh_and_mul,
    mul_and_silu,
    silu_and_mul,
    swigluoai_and_mul,
)
from wootz.ops.attention import attention, attention_plan, merge_attn_states, mla_attention
from wootz.ops.cache import gather_cache, write_cache
from wootz.ops.collective import Reduction, all_reduce
from wootz.ops.delta import delta_rule
from wootz.ops.experts import ExpertsSpec, PackedExperts, pack_experts
from wootz.ops.linear import linear
from wootz.ops.lora import lora
from wootz.ops.moe import moe, moe_batched, route
from wootz.ops.norm import Norm, rms_norm
from wootz.ops.packing import pack
from wootz.ops.permute import permute_cols
from wootz.ops.rope import mla_rope, rope
from wootz.ops.sample import penalize, sample
from wootz.ops.weights import PackedWeight
from wootz.ranks.peers import Peers
from wootz.runtime import fence, info, settings

if TYPE_CHECKING:
    from wootz.integrations.transformers import patch as patch
    from wootz.runner.loading import load as load
    from wootz.runner.model import Model as Model
    from wootz.runner.prompt_cache import PromptCache as PromptCache
    from wootz.runner.request import Reply as Reply

__version__: str = info("cpu")["version"]

__all__ = [
    "ExpertsSpec",
    "Norm",
    "PackedExperts",
    "PackedWeight",
    "Peers",
    "Quantized",
    "Quantizer",
    "Reduction",
    "WeightSpec",
    "all_reduce",
    "attention",
    "attention_plan",
    "delta_rule",
    "fatrelu_and_mul",
    "fence",
    "free_memory",
    "gate",
    "gather_cache",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "info",
    "linear",
    "lora",
    "merge_attn_states",
    "mla_attention",
    "mla_rope",
    "moe",
    "moe_batched",
    "mul_and_silu",
    "pack",
    "pack_experts",
    "penalize",
    "permute_cols",
    "quantize",
    "rms_norm",
    "rope",
    "route",
    "sample",
    "settings",
    "silu_and_mul",
    "swigluoai_and_mul",
    "write_cache",
]


# Not in `__all__` or `dir`, or `help(wootz)` and `from wootz import *` would fail without transformers.
_LAZY = {
    "Model": "wootz.runner.model",
    "PromptCache": "wootz.runner.prompt_cache",
    "Reply": "wootz.runner.request",
    "load": "wootz.runner.loading",
    "patch": "wootz.integrations.transformers",
}


def __getattr__(name: str) -> Any:
    """Imports these on first use: the ops need torch alone."""
    if name not in _LAZY:
        raise AttributeError(f"module 'wootz' has no attribute {name!r}")
    try:
        module = importlib.import_module(_LAZY[name])
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"running models needs {error.name}: pip install 'wootz[models]'") from error
    return getattr(module, name)
