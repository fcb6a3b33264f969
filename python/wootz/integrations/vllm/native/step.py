"""vLLM's side of `Step`: its caches, its metadata and its piecewise graphs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.model_loader.weight_utils import make_attention_sink
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from wootz.checkpoint.split import Split
from wootz.integrations.vllm.backend import Backend, MlaBackend
from wootz.layers.attention import AttentionConfig
from wootz.layers.step import Attend, Cache, CacheSpec, Tokens
from wootz.layers.transformer import MixerConfig


class LatentCache(nn.Module, AttentionLayerBase):  # type: ignore[misc]
    """What vLLM knows of an MLA layer."""

    attn_backend = MlaBackend

    def __init__(self, config: Any, name: str, width: int) -> None:
        super().__init__()
        self.layer_name, self.head_size, self.kv_cache = name, width, torch.empty(0)
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type:
        return self.attn_backend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        block_size, dtype = vllm_config.cache_config.block_size, vllm_config.model_config.dtype
        return FullAttentionManager.layer_config(
            MLAAttentionSpec(
                block_size=block_size, num_kv_heads=1, max_tp_shards=1, head_size=self.head_size, dtype=dtype
            )
        )


def cache_owner(mixer: MixerConfig, split: Split, config: Any, name: str) -> nn.Module:
    """For GQA it is vLLM's own layer, which then either gets Wootz's backend or does the attending."""
    spec = mixer.cache(split)
    if not isinstance(mixer, AttentionConfig):
        return LatentCache(config, name, spec.shapes[0][0])
    heads, kv_heads = (own.size for own in split.heads(mixer.heads, mixer.kv_heads))
    owner: Any = Attention(
        heads, mixer.head_dim, mixer.head_dim**-0.5, kv_heads, cache_config=config.cache_config,
        quant_config=config.quant_config, per_layer_sliding_window=spec.window, prefix=name,
        **({"sinks": make_attention_sink(heads)} if mixer.sinks else {}),
    )  # fmt: skip
    if owner.query_quant:  # vLLM would leave it to its compiler.
        owner.query_quant._forward_method = owner.query_quant.forward_cuda
    return owner  # type: ignore[no-any-return]


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _attend(owner: Any, window: int | None, kernel: Attend, q: Tensor, out: Tensor) -> None:
    """It runs again in each replay of a piecewise graph, so it looks up all that belongs to a step."""
    metadata = get_forward_context().attn_metadata[owner.layer_name]
    metadata.attend(kernel, window, q, owner.attn_backend.views(owner.kv_cache), out)


class VllmStep:
    """While vLLM measures memory, there is no cache and there are no requests."""

    def __init__(
        self, owners: Mapping[int, Any], specs: list[CacheSpec], positions: Tensor, cos_sin: Tensor, dtype: torch.dtype
    ) -> None:
        context = get_forward_context()
        self._owners, self._specs, self._positions, self.cos_sin, self._dtype = owners, specs, positions, cos_sin, dtype
        self._slots = context.slot_mapping if context.attn_metadata else None
        self._padding = get_moe_padding_mask(len(positions))

    def tokens(self, layer: int) -> Tokens:
        slots = self._slots[self._owners[layer].layer_name] if self._slots else torch.full_like(self._positions, -1)
        return Tokens(positions=self._positions, slots=slots, padding=self._padding)

    def cache(self, layer: int) -> Cache:
        if not self._slots:
            return tuple(self.cos_sin.new_empty((1, 1, *own), dtype=self._dtype) for own in self._specs[layer].shapes)
        cache: Cache = self._owners[layer].attn_backend.views(self._owners[layer].kv_cache)
        return cache

    def attend(self, layer: int, kernel: Attend, q: Tensor, out: Tensor) -> None:
        owner = self._owners[layer]
        if self._slots:
            _attend(owner, self._specs[layer].window, kernel, q, out)
        else:
            owner.attn_backend.reserve(q, owner.head_size, len(self.cos_sin))
            out.zero_()

    def own_attention(self, layer: int) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        owner = self._owners[layer]
        return None if issubclass(owner.attn_backend, Backend) else lambda q, k, v: owner(q.flatten(1), k, v)
