"""A model loader that offers each module to the parts of the plugin, and logs what came of it."""

import collections
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.kernels.linear import EmulationNvFp4LinearKernel, register_linear_kernel
from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader, register_model_loader
from vllm.platforms import PlatformEnum

import wootz
from wootz.integrations.vllm import attention, collective, linear, lora, mla, moe, pointwise
from wootz.integrations.vllm.plugin import SWITCH, logger
from wootz.integrations.vllm.takeover import Change, Left, leave_if, leave_unless_native
from wootz.runtime import resolve_device

TAKERS: dict[str, Callable[[Any, Any], Change | None]] = {
    "activations": pointwise.take_activation,
    "norms": pointwise.take_norm,
    "rope": pointwise.take_rope,
    "linear": linear.take,
    "moe": moe.take,
    "attention": attention.take,
    "mla": mla.take,
    "lora": lora.take,
    "all_reduce": collective.take,
}
LOADERS = {"auto": DefaultModelLoader, "safetensors": DefaultModelLoader, "dummy": DummyModelLoader}


def _obstacles(config: Any) -> dict[str, object]:
    device, offload = config.device_config.device_type, config.offload_config
    return {
        f"Wootz has no kernels for this {device}": device not in ("cpu", resolve_device().type),
        "vLLM's batch invariance is on": envs.VLLM_BATCH_INVARIANT,
        "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
    }


def take_over(model: nn.Module, config: Any, parts: frozenset[str]) -> None:
    changes, taken, left = [], collections.Counter[str](), collections.Counter[tuple[str, str]]()
    try:
        leave_if(_obstacles(config))
        about = wootz.info(config.device_config.device_type)
        for part, take in TAKERS.items():
            for module in model.modules():
                try:
                    if change := take(module, config):
                        leave_if({f"{SWITCH} says so": part not in parts})
                        leave_unless_native(part, module, about)
                        changes.append(change)
                        taken[part] += 1
                except Left as reason:
                    left[part, str(reason)] += 1
    except Left as reason:
        return logger.warning("Wootz leaves %s to vLLM, because %s", type(model).__name__, reason)
    except (AttributeError, TypeError) as error:
        return logger.warning("Wootz leaves %s to vLLM, because a hook has moved: %s", type(model).__name__, error)

    for change in changes:
        change()
    ours = ", ".join(f"{part} ({count})" for part, count in taken.items()) or "nothing"
    theirs = "".join(f" It leaves {part} ({count}), because {reason}." for (part, reason), count in left.items())
    logger.info("Wootz %s takes over %s of %s.%s", wootz.__version__, ours, type(model).__name__, theirs)


def _taking_over(base: Any, parts: frozenset[str]) -> type:
    class WootzLoader(base):  # type: ignore[misc]
        config = None

        def load_model(self, vllm_config: Any, *args: Any, **given: Any) -> Any:
            self.config = vllm_config
            if "all_reduce" in parts:
                collective.add_pass(vllm_config)
            return super().load_model(vllm_config, *args, **given)

        def load_weights(self, model: nn.Module, model_config: Any) -> None:
            super().load_weights(model, model_config)
            if self.config is not None:  # Else they are being read again.
                take_over(model, self.config, parts)
            self.config = None

    return WootzLoader


def install(parts: frozenset[str], cache_key: str) -> None:
    # Every variable in this table is part of the key of vLLM's compile cache.
    envs.environment_variables[SWITCH] = lambda: cache_key
    if "linear" in parts:  # Without any kernel for them, vLLM would not even make NVFP4 layers on a CPU.
        register_linear_kernel(EmulationNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
    for load_format, base in LOADERS.items():
        register_model_loader(load_format)(_taking_over(base, parts))
