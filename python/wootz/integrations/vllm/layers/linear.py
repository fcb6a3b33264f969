"""Linear layers, with those that bypass vLLM's linear methods: routers, QKV-A and the projection of MTP."""

import ast
import functools
import inspect
import sys
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.models.utils import PPMissingLayer

import wootz
from wootz.formats.format import ALL_NAMES, NAMES
from wootz.formats.schemes import INT4_GROUPS
from wootz.integrations.vllm.layers.takeover import Change, leave_unless_multiplied, setting, store, stored
from wootz.integrations.vllm.switch import Left, leave_if
from wootz.ops.weights import prefetchable

LAYERS = (
    "ReplicatedLinear", "ColumnParallelLinear", "MergedColumnParallelLinear", "QKVParallelLinear", "RowParallelLinear",
    "ParallelLMHead", "GateLinear", "DeepSeekV2FusedQkvAProjLinear",
)  # fmt: skip

# By vLLM's class for a checkpoint's scheme, whether that quantises activations.
SCHEMES = {
    "Fp8LinearMethod": True,
    "CompressedTensorsW8A8Fp8": True,
    "CompressedTensorsW8A16Fp8": False,
    "CompressedTensorsW4A4Fp4": True,
    "CompressedTensorsW4A4Mxfp4": False,
    "CompressedTensorsWNA16": False,
    "AutoAWQLinearMethod": False,
    "AutoAWQMarlinLinearMethod": False,
    "AutoGPTQLinearMethod": False,
}
MODELOPT_WEIGHTS = ("kFp8StaticTensorSym", "kFp8StaticChannelSym", "kFp8Static128BlockSym", "kNvfp4Static")


def leave_other_integers(scheme: Any) -> None:
    about = getattr(scheme, "quant_config", scheme)
    bits, group = getattr(about, "weight_bits", getattr(about, "num_bits", 0)), getattr(about, "group_size", None)
    leave_if({f"it has {bits} bits in groups of {group}": bits and (bits != 4 or group not in INT4_GROUPS)})
    leave_if({"its activations are quantised": bits and getattr(about, "input_quant", None)})


def _quantizes(module: Any) -> bool:
    """Whether its scheme quantises activations."""
    method, scheme = module.quant_method, getattr(module, "scheme", module.quant_method)
    if (name := type(scheme).__name__) == "ModelOptLinearMethod":
        if scheme.spec.weight in [getattr(quant_utils, key) for key in MODELOPT_WEIGHTS]:
            return scheme.spec.activation is not None
    elif name in SCHEMES and "Transform" not in type(method).__name__:
        leave_other_integers(scheme)
        return SCHEMES[name] and not getattr(scheme, "use_a16", False)
    raise Left(f"its scheme is {name}")


@functools.cache
def _opened_in(source: str) -> frozenset[str]:
    """The x of each `.x.weight` and the like in a Python module, which does more with that layer than call it."""
    nodes = ast.walk(ast.parse(inspect.getsource(sys.modules[source])))
    inside = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr in (*ALL_NAMES, "scheme"))
    return frozenset(node.value.attr for node in inside if isinstance(node.value, ast.Attribute))


def is_read_directly(module: Any, model: nn.Module) -> bool:
    if not hasattr(model, "_wootz_opened"):
        classes = {own for each in model.modules() for own in type(each).__mro__ if issubclass(own, nn.Module)}
        sources = {
            own.__module__
            for own in classes
            if not own.__module__.startswith(("torch.", "vllm.model_executor.layers."))
        }
        opened = frozenset().union(*map(_opened_in, sources))
        vars(model)["_wootz_opened"] = {own for name, own in model.named_modules() if name.rpartition(".")[2] in opened}
    return module in vars(model)["_wootz_opened"]


def packing_options(layer: Any, config: Any, quantizes: bool) -> dict[str, Any]:
    leave_if(
        {"its blocks are not 128 by 128": list(getattr(layer, "weight_block_size", None) or [128, 128]) != [128, 128]}
    )
    scheme = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    return {"activations": "auto" if quantizes else "16bit", "power_of_two": scheme.get("scale_fmt") == "ue8m0"}


def checkpoint_tensors(layer: Any, options: dict[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """By their names in a checkpoint. vLLM takes only symmetric GPTQ, and ignores its zero points."""
    unused = NAMES["shape"] + NAMES["input_scale"] * (options["activations"] == "16bit")
    unused += NAMES["zeros"] * ("GPTQ" in type(layer.quant_method.original).__name__)
    found = {name: getattr(layer, prefix + name, None) for name in ALL_NAMES if name not in unused}
    return {name: tensor.data for name, tensor in found.items() if tensor is not None}


def _parts(tensors: dict[str, Tensor], widths: list[int]) -> list[dict[str, Tensor]]:
    """The layers that vLLM has fused, if each has scales of its own. vLLM itself would keep only the largest."""
    each = {name for name, tensor in tensors.items() if tensor.shape == (len(widths),)}
    for name in each:  # A layer that was stored fused has filled only some of them.
        tensors[name] = tensors[name].where(tensors[name] > 0, tensors[name].max())
    if each <= set(NAMES["input_scale"]):
        return [{name: tensor.max() if name in each else tensor for name, tensor in tensors.items()}]
    pieces = (tensor if name in each else tensor.split(widths) for name, tensor in tensors.items())
    return [dict(zip(tensors, own, strict=True)) for own in zip(*pieces, strict=True)]


class _Dense:
    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def weight(self, layer: Any) -> wootz.PackedWeight:
        return prefetchable(layer.weight)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return wootz.linear(x, self.weight(layer), bias=bias)


class DenseMethod(_Dense, UnquantizedLinearMethod):  # type: ignore[misc]
    pass


class HeadMethod(_Dense, UnquantizedEmbeddingMethod):  # type: ignore[misc]
    pass


class PackedMethod(_Dense, LinearMethodBase):  # type: ignore[misc]
    packs = True

    def __init__(self, original: Any, options: dict[str, Any]) -> None:
        self.original, self.options = original, options

    def create_weights(self, *args: Any, **given: Any) -> None:
        self.original.create_weights(*args, **given)

    def process_weights_after_loading(self, layer: Any) -> None:
        parts = _parts(
            checkpoint_tensors(layer, self.options), getattr(layer, "logical_widths", layer.output_partition_sizes)
        )
        packed = wootz.pack(parts, copy=False, **self.options)
        self.spec = packed.spec
        self.names = store(layer, packed.tensors, "weight", [name for name in ALL_NAMES if hasattr(layer, name)])

    def weight(self, layer: Any) -> wootz.PackedWeight:
        return wootz.PackedWeight(stored(layer, self.names), self.spec)


def _route(self: Any, x: Tensor) -> Any:
    x = x.to(self.weight.dtype)
    return self._return(wootz.linear(x, prefetchable(self.weight), bias=self.bias, out_dtype=self.out_dtype))


def _project(self: Any, x: Tensor) -> Any:
    return wootz.linear(x, prefetchable(self.weight), bias=self.bias)


def take(module: Any, model: Any, config: Any) -> Change | None:
    if type(joining := getattr(module, "eh_proj", None)) is nn.Linear:
        leave_unless_multiplied(joining.weight.dtype, config)
        return setting(joining, forward=_project)
    if not isinstance(module, LinearBase | ParallelLMHead) or isinstance(module, PPMissingLayer):
        return None
    kind, method = type(module).__name__, type(module.quant_method).__name__
    leave_unless_multiplied(module.params_dtype, config)
    leave_if(
        {
            f"it is a {kind}": kind not in LAYERS or getattr(module, "is_bmm", False),
            "a kernel was named": config.kernel_config.linear_backend != "auto",
        }
    )
    if method == "UnquantizedEmbeddingMethod":
        return setting(module, quant_method=HeadMethod())
    if method in ("UnquantizedLinearMethod", "_GateLinearMethod"):
        leave_if({"its weight is no matrix": module.weight.dim() != 2})
        if type(module) is GateLinear:
            return setting(module, quant_method=DenseMethod(), forward=_route)
        return setting(module, quant_method=DenseMethod(), _use_min_latency_gemm=False)

    # MLA reads this weight back by multiplying with the identity.
    quantizes = _quantizes(module) and not getattr(module, "prefix", "").endswith("kv_b_proj")
    read = is_read_directly(module, model) or getattr(module, "_retain_weight_for_gather", False)
    leave_if({"the model reads its weight": read})
    packed = PackedMethod(module.quant_method, packing_options(module, config, quantizes))
    return setting(module, quant_method=packed, _input_quant_key=None)
