"""Says which of a model's layers run on Wootz."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import nn

from wootz.integrations.transformers import layers
from wootz.integrations.transformers.attention import IMPLEMENTATIONS
from wootz.integrations.transformers.packed import Columns, Packed
from wootz.integrations.transformers.recognition import attends, choose_attention


def _counted(kinds: Iterable[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in collections.Counter(kinds).items()) or "nothing"


@dataclasses.dataclass(frozen=True)
class Report:
    """By the names of modules, their classes. Those that are left have the reason too."""

    taken: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        return f"Wootz runs {_counted(self.taken.values())}. It leaves {_counted(self.left.values())} to transformers."


def report(model: Any) -> Report:
    """Of its attention layers, its MLPs, and its other modules with weights, apart from embeddings."""
    config = model.config.get_text_config(decoder=True)
    attention = choose_attention(model, config).reason
    taken, left = {}, {}
    for name, module in model.named_modules():
        kind, own_config = type(module).__name__, getattr(module, "config", None)
        is_attention = attends(module) or (kind.endswith("Attention") and not any(map(attends, module.modules())))
        weighted = next(module.parameters(recurse=False), None) is not None and not isinstance(module, nn.Embedding)
        if is_attention and getattr(own_config, "_attn_implementation", None) in IMPLEMENTATIONS and attends(module):
            taken[name] = kind
        elif is_attention:
            left[name] = f"{kind} ({attention or 'not recognised'})"
        elif isinstance(module, layers.Mixin | Packed):
            taken |= {} if isinstance(module, layers.Generating | Columns) else {name: kind}
        elif weighted or kind.endswith("MLP"):
            left[name] = f"{kind} ({'its forward is wrapped' if 'forward' in vars(module) else 'not recognised'})"
    return Report(taken, left)
