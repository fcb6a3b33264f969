"""The layer path: each part of the plugin is offered every module of a vLLM model, once its weights are read."""

import collections
import contextlib
import importlib
from typing import Any

from torch import nn

from wootz.integrations.vllm.layers.takeover import Change
from wootz.integrations.vllm.switch import MOVED, Left, Switch, leave_if

# By part, a module of this package and its function. Each is imported by itself, and so fails by itself.
TAKERS = {
    "activations": "pointwise.take_activation",
    "norms": "pointwise.take_norm",
    "rope": "pointwise.take_rope",
    "linear": "linear.take",
    "moe": "moe.take",
    "attention": "attention.take",
    "mla": "mla.take",
    "lora": "lora.take",
    "all_reduce": "collective.take",
}


def _function(name: str) -> Any:
    module, _, own = name.partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), own)


def add_passes(config: Any, switch: Switch) -> None:
    """To vLLM's compiler, before the model is made. If this fails, the part finds no pass and says so."""
    with contextlib.suppress(Left, *MOVED):
        switch.require("all_reduce")
        _function("collective.add_pass")(config)


class Takeover:
    def __init__(self, config: Any, switch: Switch) -> None:
        self._config, self._switch, self._remarks = config, switch, dict[str, None]()
        self._taken, self._left = collections.Counter[str](), collections.Counter[tuple[str, str]]()

    def _changes(self, part: str, model: nn.Module) -> list[Change]:
        take, changes = _function(TAKERS[part]), []
        hand_fused = any(type(module).__module__.startswith("vllm.models.") for module in model.modules())
        for module in model.modules():
            try:
                if change := take(module, model, self._config):
                    self._switch.require(part)
                    leave_if({"vLLM has fused this model by hand": hand_fused})
                    changes.append(change)
            except Left as reason:
                self._left[part, str(reason)] += 1
        return changes

    def of(self, model: nn.Module) -> None:
        """Before vLLM rearranges the weights."""
        changes = {}
        for part in TAKERS:
            try:
                changes[part] = self._changes(part, model)
            except MOVED as error:
                self._remarks[f" It leaves {part}, because a hook has moved: {error}."] = None
        for part, own in changes.items():
            self._taken.update([part] * len(own))
            self._remarks |= {remark: None for change in own if (remark := change())}
        for module in model.modules():
            if hasattr(method := getattr(module, "quant_method", None), "lossless_from"):
                method.lossless_from = self._switch.lossless_from  # type: ignore[union-attr]

    def finish(self, model: nn.Module) -> None:
        """A direct reload writes a checkpoint's bytes over the parameters, so packed ones reload layer by layer."""
        with contextlib.suppress(ImportError):  # Then no linear layer was taken either.
            _function("lossless.convert")(model, self._config, self._switch.lossless_from)
        if any(getattr(getattr(module, "quant_method", None), "packs", False) for module in model.modules()):
            vars(model).pop("_ckpt_param_names", None)

    def takes(self) -> str:
        return ", ".join(f"{part} ({count})" for part, count in self._taken.items()) or "nothing"

    def leaves(self) -> str:
        left = (f" It leaves {part} ({count}), because {reason}." for (part, reason), count in self._left.items())
        return "".join([*self._remarks, *left])
