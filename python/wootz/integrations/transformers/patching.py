"""Finds the modules of a model that Wootz can run, and mixes `layers` into their classes."""

import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from wootz.formats.quantize import FP8, FP8_RANGE
from wootz.integrations.transformers import layers
from wootz.integrations.transformers.attention import NAME, PATCHABLE
from wootz.integrations.transformers.fusion import join

Model = TypeVar("Model", bound=nn.Module)


def check_family(config: Any) -> None:
    if (family := getattr(config, "model_type", None)) not in PATCHABLE:
        raise ValueError(f"patch: the model's type is {family!r}, expected one of {', '.join(PATCHABLE)}")


def _holds_fp8_codes(weight: Tensor) -> bool:
    """Trained floats are not all exact in FP8, and are far from its range."""
    if weight.dim() < 2 or weight.is_meta or not weight.is_floating_point() or not weight.numel():
        return False
    first_row = weight[(0,) * (weight.dim() - 1)].float()
    return first_row.to(FP8).float().equal(first_row) and bool(weight.float().abs().max() > FP8_RANGE / 4)


@torch.no_grad()
def _check_scales_were_read(model: nn.Module, config: Any) -> None:
    """Without a quantizer for a checkpoint, transformers takes its FP8 codes for weights, and drops their scales."""
    unread = isinstance(getattr(config, "quantization_config", None), dict)  # A quantizer makes it an object.
    if unread or (not hasattr(config, "quantization_config") and any(map(_holds_fp8_codes, model.parameters()))):
        raise ValueError(
            "patch: the model is of a quantised checkpoint, and was loaded without its scales. For ModelOpt's, import "
            "ModelOptConfig from wootz.integrations.transformers, and load it with quantization_config=ModelOptConfig()"
        )


def mixin_for(module: nn.Module, config: Any) -> Any:
    """None for a module that stays as it is."""
    kind = type(module)
    if "forward" in module.__dict__:  # accelerate has bound the original.
        return None
    if kind is nn.Linear:
        return layers.Linear
    if not kind.__module__.startswith(f"transformers.models.{config.model_type}."):
        return None
    mixins: dict[str, Any] = {
        "RMSNorm": layers.Norm,
        "RotaryEmbedding": layers.Rotary,
        "ForCausalLM": layers.Generating,
    }
    if config.hidden_act in ("silu", "swish"):
        mixins |= {"MLP": layers.Mlp, "Experts": layers.Experts}
    if hasattr(module, "k_proj"):  # MLA has none.
        mixins["Attention"] = layers.Attention
    return next((mixin for ending, mixin in mixins.items() if kind.__name__.endswith(ending)), None)


@functools.cache
def _mixed(mixin: type, original: type) -> type:
    """It keeps the name, by which transformers knows some modules."""
    return type(original.__name__, (mixin, original), {"__module__": __name__})


def patch(model: Model) -> Model:
    """Runs a transformers model on Wootz's kernels, wherever gradients are off, as in `generate`.

    It changes the model in place, and returns it. Parameters keep their names and values, and take no more memory.
    """
    config: Any = getattr(model, "config", None)
    check_family(config)
    _check_scales_were_read(model, config)
    mixins = {module: mixin_for(module, config) for module in model.modules()}
    # Only our attention understands what our rotary embedding gives.
    whole = all(mixin for module, mixin in mixins.items() if hasattr(module, "o_proj"))
    for module, mixin in mixins.items():
        if mixin and (whole or mixin is not layers.Rotary):
            original: Any = type(module)
            module.__class__ = _mixed(mixin, original)
    for module in model.modules():
        if isinstance(module, layers.Fusing):
            linears = [getattr(module, name) for name in module.fused]
            if all(isinstance(own, layers.Linear) for own in linears):
                join(linears)
    if config._attn_implementation != "eager":  # That alone gives attention's weights, which is why it is asked for.
        model.set_attn_implementation(NAME)  # type: ignore[operator]
    return model
