"""Finds the modules of a model that Wootz can run, and mixes `layers` into their classes."""

import functools
from typing import Any, TypeVar

from torch import nn

from wootz.integrations.transformers import layers
from wootz.integrations.transformers.attention import FAMILIES, NAME
from wootz.integrations.transformers.fusion import join

Model = TypeVar("Model", bound=nn.Module)


def check_family(config: Any) -> None:
    if (family := getattr(config, "model_type", None)) not in FAMILIES:
        raise ValueError(f"patch: the model's type is {family!r}, expected one of {', '.join(FAMILIES)}")


def mixin_for(module: nn.Module, config: Any) -> Any:
    """None for a module that stays as it is."""
    kind = type(module)
    if "forward" in module.__dict__:  # accelerate has bound the original.
        return None
    if kind is nn.Linear:
        return layers.Linear
    if not kind.__module__.startswith(f"transformers.models.{config.model_type}."):
        return None
    mixins: dict[str, Any] = {"RMSNorm": layers.Norm}
    if config.hidden_act in ("silu", "swish"):
        mixins |= {"MLP": layers.Mlp, "Experts": layers.Experts}
    if config.model_type != "deepseek_v3":
        mixins |= {"Attention": layers.Attention, "RotaryEmbedding": layers.Rotary}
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
            for role in ("weight", "bias"):
                if all(isinstance(own, layers.Linear) and type(getattr(own, role)) is nn.Parameter for own in linears):
                    join([getattr(own, role) for own in linears])
    model.set_attn_implementation(NAME)  # type: ignore[operator]
    return model
