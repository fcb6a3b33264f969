"""What the parts of the plugin share."""

import functools
import os
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wootz.formats import FORMATS
from wootz.integrations.vllm.plugin import SWITCH, read_switch
from wootz.runtime import has_blackwell_kernel

# A part looks at a module. It gives None if the module is not its kind, and raises `Left` if it cannot take it.
# Otherwise it gives the change, which is made only when all the modules have been seen.
Change = Callable[[], None]


class Left(Exception):
    """The reason why vLLM keeps a module."""


def leave_if(reasons: Mapping[str, object]) -> None:
    for reason, holds in reasons.items():
        if holds:
            raise Left(reason)


def leave_unless_multiplied(dtype: torch.dtype, config: Any) -> None:
    on_cpu = config.device_config.device_type == "cpu"
    leave_if({f"the dtype is {dtype}": dtype not in (torch.bfloat16, torch.float16, *[torch.float32] * on_cpu)})


def _precision_of(module: Any) -> str:
    """Of the activations of a linear layer or of experts, if a kernel for that is on."""
    layer = getattr(module, "routed_experts", module)
    named = {name.removeprefix("w13_"): tensor for name, tensor in layer.named_parameters(recurse=False)}
    weight = named.get("weight", named.get("weight_packed"))
    scheme = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    if weight is None or re.search("A16|Wo", type(scheme).__name__) or getattr(scheme, "use_a16", False):
        return "16bit"
    return next((own.precision for own in FORMATS.values() if weight.dtype in own.dtypes), "16bit")


def leave_unless_native(part: str, module: Any, about: dict[str, Any]) -> None:
    """`about` is the device's `wootz.info`. The portable kernels are not known to be faster than vLLM's."""
    native = {"cpu", "wgmma"} & {*about["features"]} or has_blackwell_kernel(about, part, _precision_of(module))
    _, forced = read_switch(os.environ.get(SWITCH, ""))
    leave_if({f"no kernel of Wootz's own for {about['arch']} is on": not native and not forced})


def setting(module: nn.Module, **values: Any) -> Change:
    """A function becomes a method of this one module."""

    def change() -> None:
        for name, value in values.items():
            module._modules.pop(name, None)  # Some of vLLM's methods are modules, and ours are not.
            setattr(module, name, types.MethodType(value, module) if isinstance(value, types.FunctionType) else value)

    return change


@functools.cache
def mixed(mixin: Any, original: Any) -> Any:
    """A subclass with the mixin's methods. With a second base, an object could not always change to it."""
    methods = {name: value for name, value in vars(mixin).items() if callable(value)}
    return type(original.__name__, (original,), methods)


# Packed tensors are the layer's parameters, so vLLM can put them to sleep, and reload them under captured graphs.


def store(layer: nn.Module, tensors: Sequence[Tensor], first: str, replaced: Iterable[str]) -> list[str]:
    for name in replaced:
        delattr(layer, name)
    names = [first, *(f"packed{index}" for index in range(1, len(tensors)))]
    for name, tensor in zip(names, tensors, strict=True):
        layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return names


def stored(layer: nn.Module, names: Sequence[str]) -> tuple[Tensor, ...]:
    return tuple(getattr(layer, name) for name in names)
