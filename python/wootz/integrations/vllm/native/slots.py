"""The states of delta rule layers in vLLM: its blocks as slots, and its metadata as one group of requests."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase, get_mamba_num_speculative_blocks
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from wootz.layers.step import Cache, Recur, Requests, StateSpec


@dataclass(eq=False)
class StateMetadata:
    requests: Requests  # With all their blocks.
    current: Callable[[Tensor, Tensor], Tensor]  # From those and the lengths, the blocks that are slots now.

    def recur(self, kernel: Recur, cache: Cache, *tensors: Tensor) -> None:
        """The first layer of a pass picks the slots, so a captured graph does that too."""
        picked, given = get_forward_context().additional_kwargs.setdefault("wootz_slots", {}), self.requests
        if self not in picked:
            one_each = given.max_q_len == 1 and len(tensors[0]) == len(given.kv_lens)
            slots = self.current(given.page_table, given.kv_lens)
            picked[self] = dataclasses.replace(given, page_table=slots, q_starts=None if one_each else given.q_starts)
        kernel(cache, picked[self], *tensors)


class StateBuilder(GDNAttentionMetadataBuilder):  # type: ignore[misc]
    """It has nothing of that builder but its type, without which vLLM would not say which drafts stood."""

    def __init__(self, spec: Any, layer_names: list[str], config: Any, device: torch.device) -> None:
        AttentionMetadataBuilder.__init__(self, spec, layer_names, config, device)
        self._drafts = get_mamba_num_speculative_blocks(config)
        self._accepted = torch.ones(config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device)

    def _current(self, blocks: Tensor, lengths: Tensor) -> Tensor:
        caching = self.vllm_config.cache_config.enable_prefix_caching
        slots: Tensor = mamba_get_block_table_tensor(blocks, lengths, self.kv_cache_spec, caching, self._drafts)
        return slots[:, : 1 + self._drafts]

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> StateMetadata:
        return self.build(0, common_attn_metadata)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None, fast_build: bool = False,
    ) -> StateMetadata:  # fmt: skip
        c, count, checkpoints = common_attn_metadata, common_attn_metadata.num_reqs, None
        if num_accepted_tokens is not None and num_decode_draft_tokens_cpu is not None:
            decodes = async_tensor_h2d(num_decode_draft_tokens_cpu >= 0, device=self.device)
            torch.mul(num_accepted_tokens, decodes, out=self._accepted[:count])
        if wanted := c.mamba_prefill_checkpoints:
            pairs = [wanted.get(row, (0, -1)) for row in range(count)]
            checkpoints = async_tensor_h2d(pairs, dtype=torch.int32, device=self.device)
        requests = Requests(
            page_table=c.block_table_tensor[:count], kv_lens=c.seq_lens[:count], max_q_len=c.max_query_len,
            q_starts=c.query_start_loc[: count + 1], accepted=self._accepted[:count] if self._drafts else None,
            checkpoints=checkpoints,
        )  # fmt: skip
        return StateMetadata(requests, self._current)


class StateBackend(GDNAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_builder_cls() -> type:
        return StateBuilder


def state_dtypes(config: Any) -> tuple[torch.dtype, ...]:
    """Of the last inputs, and of the state."""
    cache, of = config.cache_config, MambaStateDtypeCalculator.gated_delta_net_state_dtype
    return tuple(of(config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype))


class StateCache(nn.Module, MambaBase):  # type: ignore[misc]
    """What vLLM knows of a delta rule layer."""

    attn_backend, mamba_type = StateBackend, MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, config: Any, name: str, spec: StateSpec) -> None:
        super().__init__()
        parts = spec.parts(config.model_config.dtype, get_mamba_num_speculative_blocks(config))
        self.layer_name, self._shapes, self._dtypes = name, [shape for shape, _ in parts], state_dtypes(config)
        self.kv_cache = torch.empty(0), torch.empty(0)
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type:
        return self.attn_backend

    def get_state_shape(self) -> list[tuple[int, ...]]:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self._dtypes

    def get_cache_checkpoint_alignment(self) -> int:
        """A prompt can leave a state for the prefix cache after any token, so vLLM need not cut it there."""
        return 1

    def rehearse(self, kernel: Recur, *tensors: Tensor) -> None:
        """While vLLM measures memory, takes the workspace of as many tokens, which are all padding."""
        new, tokens = tensors[0].new_zeros, len(tensors[0])
        cache = tuple(new((1, *shape), dtype=dtype) for shape, dtype in zip(self._shapes, self._dtypes, strict=True))
        none = new(2, dtype=torch.int32)
        kernel(cache, Requests(page_table=none[:1], kv_lens=none[:1], q_starts=none, max_q_len=tokens), *tensors)
