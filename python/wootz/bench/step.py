"""One decode step of the runner's own model, from embedding to sampled token. A shape is the number of requests."""

import functools
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from wootz.bench.case import Case, Row, expect_close, random
from wootz.checkpoint.config import ModelConfig
from wootz.checkpoint.weights import WeightReader
from wootz.generation import Generation, Sampling
from wootz.models.attention import Attention
from wootz.models.mlp import Mlp
from wootz.models.transformer import Transformer
from wootz.runtime import resolve_device

CONTEXT = 1024
LLAMA_8B = ModelConfig(
    vocabulary=128256, hidden=4096, intermediate=14336, layers=32, heads=32, kv_heads=8, head_dim=128,
    max_context=131072, rope={"rope_theta": 500000.0},
)  # fmt: skip


class RandomTensors:
    """A 16-bit checkpoint of a Llama, which is made up as it is read."""

    def __init__(self, c: ModelConfig) -> None:
        q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
        inputs = {"embed_tokens": c.vocabulary, "lm_head": c.vocabulary, "q_proj": q, "k_proj": kv, "v_proj": kv}
        inputs |= {"gate_proj": c.intermediate, "up_proj": c.intermediate}
        self._norm = (c.hidden,)
        self._shapes = {name: (n, c.hidden) for name, n in inputs.items()}
        self._shapes |= {"o_proj": (c.hidden, q), "down_proj": (c.hidden, c.intermediate)}

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight")

    def peek(self, name: str) -> Tensor:
        return torch.empty(self._shapes.get(name.split(".")[-2], self._norm), dtype=torch.bfloat16, device="meta")

    def read(self, name: str) -> Tensor:
        shape = self.peek(name).shape
        if len(shape) == 1:
            return 1 + random(*shape, scale=0.1)
        return random(*shape, scale=1 if "embed" in name else shape[1] ** -0.5)


@functools.lru_cache(maxsize=1)
def random_model(format: str | None) -> Transformer:
    return Transformer(LLAMA_8B, WeightReader(RandomTensors(LLAMA_8B), resolve_device("cuda"), torch.bfloat16, format))


def oracle_logits(state: Generation) -> Tensor:
    """The same step in plain float32 torch, on the keys and values that were cached before it."""
    model, c, requests = state.model, state.model.config, len(state.tokens)
    cos, sin = state.cos_sin[CONTEXT - 1].chunk(2)

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weight.float(), c.eps)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def history(cache: Tensor, last: Tensor) -> Tensor:
        earlier = cache[state.batch.page_table].flatten(1, 2)[:, : CONTEXT - 1].transpose(1, 2)
        return torch.cat([earlier.float(), last], 2)

    hidden = model.embedding[state.tokens].float()
    for layer, (k_cache, v_cache) in zip(model.layers, state.cache.layers, strict=True):
        attention, mlp = cast(Attention, layer.attention), cast(Mlp, layer.mlp)
        qkv = norm(hidden, attention.norm) @ attention.qkv.weights[0].dequantize().T
        q, k, v = qkv.view(requests, -1, 1, c.head_dim).split([c.heads, c.kv_heads, c.kv_heads], 1)
        q = rotate(q).view(requests, c.kv_heads, -1, c.head_dim)
        x = (q @ history(k_cache, rotate(k)).mT * c.head_dim**-0.5).softmax(-1) @ history(v_cache, v)
        hidden = hidden + x.flatten(1) @ attention.out.weights[0].dequantize().T
        gate, values = (norm(hidden, layer.mlp_norm) @ mlp.gate_up.weights[0].dequantize().T).chunk(2, -1)
        hidden = hidden + (functional.silu(gate) * values) @ mlp.down.weights[0].dequantize().T
    return norm(hidden, model.norm) @ model.head.weights[0].dequantize().T


def decode_step(format: str | None, requests: int) -> Case:
    model = random_model(format)
    state = Generation(model, [CONTEXT] * requests, 8, Sampling())
    state.cache.storage.normal_()
    state.tokens.random_(model.config.vocabulary)
    start = state.cursor - 1

    def call(i: int) -> None:
        if i % 8 == 0:
            state.cursor.copy_(start)  # So the context runs from 1,024 to 1,031.
        state.step()

    def check() -> None:
        state.cursor.copy_(start + 1)
        logits = model.logits(model.hidden_states(state.tokens, state.batch, state.cache, state.cos_sin))
        # Roundings to bfloat16, each of 2^-9 at most, add up at random: about ten in each layer.
        expect_close(logits, oracle_logits(state), 2**-9 * (10 * model.config.layers) ** 0.5)

    c = model.config
    cached = 2 * c.layers * requests * CONTEXT * c.kv_heads * c.head_dim * model.dtype.itemsize
    return Case(call, check, nbytes=model.nbytes - model.embedding.nbytes + cached)


def rows() -> Iterator[Row]:
    for op, format in (("step_nvfp4", "nvfp4"), ("step_bf16", None)):
        for requests in (1, 16, 64):
            yield Row(op, str(requests), functools.partial(decode_step, format, requests))
