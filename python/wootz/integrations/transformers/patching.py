"""`patch`, which mixes `layers` into the classes of the modules that are recognised."""

import logging
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from wootz.formats.quantize import FP8, FP8_RANGE
from wootz.formats.schemes import ACTIVATIONS
from wootz.integrations.transformers import layers
from wootz.integrations.transformers.attention import IMPLEMENTATIONS
from wootz.integrations.transformers.fusion import join
from wootz.integrations.transformers.packing import pack_weights
from wootz.integrations.transformers.recognition import choose_attention, mix_into, mixin_for
from wootz.integrations.transformers.reporting import report

Model = TypeVar("Model", bound=nn.Module)


def check_activations(activations: str) -> None:
    if activations not in ACTIVATIONS:
        raise ValueError(f"activations is {activations!r}, expected one of {', '.join(ACTIVATIONS)}")


def _holds_fp8_codes(weight: Tensor) -> bool:
    """Trained floats are not all exact in FP8, and are far from its range."""
    if type(weight) is not nn.Parameter or weight.dim() < 2 or weight.is_meta or not weight.is_floating_point():
        return False
    first_row = weight.flatten(0, -2)[:1].float()
    exact = first_row.any() and first_row.to(FP8).float().equal(first_row)
    return bool(exact and weight.float().abs().max() > FP8_RANGE / 4)


@torch.no_grad()
def _check_scales_were_read(model: nn.Module, config: Any) -> None:
    """Without a quantizer for a checkpoint, transformers takes its FP8 codes for weights, and drops their scales."""
    unread = isinstance(getattr(config, "quantization_config", None), dict)  # A quantizer makes it an object.
    if unread or (not hasattr(config, "quantization_config") and any(map(_holds_fp8_codes, model.parameters()))):
        raise ValueError(
            "patch: the model is of a quantised checkpoint, and was loaded without its scales. Import WootzConfig from "
            "wootz.integrations.transformers, and load it with quantization_config=WootzConfig()"
        )


def _align(module: nn.Module) -> None:
    """transformers leaves weights where they lie in a mapped file, and old files have them at any address."""
    for own in module.parameters(recurse=False):
        if type(own) is nn.Parameter and own.data_ptr() % own.itemsize:
            own.data = own.data.clone()


def _mix(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    if (implementation := choose_attention(model, config).implementation) in IMPLEMENTATIONS:
        config._attn_implementation = implementation
    mixins = {own: mixin for own in model.modules() if not isinstance(own, layers.Mixin) and (mixin := mixin_for(own))}
    rotates = any(issubclass(own, layers.Attention) for own in mixins.values())
    for module, mixin in mixins.items():
        if rotates or mixin is not layers.Rotary:  # Only our attention has a use for what that adds.
            mix_into(module, mixin)
            _align(module)
    for module in model.modules():
        if isinstance(module, layers.Fusing):
            linears = [getattr(module, name) for name in module.fused]
            if all(isinstance(own, layers.Linear) for own in linears):
                join(linears)


def patch(model: Model, *, quantize: str | None = None, activations: str = "auto") -> Model:
    """Runs a transformers model on Wootz's kernels, wherever gradients are off, as in `generate`.

    It takes the layers that it recognises exactly, leaves the others as they are, and logs which are which. The model
    is changed in place, and returned. Without `quantize`, its parameters keep their names, values and size.

    Args:
        quantize: A format of `wootz.pack`, to which the linear layers and experts of the decoder's layers are rounded.
            Their float weights are freed. The LM head and routers keep theirs.
        activations: With `quantize`, as for `wootz.load`.
    """
    config: Any = getattr(model, "config", None)
    if not isinstance(model, nn.Module) or not isinstance(config, PreTrainedConfig):
        raise ValueError(f"patch: model is a {type(model).__name__}, expected a transformers model")
    check_activations(activations)
    if quantize is None and activations != "auto":
        raise ValueError(f"patch: activations is {activations!r}, expected it only with quantize=")
    _check_scales_were_read(model, config)
    if quantize is not None:
        pack_weights(model, quantize, activations)
    _mix(model)
    logging.getLogger("wootz").warning("%s", report(model))
    return model
