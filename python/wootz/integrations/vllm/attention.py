"""A backend for grouped-query attention. One call takes any batch, so a captured graph serves any."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder

import wootz
from wootz.integrations.vllm.ops import reshape_and_cache_flash
from wootz.integrations.vllm.takeover import Change, leave_if, leave_unless_multiplied, setting
from wootz.layers.step import Batch
from wootz.ops.attention import UNPLANNED_REQUESTS

REPLACED = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "CPU_ATTN")


@dataclass
class Metadata:
    batch: Batch
    plan: Tensor | None
    num_actual_tokens: int
    causal: bool = True


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        requests = max(
            vllm_config.scheduler_config.max_num_seqs, vllm_config.compilation_config.max_cudagraph_capture_size or 0
        )
        self._plan = torch.zeros(requests + 1, dtype=torch.int64, device=device)  # Captured graphs know its address.

    def first_requests(self, common: Any, requests: int, tokens: int, max_q_len: int) -> Metadata:
        kv_lens, q_starts, plan = common.seq_lens[:requests], common.query_start_loc[: requests + 1], None
        if UNPLANNED_REQUESTS < requests < len(self._plan):
            window = getattr(self.kv_cache_spec, "sliding_window", None)
            plan = wootz.attention_plan(kv_lens, q_starts=q_starts, window=window, out=self._plan[: requests + 1])
        batch = Batch(
            common.positions, common.slot_mapping, common.block_table_tensor[:requests], kv_lens, q_starts, max_q_len
        )
        return Metadata(batch, plan, tokens, common.causal)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        c = common_attn_metadata
        return self.first_requests(c, c.num_reqs, c.num_actual_tokens, c.max_query_len)


def cache_scale(layer: Any, side: str) -> Tensor | None:
    return getattr(layer, f"_{side}_scale") if layer.kv_cache_dtype.startswith("fp8") else None


class Impl(AttentionImpl):  # type: ignore[misc]
    def __init__(self, original: Any) -> None:
        self.num_heads, self.head_size, self.scale = original.num_heads, original.head_size, original.scale
        self.kv_cache_dtype, self.softcap, self.sinks = (
            original.kv_cache_dtype,
            original.logits_soft_cap,
            original.sinks,
        )

    def _halves(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, 3)
        return keys, values

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():
            k_cache, v_cache = self._halves(kv_cache)
            reshape_and_cache_flash(
                key, value, k_cache, v_cache, slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale
            )

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, attn_metadata: Metadata | None,
        output: Tensor, **unfused: None,
    ) -> Tensor:  # fmt: skip
        if attn_metadata is None:  # vLLM is measuring memory.
            return output.zero_()
        batch, tokens = attn_metadata.batch, attn_metadata.num_actual_tokens
        wootz.attention(
            query[:tokens], *self._halves(kv_cache), batch.page_table, batch.kv_lens, q_starts=batch.q_starts,
            max_q_len=batch.max_q_len, scale=self.scale, causal=attn_metadata.causal, window=layer.sliding_window,
            softcap=self.softcap, k_scale=cache_scale(layer, "k"), v_scale=cache_scale(layer, "v"), sinks=self.sinks,
            plan=attn_metadata.plan, out=output[:tokens],
        )  # fmt: skip
        return output


class Backend(AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size


def leave_unless_usual(module: Any, config: Any) -> None:
    """What holds for both kinds of attention."""
    dtype, parallel, kind = config.model_config.dtype, config.parallel_config, module.kv_cache_dtype
    leave_unless_multiplied(dtype, config)
    leave_if(
        {
            "a backend was named": config.attention_config.backend,
            f"its cache is {kind}": kind not in ("auto", "fp8", "fp8_e4m3", str(dtype).removeprefix("torch.")),
            "its context is split": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
            "its cache is shared with another engine": config.kv_transfer_config,
            "the model has state besides its cache": config.model_config.is_hybrid,
        }
    )


def take(module: Any, config: Any) -> Change | None:
    if not isinstance(module, Attention):
        return None
    leave_unless_usual(module, config)
    name, model = module.attn_backend.get_name(), config.model_config
    leave_if(
        {
            f"it is a {type(module).__name__} on {name}": type(module) is not Attention or name not in REPLACED,
            f"it is {module.attn_type} attention": module.attn_type != "decoder",
            "its heads are over 256, or unlike": not module.head_size == module.head_size_v <= 256,
            "it has ALiBi": getattr(module.impl, "alibi_slopes", None) is not None,
            "it has a mask of its own": module.use_mm_prefix or model.rswa_window or model.is_diffusion,
        }
    )
    return setting(module, attn_backend=Backend, impl=Impl(module.impl), query_quant=None)
