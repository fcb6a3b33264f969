"""MLA, with the GEMMs for each head on either side of it."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.utils import replace_parameter
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImplBase
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from wootz.integrations.vllm import attention
from wootz.integrations.vllm.ops import concat_and_cache_mla
from wootz.integrations.vllm.takeover import Change, leave_if, mixed, setting
from wootz.layers.expansion import EXPANDED_BYTES, EXPANDING_QUERIES, Expansion
from wootz.layers.step import Batch
from wootz.ops.weights import prefetchable

GATHERED_KEYS = 1 << 18  # Prompts take turns to stay within this.


@dataclass
class Metadata:
    absorbed: attention.Metadata
    expanded: list[tuple[slice, Batch]]  # With their tokens.
    num_decode_tokens: int


class Builder(attention.Builder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    reorder_batch_threshold = EXPANDING_QUERIES - 1

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        c = common_attn_metadata
        short, _, tokens, _ = split_decodes_and_prefills(c, self.reorder_batch_threshold)
        if short == c.num_reqs:
            return Metadata(self.first_requests(c, short, tokens, c.max_query_len), [], tokens)
        starts, lengths, expanded = c.query_start_loc_cpu.tolist(), c.seq_lens_cpu_upper_bound.tolist(), []
        queries = [end - start for start, end in itertools.pairwise(starts)]
        first = short
        for end in range(short + 1, c.num_reqs + 1):
            if end == c.num_reqs or sum(lengths[first : end + 1]) > GATHERED_KEYS:
                q_starts, own = c.query_start_loc[first : end + 1] - starts[first], slice(first, end)
                batch = Batch(
                    c.positions, c.slot_mapping, c.block_table_tensor[own], c.seq_lens[own], q_starts,
                    max(queries[own]), keys=sum(lengths[own]),
                )  # fmt: skip
                expanded.append((slice(starts[first], starts[end]), batch))
                first = end
        return Metadata(self.first_requests(c, short, tokens, max(queries[:short], default=1)), expanded, tokens)


class Impl(AttentionImplBase):  # type: ignore[misc]
    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, kind: str, scale: Tensor
    ) -> None:
        if cache.numel():
            concat_and_cache_mla(latent, k_rope.squeeze(1), cache, slots.flatten(), kind, scale)


class Backend(attention.Backend):
    forward_includes_kv_cache_update = True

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
        return num_blocks, block_size, head_size

    @classmethod
    def is_mla(cls) -> bool:
        return True


class _Layer:
    """Mixed into vLLM's."""

    def process_weights_after_loading(self: Any, act_dtype: torch.dtype) -> None:
        """vLLM leaves the keys' and the values' rows apart, dequantised. Each of ours is written over any earlier."""
        MLAAttention.process_weights_after_loading(self, act_dtype)
        both = torch.cat([self.W_UK_T, self.W_UV.mT], 1)
        del self.W_UK_T, self.W_UV
        replace_parameter(self, "from_keys", both[:, : self.qk_nope_head_dim].mT.contiguous(), prefer_copy=True)
        if (
            self.kv_b_proj.weight.shape != (both.shape[0] * both.shape[1], both.shape[2])
            or self.kv_b_proj.weight.dtype != act_dtype
        ):
            replace_parameter(self, "dequantized", both, prefer_copy=True)

    def forward_impl(
        self: Any, q: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, metadata: Metadata | None, output: Tensor,
        **unfused: None,
    ) -> Tensor:  # fmt: skip
        if metadata is None:  # vLLM is measuring memory.
            q.new_empty(EXPANDED_BYTES // q.element_size() + GATHERED_KEYS * self.head_size)
            return output.zero_()
        both = getattr(self, "dequantized", self.kv_b_proj.weight).view(self.num_heads, -1, self.kv_lora_rank)
        expansion = Expansion(both, prefetchable(self.from_keys), prefetchable(both[:, self.qk_nope_head_dim :]))
        out, scales = output.view(len(output), self.num_heads, -1), (self.scale, attention.cache_scale(self, "k"))
        if tokens := metadata.num_decode_tokens:
            short = metadata.absorbed
            expansion.absorbed(q[:tokens], cache, short.batch, *scales, short.plan, out[:tokens])
        for own, batch in metadata.expanded:
            expansion.expanded(q[own], cache, batch, *scales, out[own])
        return output


def take(module: Any, config: Any) -> Change | None:
    if not isinstance(module, MLAAttention):
        return None
    attention.leave_unless_usual(module, config)
    leave_if(
        {
            f"it is a {type(module).__name__}": type(module) is not MLAAttention,
            "it is sparse": module.use_sparse,
            "its latent is not 512 and 64 wide": (module.kv_lora_rank, module.qk_rope_head_dim) != (512, 64),
            "its projections may get adapters": config.lora_config,
        }
    )
    return setting(module, attn_backend=Backend, impl=Impl(), __class__=mixed(_Layer, MLAAttention))
