"""One decode step of the runner's own model, from embedding to sampled token, at a context of 1,024.

A shape is the number of requests, or for R1 requests x drafts. A step with drafts checks them, and then drafts anew.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import wootz
from wootz._library import native
from wootz.bench.case import Case, Row, expect_close
from wootz.bench.checkpoint import random_model, with_adapter
from wootz.bench.step_oracle import oracle_logits
from wootz.checkpoint.config import LatentConfig, MixtureConfig, ModelConfig
from wootz.checkpoint.rope import Rope
from wootz.generation import Generation
from wootz.models.mlp import Mlp
from wootz.models.predictor import Predictor
from wootz.models.transformer import Transformer
from wootz.sampling import Sampling
from wootz.speculation import Speculation

CONTEXT, STEPS = 1024, 8

LLAMA_8B = ModelConfig(
    vocabulary=128256, hidden=4096, intermediate=14336, layers=32, heads=32, kv_heads=8, head_dim=128,
    max_context=131072, rope=Rope.unscaled(5e5, 128),
)  # fmt: skip
QWEN3_32B = ModelConfig(
    vocabulary=151936, hidden=5120, intermediate=25600, layers=64, heads=64, kv_heads=8, head_dim=128,
    max_context=40960, rope=Rope.unscaled(1e6, 128), eps=1e-6, qk_norm=True,
)  # fmt: skip
QWEN3_4B = dataclasses.replace(QWEN3_32B, hidden=2560, intermediate=9728, layers=36, heads=32, tied=True)
QWEN3_30B_A3B = dataclasses.replace(
    QWEN3_32B, hidden=2048, layers=48, heads=32, kv_heads=4,
    mixture=MixtureConfig(layers=range(48), experts=128, width=768, top_k=8),
)  # fmt: skip
# As a rank has it under tensor parallelism. Nothing is communicated.
EIGHTH_OF_R1 = ModelConfig(
    vocabulary=16160, hidden=7168, intermediate=2304, layers=61, heads=16, kv_heads=1, head_dim=64,
    max_context=163840, rope=Rope.unscaled(1e4, 64), eps=1e-6, predicts=True,
    latent=LatentConfig(q_rank=1536, kv_rank=512, key_dim=128, value_dim=128),
    mixture=MixtureConfig(
        layers=range(3, 62), experts=256, width=256, top_k=8, shared_width=256, biased=True, scoring="sigmoid",
        groups=8, top_groups=4, scale=2.5,
    ),
)  # fmt: skip


def _as_nvidia_ships_r1(layer: str, predictor: bool) -> str | None:
    return "nvfp4" if ".mlp." in layer and not predictor else None


MODELS = {
    "step_nvfp4": functools.partial(random_model, LLAMA_8B, quantize="nvfp4"),
    "step_fp8": functools.partial(random_model, LLAMA_8B, lambda *_: "fp8"),
    "step_bf16": functools.partial(random_model, LLAMA_8B),
    "step_qwen3_4b": functools.partial(random_model, QWEN3_4B, quantize="nvfp4"),
    "step_qwen3_32b": functools.partial(random_model, QWEN3_32B, quantize="nvfp4"),
    "step_qwen3_moe": functools.partial(random_model, QWEN3_30B_A3B, quantize="nvfp4"),
    "step_r1": functools.partial(random_model, EIGHTH_OF_R1, _as_nvidia_ships_r1),
}


@functools.lru_cache(maxsize=1)
def model_of(op: str) -> tuple[Transformer, Predictor | None]:
    model_of.cache_clear()  # Two may not fit.
    return (with_adapter(MODELS["step_bf16"]()[0]), None) if op == "step_bf16_lora" else MODELS[op]()


class Traffic(TorchDispatchMode):
    """Counts the bytes of weights and of the cache that ops must read."""

    nbytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        a = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
        if op == native.linear.default:
            self.nbytes += a["weight"].nbytes
        elif op == native.attention.default:
            self.nbytes += int(a["kv_lens"].sum()) * (a["k_cache"][0, 0].nbytes + a["v_cache"][0, 0].nbytes)
        elif op == native.mla_attention.default:
            self.nbytes += int(a["kv_lens"].sum()) * a["cache"][0, 0].nbytes
        elif op == native.lora.default:
            self.nbytes += sum(stack.nbytes for stack in (*a["a"], *a["b"]))
        elif op == native.moe.default:
            self.nbytes += (len(a["ids"].unique()) + a["shared"]) * (a["gate_up"][0].nbytes + a["down"][0].nbytes)
        return op(*args, **kwargs or {})


def _check(state: Generation, logits: Callable[[], Tensor]) -> None:
    model = state.model
    if model.config.latent:
        with wootz.settings(disable=["wgmma", "bulk_copy", "clusters", "pdl"]):
            expected = logits()
    else:
        expected = oracle_logits(state, CONTEXT - 1)
    if model.config.mixture:
        tolerance = 0.15  # A near tie in some of the routers goes the other way.
    elif isinstance(mlp := model.layers[0].mlp, Mlp) and mlp.down.quantizer:
        tolerance = 4 * 2**-4  # Once inputs differ at all, a layer's four roundings to FP8 go their own ways.
    else:
        # About ten roundings in each layer add up at random. An adapter adds two to each product, and two to the gate.
        roundings = 20 if isinstance(mlp, Mlp) and mlp.down.lora else 10
        tolerance = 2**-9 * (roundings * len(model.layers)) ** 0.5
    expect_close(logits(), expected, tolerance)


def decode_step(op: str, requests: int, drafts: int = 0) -> Case:
    model, predictor = model_of(op)
    job = model, [CONTEXT] * requests, STEPS * (1 + drafts), Sampling()
    state = (
        Speculation(*job, drafts, predictor) if drafts else Generation(*job, adapters=[0] * requests * ("lora" in op))
    )
    state.cache.storage.normal_()
    tokens = state.tokens.random_(model.config.vocabulary).clone()
    place = state.positions if isinstance(state, Speculation) else state.cursor
    start = place - (0 if drafts else 1)

    def call(i: int) -> None:
        if i % STEPS == 0:
            place.copy_(start)
            state.tokens.copy_(tokens)
        state.step()

    def logits() -> Tensor:
        batch = state.cache.following(state.batch.positions.new_full((requests,), CONTEXT - 1), 1 + drafts)
        return model.logits(model.hidden_states(state.tokens.flatten(), batch, state.cache, state.cos_sin))

    with Traffic() as traffic:
        call(0)
    return Case(call, functools.partial(_check, state, logits), nbytes=traffic.nbytes)


def rows() -> Iterator[Row]:
    for op in [*list(MODELS)[:-1], "step_bf16_lora"]:
        for requests in (1, 16, 64):
            yield Row(op, str(requests), functools.partial(decode_step, op, requests))
    for drafts in (0, 1, 3):
        for requests in (1, 4, 7, 8, 12, 16):
            yield Row("step_r1", f"{requests}x{drafts}", functools.partial(decode_step, "step_r1", requests, drafts))
