"""What the parts of the layer path share."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wootz.integrations.vllm.switch import SWITCH, leave_if

# A part looks at a module of a model. It gives None if the module is not its kind, and raises `Left` if it cannot take
# it. Otherwise it gives the change, which is made only when all the modules have been seen, and may add to the log.
Change = Callable[[], str | None]

KNOWN_DRAFTS = ("ngram", "ngram_gpu", "suffix", "eagle", "eagle3", "mtp", "draft_model")


def has_unknown_drafts(config: Any) -> bool:
    drafts = config.speculative_config
    return bool(drafts and (drafts.method not in KNOWN_DRAFTS or drafts.enable_adaptive_verification))


def leave_unless_multiplied(dtype: torch.dtype, config: Any) -> None:
    on_cpu = config.device_config.device_type == "cpu"
    leave_if({f"the dtype is {dtype}": dtype not in (torch.bfloat16, torch.float16, *[torch.float32] * on_cpu)})


def language_model(model: Any) -> Any:
    """The model itself, unless it is multimodal."""
    return getattr(model, "language_model", model)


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


def refuse_saving(layer: nn.Module) -> None:
    def refuse(*_: Any) -> None:
        raise RuntimeError(f"Wootz's packed weights cannot be saved: start vLLM with {SWITCH}=off for that")

    layer.register_state_dict_pre_hook(refuse)


def store(layer: nn.Module, tensors: Sequence[Tensor], first: str, replaced: Iterable[str]) -> list[str]:
    refuse_saving(layer)
    for name in replaced:
        delattr(layer, name)
    names = [first, *(f"packed{index}" for index in range(1, len(tensors)))]
    for name, tensor in zip(names, tensors, strict=True):
        layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return names


def stored(layer: nn.Module, names: Sequence[str]) -> tuple[Tensor, ...]:
    return tuple(getattr(layer, name) for name in names)
