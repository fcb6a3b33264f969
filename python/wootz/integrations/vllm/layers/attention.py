"""Grouped-query attention."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionImpl

import wootz
from wootz.integrations.vllm.backend import Backend, Metadata
from wootz.integrations.vllm.layers.takeover import Change, has_unknown_drafts, leave_unless_multiplied, setting
from wootz.integrations.vllm.switch import leave_if
from wootz.layers.step import Cache, Requests
from wootz.models import FAMILIES

REPLACED = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN")


class Impl(AttentionImpl):  # type: ignore[misc]
    def __init__(self, original: Any) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = (
            original.num_heads,
            original.num_kv_heads,
            original.head_size,
        )
        self.scale, self.softcap, self.sinks = original.scale, original.logits_soft_cap, original.sinks
        self.kv_cache_dtype = original.kv_cache_dtype

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if kv_cache.numel():
            k_cache, v_cache = Backend.views(kv_cache)
            wootz.write_cache(key[: len(slots)], value[: len(slots)], k_cache, v_cache, slots)

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, attn_metadata: Metadata | None,
        output: Tensor, **unfused: None,
    ) -> Tensor:  # fmt: skip
        if attn_metadata is None:  # vLLM is measuring memory.
            return output.zero_()

        def kernel(q: Tensor, cache: Cache, requests: Requests, plan: Tensor | None, out: Tensor) -> None:
            wootz.attention(
                q, cache[0], cache[1], requests.page_table, requests.kv_lens, q_starts=requests.q_starts,
                max_q_len=requests.max_q_len, scale=self.scale, causal=attn_metadata.causal,
                window=layer.sliding_window, softcap=self.softcap, sinks=self.sinks, plan=plan, out=out,
            )  # fmt: skip

        attn_metadata.attend(kernel, layer.sliding_window, query, Backend.views(kv_cache), output)
        return output


def leave_unless_usual(cache: str, config: Any) -> None:
    """What holds for both kinds of attention. vLLM's kernels are the faster on an FP8 cache."""
    dtype, parallel, options = config.model_config.dtype, config.parallel_config, config.attention_config
    leave_unless_multiplied(dtype, config)
    about, backend = config.model_config, options.backend and options.backend.name
    heads_differ = any("head_size" in layer for layer in about.model_arch_config.per_layer_overrides or ())
    is_vllms_choice = backend == "TRITON_ATTN" and heads_differ  # For Gemma 4, without FlashAttention 4.
    leave_if(
        {
            "a backend was named": (backend and not is_vllms_choice) or options.backend_per_kind,
            f"its cache is {cache}": cache not in ("auto", str(dtype).removeprefix("torch.")),
            "its context is split": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
            "its cache is shared with another engine": config.kv_transfer_config,
            "some of its layers skip the prompt": config.cache_config.kv_sharing_fast_prefill,
            "the model has state besides its cache": about.is_hybrid
            and about.hf_text_config.model_type not in FAMILIES,
            "its drafts are of another kind": has_unknown_drafts(config),
        }
    )


def take(module: Any, model: Any, config: Any) -> Change | None:
    if not isinstance(module, Attention):
        return None
    leave_unless_usual(module.kv_cache_dtype, config)
    name, about = module.attn_backend.get_name(), config.model_config
    sees_images = module.use_mm_prefix and about.is_mm_prefix_lm and about.supports_multimodal_inputs
    masked = sees_images or about.rswa_window or about.is_diffusion
    leave_if(
        {
            f"it is a {type(module).__name__} on {name}": type(module) is not Attention or name not in REPLACED,
            f"it is {module.attn_type} attention": module.attn_type != "decoder",
            "its heads are over 512, or unlike": not module.head_size == module.head_size_v <= 512,
            "it has ALiBi": getattr(module.impl, "alibi_slopes", None) is not None,
            "it has a mask of its own": masked or config.attention_config.use_non_causal,
        }
    )
    return setting(module, attn_backend=Backend, impl=Impl(module.impl), query_quant=None)
