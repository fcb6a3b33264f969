"""The Llama family: Llama, Mistral, Qwen2 and Qwen3."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from wootz.checkpoint.config import ModelConfig
from wootz.checkpoint.projection import Projection
from wootz.checkpoint.weights import Pending, WeightReader
from wootz.memory import require_memory
from wootz.models.batch import Batch, PagedCache
from wootz.models.rope_table import RopeTable
from wootz.ops.attention import attention
from wootz.ops.norm import rms_norm
from wootz.ops.packing import pack
from wootz.ops.rope import rope


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    out: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


def _name_layer(reader: WeightReader, c: ModelConfig, prefix: str) -> dict[str, Pending[Any]]:
    q_width, kv_width, attn, mlp = c.heads * c.head_dim, c.kv_heads * c.head_dim, f"{prefix}.self_attn", f"{prefix}.mlp"
    qkv = {f"{attn}.q_proj": q_width, f"{attn}.k_proj": kv_width, f"{attn}.v_proj": kv_width}
    gate_up = {f"{mlp}.gate_proj": c.intermediate, f"{mlp}.up_proj": c.intermediate}
    return {
        "attention_norm": reader.tensor(f"{prefix}.input_layernorm.weight", c.hidden),
        "qkv": reader.projection(qkv, c.hidden, bias=c.qkv_bias),
        "out": reader.projection({f"{attn}.o_proj": c.hidden}, q_width, bias=c.out_bias),
        "mlp_norm": reader.tensor(f"{prefix}.post_attention_layernorm.weight", c.hidden),
        "gate_up": reader.projection(gate_up, c.hidden, bias=c.mlp_bias, gated=True),
        "down": reader.projection({f"{mlp}.down_proj": c.hidden}, c.intermediate, bias=c.mlp_bias),
        **{norm: reader.tensor(f"{attn}.{norm}.weight", c.head_dim) for norm in ("q_norm", "k_norm") if c.qk_norm},
        **{f"{side}_scale": reader.cache_scale(attn, side, c.kv_heads) for side in "kv"},
    }


class Llama:
    def __init__(self, config: ModelConfig, reader: WeightReader, progress: bool = False) -> None:
        self.config, self.device, self.dtype = config, reader.device, reader.dtype
        self.cache_dtype = torch.float8_e4m3fn if reader.fp8_cache else self.dtype
        self.rope_table = RopeTable(config)

        layers = [_name_layer(reader, config, f"model.layers.{i}") for i in range(config.layers)]
        ends: dict[str, Pending[Any]] = {
            "embedding": reader.tensor("model.embed_tokens.weight", config.vocabulary, config.hidden),
            "norm": reader.tensor("model.norm.weight", config.hidden),
        }
        if not config.tied:
            ends["head"] = reader.projection({"lm_head": config.vocabulary}, config.hidden, quantize=False)
        self.nbytes = sum(weight.nbytes for group in (ends, *layers) for weight in group.values())
        require_memory("the model", self.nbytes, self.device)

        with tqdm(
            desc="Loading", total=self.nbytes, unit="B", unit_scale=True, leave=False, disable=not progress
        ) as bar:

            def read(group: dict[str, Pending[Any]]) -> dict[str, Any]:
                weights = {name: weight.read() for name, weight in group.items()}
                bar.update(sum(weight.nbytes for weight in group.values()))
                return weights

            # The layers first: packing one takes some room for a moment, and the embeddings take none.
            self.layers = [Layer(**read(layer)) for layer in layers]
            weights = read(ends)
        self.embedding: Tensor = weights["embedding"]
        self.norm: Tensor = weights["norm"]
        self.head: Projection = Projection((pack(self.embedding),)) if config.tied else weights["head"]

    def hidden_states(self, tokens: Tensor, batch: Batch, cache: PagedCache, cos_sin: Tensor) -> Tensor:
        """Runs the layers, and writes the tokens' keys and values to the cache."""
        c = self.config
        hidden = self.embedding.index_select(0, tokens)
        plans = batch.plans({c.windows.get(index) for index in range(c.layers)})
        for index, (layer, (k_cache, v_cache)) in enumerate(zip(self.layers, cache.layers, strict=True)):
            qkv = layer.qkv(rms_norm(hidden, layer.attention_norm, c.eps, quantize=layer.qkv.quantizer))
            q, k, v = qkv.unflatten(1, (-1, c.head_dim)).split([c.heads, c.kv_heads, c.kv_heads], dim=1)
            rope(
                batch.positions, q, k, cos_sin, v=v, k_cache=k_cache, v_cache=v_cache, slots=batch.slots,
                q_weight=layer.q_norm, k_weight=layer.k_norm, eps=c.eps, k_scale=layer.k_scale, v_scale=layer.v_scale,
            )  # fmt: skip
            x = attention(
                q, k_cache, v_cache, batch.page_table, batch.kv_lens,
                q_starts=batch.q_starts, max_q_len=batch.max_q_len, window=(window := c.windows.get(index)),
                k_scale=layer.k_scale, v_scale=layer.v_scale, plan=plans.get(window),
            )  # fmt: skip
            layer.out.add_to(hidden, x.flatten(1))
            x = rms_norm(hidden, layer.mlp_norm, c.eps, quantize=layer.gate_up.quantizer)
            layer.down.add_to(hidden, layer.gate_up.gated(x))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(rms_norm(hidden, self.norm, self.config.eps, quantize=self.head.quantizer), torch.float32)
