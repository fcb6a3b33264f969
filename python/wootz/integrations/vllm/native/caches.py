"""The modules by which vLLM knows what each layer keeps, and in which it lays that."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.weight_utils import make_attention_sink
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from wootz.checkpoint.split import Split
from wootz.integrations.vllm.backend import MlaBackend
from wootz.integrations.vllm.native.slots import StateCache
from wootz.layers.attention import AttentionConfig
from wootz.layers.block import MixerConfig
from wootz.layers.step import StateSpec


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


def cache_owner(mixer: MixerConfig, split: Split, config: Any, layers: str, index: int) -> nn.Module:
    """For GQA it is vLLM's own layer, which then either gets Wootz's backend or does the attending."""
    spec, name = mixer.cache(split), f"{layers}.{{}}.self_attn.attn".format
    if isinstance(spec, StateSpec):
        return StateCache(config, name(index), spec)
    if not isinstance(mixer, AttentionConfig):
        return LatentCache(config, name(index), spec.shapes[0][0])
    heads, kv_heads = (own.size for own in split.heads(mixer.heads, mixer.kv_heads))
    options: dict[str, Any] = {"sinks": make_attention_sink(heads)} if mixer.sinks else {}
    if mixer.source is not None:
        options["kv_sharing_target_layer_name"] = name(mixer.source)
    if mixer.local_images:
        options |= dict.fromkeys(("use_mm_prefix", "mm_prefix_clamp_sliding_window"), bool(spec.window))
    owner: Any = Attention(
        heads, mixer.head_dim, mixer.scale, kv_heads, cache_config=config.cache_config,
        quant_config=config.quant_config, per_layer_sliding_window=spec.window, prefix=name(index), **options,
    )  # fmt: skip
    if owner.query_quant:  # vLLM would leave it to its compiler.
        owner.query_quant._forward_method = owner.query_quant.forward_cuda
    return owner  # type: ignore[no-any-return]
