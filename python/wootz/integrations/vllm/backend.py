"""Wootz as an attention backend: vLLM's metadata as groups of requests, and its caches as Wootz's views."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.kv_cache_layout import KVCacheLayout

from wootz.layers.expansion import EXPANDED_BYTES, EXPANDING_QUERIES
from wootz.layers.step import Attend, Cache, Requests

GATHERED_KEYS = 1 << 16  # MLA's prompts take turns to stay within this.


@dataclass
class Metadata:
    groups: list[tuple[slice, Requests]]  # With their tokens.
    causal: bool
    num_decode_tokens: int = 0  # vLLM's MLA reads it, for split contexts.

    def attend(self, kernel: Attend, window: int | None, q: Tensor, cache: Cache, out: Tensor) -> None:
        plans = get_forward_context().additional_kwargs.setdefault("wootz_plans", {})  # It lasts for one pass.
        for rows, requests in self.groups:
            if (requests, window) not in plans:
                plans[requests, window] = requests.plan(window)
            kernel(q[rows], cache, requests, plans[requests, window], out[rows])


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    """It launches nothing for a decode step. All that a captured graph reads lies in vLLM's own buffers."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    most_queries = 16  # Requests with more get a kernel for prompts. vLLM puts them last.
    most_keys = float("inf")  # Of a group of those.

    def __init__(self, *args: Any, **given: Any) -> None:
        super().__init__(*args, **given)

    @staticmethod
    def _first(c: Any, count: int, tokens: int, max_q_len: int) -> tuple[slice, Requests]:
        q_starts = None if max_q_len == 1 and tokens == count else c.query_start_loc[: count + 1]
        table, lengths = c.block_table_tensor[:count], c.seq_lens[:count]
        return slice(tokens), Requests(page_table=table, kv_lens=lengths, q_starts=q_starts, max_q_len=max_q_len)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Metadata:
        c = common_attn_metadata
        return Metadata([self._first(c, c.num_reqs, c.num_actual_tokens, c.max_query_len)], c.causal)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        if (c := common_attn_metadata).max_query_len <= self.most_queries:
            return self.build_for_cudagraph_capture(c)
        starts, lengths = c.query_start_loc_cpu.tolist(), c.seq_lens_cpu_upper_bound.tolist()
        queries = [end - start for start, end in itertools.pairwise(starts)]
        first = next((index for index, count in enumerate(queries) if count > self.most_queries), c.num_reqs)
        groups = [self._first(c, first, starts[first], max(queries[:first]))] if first else []
        for end in range(first + 1, c.num_reqs + 1):
            if end == c.num_reqs or sum(lengths[first : end + 1]) > self.most_keys:
                own, q_starts = slice(first, end), c.query_start_loc[first : end + 1]
                requests = Requests(
                    page_table=c.block_table_tensor[own], kv_lens=c.seq_lens[own], keys=sum(lengths[own]),
                    q_starts=q_starts - starts[first] if first else q_starts, max_q_len=max(queries[own]),
                )  # fmt: skip
                groups.append((slice(starts[first], starts[end]), requests))
                first = end
        return Metadata(groups, c.causal)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """The lengths have grown in place. As new requests, they are planned anew."""
        metadata.groups = [(rows, dataclasses.replace(requests)) for rows, requests in metadata.groups]


class MlaBuilder(Builder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    most_queries, most_keys = EXPANDING_QUERIES - 1, GATHERED_KEYS


class Backend(AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("a layer gets its implementation as it is taken over")

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Decoding few requests is fastest when a head's keys lie together."""
        return tuple(sorted(KVCacheLayout, key=lambda layout: layout != KVCacheLayout.LBHNC))

    @staticmethod
    def views(kv_cache: Tensor) -> Cache:
        """From [pages, heads, tokens, a key and then a value]."""
        return kv_cache.transpose(1, 2).chunk(2, 3)

    @staticmethod
    def reserve(q: Tensor, width: int, context: int) -> None:
        """While vLLM measures memory, takes what a step can need for a moment."""


class MlaBackend(Backend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_builder_cls() -> type:
        return MlaBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def views(kv_cache: Tensor) -> Cache:
        return (kv_cache.squeeze(1),)

    @staticmethod
    def reserve(q: Tensor, width: int, context: int) -> None:
        q.new_empty(EXPANDED_BYTES // q.itemsize + max(GATHERED_KEYS, context) * width)
