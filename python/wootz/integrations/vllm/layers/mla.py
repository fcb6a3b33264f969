"""MLA, with the GEMMs for each head on either side of it."""

import functools
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.utils import replace_parameter
from vllm.v1.attention.backend import AttentionImplBase

from wootz.integrations.vllm.backend import Metadata, MlaBackend
from wootz.integrations.vllm.layers.attention import leave_unless_usual
from wootz.integrations.vllm.layers.takeover import Change, mixed, setting
from wootz.integrations.vllm.ops import concat_and_cache_mla
from wootz.integrations.vllm.switch import leave_if
from wootz.layers.expansion import Expansion
from wootz.ops.weights import prefetchable


class Impl(AttentionImplBase):  # type: ignore[misc]
    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(self, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, *format: Any) -> None:
        if cache.numel():
            concat_and_cache_mla(latent, k_rope.squeeze(1), cache, slots.flatten(), *format)


class _Layer:
    """Mixed into vLLM's."""

    def process_weights_after_loading(self: Any) -> None:
        """Each of these is written over any earlier."""
        stored = self.kv_b_proj.weight
        both = get_and_maybe_dequant_weights(self.kv_b_proj, self.act_dtype).unflatten(0, (self.num_heads, -1))
        replace_parameter(self, "from_keys", both[:, : self.qk_nope_head_dim].mT.contiguous())
        if (stored.shape, stored.dtype) != (both.flatten(0, 1).shape, both.dtype):
            replace_parameter(self, "dequantized", both.contiguous())

    def forward_impl(
        self: Any, q: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, metadata: Metadata | None, output: Tensor,
        **unfused: None,
    ) -> Tensor:  # fmt: skip
        if metadata is None:  # vLLM is measuring memory.
            MlaBackend.reserve(q, self.head_size, self._vllm_config.model_config.max_model_len)
            return output.zero_()
        both = getattr(self, "dequantized", self.kv_b_proj.weight).view(self.num_heads, -1, self.kv_lora_rank)
        expansion = Expansion(both, prefetchable(self.from_keys), prefetchable(both[:, self.qk_nope_head_dim :]))
        out = output.view(len(output), self.num_heads, -1)
        metadata.attend(functools.partial(expansion.attend, self.scale, None), None, q, (cache,), out)
        return output


def take(module: Any, model: Any, config: Any) -> Change | None:
    if not isinstance(module, MLAAttention):
        return None
    leave_unless_usual(module.kv_cache_dtype, config)
    leave_if(
        {
            f"it is a {type(module).__name__}": type(module) is not MLAAttention,
            "it is sparse": module.use_sparse,
            "it has a window, or a mask of its own": module.sliding_window or module.non_causal_multi_token_decode,
            "its latent is not 512 and 64 wide": (module.kv_lora_rank, module.qk_rope_head_dim) != (512, 64),
            "its projections may get adapters": config.lora_config,
        }
    )
    return setting(module, attn_backend=MlaBackend, impl=Impl(), __class__=mixed(_Layer, MLAAttention))
