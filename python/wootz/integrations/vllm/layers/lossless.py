"""The bfloat16 weights of vLLM's own linear layers and tied embeddings, made lossless."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

import wootz
from wootz.formats.lossless import LOSSLESS
from wootz.integrations.vllm.layers.linear import DenseMethod, HeadMethod, is_read_directly
from wootz.integrations.vllm.layers.takeover import refuse_saving
from wootz.integrations.vllm.switch import MISFIT

[FORMAT] = LOSSLESS.names


class LosslessMethod(QuantizeMethodBase):  # type: ignore[misc]
    """The layer keeps its parameter, whose elements are still bfloat16 for code that only asks for that."""

    packs = True

    def __init__(self, spec: wootz.WeightSpec) -> None:
        self.spec = spec

    def create_weights(self, *args: Any, **given: Any) -> None:
        raise NotImplementedError("it takes over weights that have been read")

    def weight(self, stored: Tensor) -> wootz.PackedWeight:
        return wootz.PackedWeight((stored.view(torch.uint8),), self.spec)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        return wootz.linear(x, self.weight(layer.weight), bias=bias)

    def embedding(self, layer: Any, tokens: Tensor) -> Tensor:
        rows = self.weight(layer.weight).dequantize(rows=tokens.flatten(), dtype=torch.bfloat16)
        return rows.view(*tokens.shape, self.spec.k)

    def reload(self, load: Callable[..., Any], parameter: nn.Parameter, *args: Any, **given: Any) -> Any:
        """vLLM's own loader writes its part of a plain copy, which is packed again if it fits."""
        stored = parameter.data
        parameter.data = (w := self.weight(stored)).dequantize(dtype=torch.bfloat16)
        try:
            result, values = load(parameter, *args, **given), parameter.data
        finally:
            parameter.data = stored
        try:
            wootz.pack(values, FORMAT, out=w)
        except ValueError:
            raise ValueError(MISFIT) from None
        return result


def _can_change(module: Any, model: nn.Module, config: Any) -> bool:
    """Routers gain nothing. Drafts borrow the embedding and the head, and read their weights."""
    method, about = type(getattr(module, "quant_method", None)), config.model_config
    if method in (HeadMethod, UnquantizedEmbeddingMethod):
        if config.speculative_config or config.lora_config or about.head_dtype != about.dtype:
            return False
    elif method is not DenseMethod or type(module).__name__ in ("GateLinear", "ReplicatedLinear"):
        return False
    is_bare = hasattr(module.weight, "weight_loader") and not getattr(module, "prefix", "").endswith("kv_b_proj")
    return module.weight.dtype == torch.bfloat16 and is_bare and not is_read_directly(module, model)


def convert(model: nn.Module, config: Any, least_values: float) -> None:
    """Once the model is whole, and its ties are settled."""
    owners = collections.defaultdict[int, list[Any]](list)
    for module in model.modules():
        if isinstance(weight := module._parameters.get("weight"), Tensor) and weight.numel() >= least_values:
            owners[weight.data_ptr()].append(module)
    for modules in owners.values():
        parameter = modules[0].weight
        if not all(own.weight is parameter and _can_change(own, model, config) for own in modules):
            continue
        if all(type(own.quant_method) is UnquantizedEmbeddingMethod for own in modules):  # Nothing multiplies by it.
            continue
        if (packed := wootz.pack(parameter.data, FORMAT, copy=False)).is_plain:
            continue
        method = LosslessMethod(packed.spec)
        parameter.data = packed.tensors[0].view(torch.bfloat16)
        parameter.weight_loader = functools.partial(method.reload, parameter.weight_loader)
        for module in modules:
            vars(module).update(quant_method=method, _skip_layerwise_reload=True, use_fused_embedding=False)
            refuse_saving(module)
