"""Linear layers, with those that bypass vLLM's linear methods: routers, QKV-A and the projection of MTP."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

import wootz
from wootz.formats.format import ALL_NAMES, NAMES
from wootz.integrations.vllm.takeover import Change, leave_if, leave_unless_multiplied, setting, store, stored
from wootz.ops.weights import prefetchable

# By vLLM's class for a checkpoint's scheme, whether that quantises activations.
SCHEMES = {
    "Fp8LinearMethod": True,
    "ModelOptFp8LinearMethod": True,
    "ModelOptFp8PcPtLinearMethod": True,
    "ModelOptFp8PbWoLinearMethod": False,
    "ModelOptNvFp4LinearMethod": True,
    "ModelOptNvFp4W4A16LinearMethod": False,
    "CompressedTensorsW8A8Fp8": True,
    "CompressedTensorsW8A16Fp8": False,
    "CompressedTensorsW4A4Fp4": True,
}


def packing_options(layer: Any, config: Any, quantizes: bool) -> dict[str, Any]:
    leave_if(
        {"its blocks are not 128 by 128": list(getattr(layer, "weight_block_size", None) or [128, 128]) != [128, 128]}
    )
    scheme = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    return {"activations": "auto" if quantizes else "16bit", "power_of_two": scheme.get("scale_fmt") == "ue8m0"}


def checkpoint_tensors(layer: Any, options: dict[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """By their names in a checkpoint."""
    unused = NAMES["input_scale"] if options["activations"] == "16bit" else ()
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
    def __init__(self, original: Any, options: dict[str, Any]) -> None:
        self.original, self.options = original, options

    def create_weights(self, *args: Any, **given: Any) -> None:
        self.original.create_weights(*args, **given)

    def process_weights_after_loading(self, layer: Any) -> None:
        parts = _parts(checkpoint_tensors(layer, self.options), layer.logical_widths)
        packed = wootz.pack(parts, copy=False, **self.options)
        self.spec = packed.spec
        self.names = store(layer, packed.tensors, "weight", [name for name in ALL_NAMES if hasattr(layer, name)])

    def weight(self, layer: Any) -> wootz.PackedWeight:
        return wootz.PackedWeight(stored(layer, self.names), self.spec)


def _route(self: Any, x: Tensor) -> tuple[Tensor, None]:
    x = x.to(self.weight.dtype)
    return wootz.linear(x, prefetchable(self.weight), bias=self.bias, out_dtype=self.out_dtype), None


def _project(self: Any, x: Tensor) -> Any:
    return wootz.linear(x, prefetchable(self.weight), bias=self.bias)


def take(module: Any, config: Any) -> Change | None:
    if type(joining := getattr(module, "eh_proj", None)) is nn.Linear:
        leave_unless_multiplied(joining.weight.dtype, config)
        return setting(joining, forward=_project)
    if not isinstance(module, LinearBase | ParallelLMHead):
        return None
    leave_unless_multiplied(module.params_dtype, config)
    method = module.quant_method
    if type(method) is UnquantizedEmbeddingMethod:
        return setting(module, quant_method=HeadMethod())
    if type(method) is UnquantizedLinearMethod:
        leave_if({"its weight is no matrix": module.weight.dim() != 2})
        if type(module) is GateLinear:
            return setting(module, quant_method=DenseMethod(), forward=_route)
        return setting(module, quant_method=DenseMethod(), _use_min_latency_gemm=False)

    scheme = type(getattr(module, "scheme", method)).__name__
    leave_if({f"its scheme is {scheme}": scheme not in SCHEMES or "Transform" in type(method).__name__})
    # MLA reads this weight back by multiplying with the identity.
    quantizes = SCHEMES[scheme] and not getattr(module, "prefix", "").endswith("kv_b_proj")
    return setting(
        module, quant_method=PackedMethod(method, packing_options(module, config, quantizes)), input_quant_key=None
    )
