"""A decode step of a model with grouped-query attention, in plain float32 torch."""

import torch
from torch import Tensor
from torch.nn import functional

from wootz.layers.attention import Attention
from wootz.layers.block import Sublayer
from wootz.layers.mlp import Mlp
from wootz.layers.moe import Moe
from wootz.layers.projection import Projection
from wootz.ops.weights import PackedWeight
from wootz.runner.generation import Generation


def _linear(x: Tensor, w: PackedWeight | Projection) -> Tensor:
    """Every token has the first adapter, if there is any."""
    if isinstance(w, Projection):
        added = [x @ a[0].float().T @ b[0].float().T for a, b in zip(*w.lora, strict=True)] if w.lora else None
        return _linear(x, w.weights[0]) + (torch.cat(added, -1) if added else 0)
    if (scale := w.input_scales) is not None:
        x = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    return x @ w.dequantize().T


def _gated(x: Tensor, gate_up: PackedWeight | Projection, down: PackedWeight | Projection) -> Tensor:
    gate, values = _linear(x, gate_up).chunk(2, -1)
    return _linear(functional.silu(gate) * values, down)


def _mlp(x: Tensor, mlp: Sublayer) -> Tensor:
    if isinstance(mlp, Mlp):
        return _gated(x, mlp.gate_up, mlp.down)
    assert isinstance(mlp, Moe)
    logits, ids = _linear(x, mlp.router).topk(mlp.config.top_k)
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        weights = (logits.softmax(1) * (ids == expert)).sum(1, keepdim=True)
        out += weights * _gated(x, mlp.experts.gate_up[expert], mlp.experts.down[expert])
    return out


def oracle_logits(state: Generation, position: int) -> Tensor:
    """On the keys and values that were cached before every request's `position`."""
    model, requests = state.model, len(state.tokens)
    [table] = state.cos_sin.values()
    cos, sin = table[position].chunk(2)

    def norm(x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else functional.rms_norm(x, x.shape[-1:], weight.float(), model.config.norm.eps)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def history(cache: Tensor, last: Tensor) -> Tensor:
        earlier = cache[state.batch.page_table].flatten(1, 2)[:, :position].transpose(1, 2)
        return torch.cat([earlier.float(), last], 2)

    hidden = model.vocabulary.embed(state.tokens).settled().float()
    for layer, (k_cache, v_cache) in zip(model.layers, state.cache.layers, strict=True):
        attention, (first, second) = layer.mixer, (block.before and block.before.weight for block in layer.blocks)
        assert isinstance(attention, Attention)
        c = attention.config
        qkv = _linear(norm(hidden, first), attention.qkv)
        q, k, v = qkv.view(requests, -1, 1, c.head_dim).split([c.heads, c.kv_heads, c.kv_heads], 1)
        q, k = rotate(norm(q, attention.q_norm)), rotate(norm(k, attention.k_norm))
        scores = q.view(requests, c.kv_heads, -1, c.head_dim) @ history(k_cache, k).mT * c.head_dim**-0.5
        hidden = hidden + _linear((scores.softmax(-1) @ history(v_cache, v)).flatten(1), attention.out)
        hidden = hidden + _mlp(norm(hidden, second), layer.mlp)
    return _linear(norm(hidden, model.norm.weight), model.vocabulary.head)
