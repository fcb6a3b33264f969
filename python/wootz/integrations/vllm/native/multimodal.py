"""vLLM's own multimodal model, whose towers feed Wootz's language model."""

import itertools
import sys
from typing import Any
from unittest import mock

from wootz.formats.spellings import canonical, is_of_language_model
from wootz.integrations.vllm.native.decoder import Stream

# What the model copies from its language model, for moving experts between ranks. None of Wootz's move.
_EXPERT_COUNTS = (
    "num_moe_layers", "num_logical_experts", "num_physical_experts", "num_local_physical_experts", "num_routed_experts",
    "num_expert_groups", "num_shared_experts", "num_redundant_experts",
)  # fmt: skip


def around(language: type, original: Any) -> type:
    """A subclass of `original`. That makes its language model by a name in its module, which gives ours meanwhile."""
    module = sys.modules[original.__module__]
    makers = [name for name in vars(module) if name == "init_vllm_registered_model" or name.endswith("ForCausalLM")]

    def make(vllm_config: Any, prefix: str, **_: Any) -> Any:
        model = language(vllm_config=vllm_config, prefix=prefix)
        vars(model).update(dict.fromkeys(_EXPERT_COUNTS, 0), moe_layers=())
        return model

    replaced: dict[str, Any] = dict.fromkeys(makers, make)

    class Multimodal(original):  # type: ignore[misc]
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            with mock.patch.multiple(module, **replaced):
                super().__init__(vllm_config=vllm_config, prefix=prefix)

        def set_moe_parameters(self) -> None:
            pass

        def get_model_state_cls(self) -> Any:
            return self.language_model.get_model_state_cls()

        def load_weights(self, weights: Stream) -> set[str]:
            loaded: set[str] = set()
            for is_ours, run in itertools.groupby(weights, lambda own: is_of_language_model(canonical(own[0]))):
                if is_ours:
                    loaded |= {f"language_model.{name}" for name in self.language_model.load_weights(run)}
                else:
                    loaded |= super().load_weights(run)
            return loaded

    Multimodal.__name__ = original.__name__
    return Multimodal
