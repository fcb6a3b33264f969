"""The adapters of linear layers. vLLM keeps those of embeddings and experts, and fully sharded ones."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.model_executor.models.interfaces import SupportsLoRA

import wootz
from wootz.checkpoint.adapters import MAX_RANK
from wootz.integrations.vllm.layers.takeover import Change, leave_unless_multiplied, mixed
from wootz.integrations.vllm.switch import leave_if


class _Wrapper:
    """Mixed into vLLM's object that knows each token's adapter."""

    def add_lora_linear(
        self: Any, y: Tensor, x: Tensor, a_slices: Sequence[Tensor], b_slices: Sequence[Tensor], scale: float,
        output_slices: Sequence[int], add_inputs: bool = True,
    ) -> None:  # fmt: skip
        ids = self._token_lora_indices[: x.shape[0]]
        wootz.lora(y if add_inputs else y.zero_(), x if scale == 1 else x * scale, a_slices, b_slices, ids)


def take(module: Any, model: Any, config: Any) -> Change | None:
    lora = config.lora_config
    if not lora or module is not model or SupportsLoRA not in type(module).__mro__:
        return None
    leave_unless_multiplied(config.model_config.dtype, config)
    leave_if(
        {
            f"a rank may be over {MAX_RANK}": lora.max_lora_rank > MAX_RANK,
            "adapters have a dtype of their own": lora.lora_dtype != config.model_config.dtype,
        }
    )

    def before_first_run(model: Any, args: Any) -> None:
        """vLLM wraps the layers only after it has loaded the model."""
        handles.pop().remove()
        for wrapper in {layer.punica_wrapper for layer in model.modules() if hasattr(layer, "punica_wrapper")}:
            wrapper.__class__ = mixed(_Wrapper, wrapper.__class__)

    handles: list[Any] = []
    return lambda: handles.append(module.register_forward_pre_hook(before_first_run))
