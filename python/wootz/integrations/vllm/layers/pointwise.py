"""Activations, norms and rope. Wootz's run whatever vLLM's `custom_ops` says."""

import re
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding, RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

import wootz
from wootz.integrations.vllm.layers.takeover import Change, setting
from wootz.integrations.vllm.ops import rotary_embedding
from wootz.integrations.vllm.switch import leave_if

_ACTIVATIONS = {
    activation.SiluAndMul: lambda self, x: wootz.silu_and_mul(x),
    activation.MulAndSilu: lambda self, x: wootz.mul_and_silu(x),
    activation.GeluAndMul: lambda self, x: (
        wootz.gelu_and_mul if self.approximate == "none" else wootz.gelu_tanh_and_mul
    )(x),
    activation.FatreluAndMul: lambda self, x: wootz.fatrelu_and_mul(x, self.threshold),
    activation.SwigluOAIAndMul: lambda self, x: wootz.swigluoai_and_mul(x, self.alpha, self.limit),
    activation.NewGELU: lambda self, x: wootz.gelu_new(x),
    activation.FastGELU: lambda self, x: wootz.gelu_fast(x),
    activation.QuickGELU: lambda self, x: wootz.gelu_quick(x),
}


def take_activation(module: Any, model: Any, config: Any) -> Change | None:
    return setting(module, _forward_method=_ACTIVATIONS[type(module)]) if type(module) in _ACTIVATIONS else None


def _normalize(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    weight = self.weight if self.has_weight else None
    if any(own is not None and own.dtype != x.dtype for own in (weight, residual)):
        return self.forward_native(x, residual)
    y = wootz.rms_norm(x, weight, self.variance_epsilon, residual=residual)
    return y if residual is None else (y, residual)


def take_norm(module: Any, model: Any, config: Any) -> Change | None:
    if not isinstance(module, RMSNorm):
        return None
    kind = type(module).__name__
    leave_if(
        {
            f"it is a {kind}": kind not in ("RMSNorm", "TPAwareRMSNorm"),
            "it measures a part of each row": module.variance_size_override,
        }
    )
    return setting(module, _forward_method=_normalize)


def _rotate(
    self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    table = self.cos_sin_cache if self.cos_sin_cache.dtype == torch.float32 else self._match_cos_sin_cache_dtype(query)
    places = positions if offsets is None else positions + offsets
    rotary_embedding(places, query, key, self.head_size, table, self.is_neox_style)
    return query, key


def _name_of(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def take_rope(module: Any, model: Any, config: Any) -> Change | None:
    leave_if({"it is transformers' own": re.fullmatch(r"transformers\..*RotaryEmbedding", _name_of(module))})
    if not isinstance(module, RotaryEmbeddingBase):
        return None
    known = RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native
    leave_if({f"it is a {type(module).__name__}": type(module).forward_native not in known})
    return setting(module, _forward_method=_rotate)
