"""One decode step of the runner's own model, from embedding to sampled token, at a context of 1,024.

A shape is the number of requests, or for R1 requests x drafts. A step with drafts checks them, and then drafts anew.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import wootz
from wootz._library import native
from wootz.bench.case import Case, Row, expect_close
from wootz.bench.checkpoint import random_model, with_adapter
from wootz.bench.shapes import EIGHTH_OF_R1, LLAMA_8B, QWEN3_4B, QWEN3_30B_A3B, QWEN3_32B
from wootz.bench.step_oracle import oracle_logits
from wootz.formats.schemes import STATIC, Declared
from wootz.layers.mla import Mla
from wootz.layers.mlp import Mlp
from wootz.layers.moe import Moe
from wootz.layers.predictor import Predictor
from wootz.layers.transformer import Transformer
from wootz.ops.step import op_by_op
from wootz.runner.generation import Generation
from wootz.runner.sampling import Sampling
from wootz.runner.speculation import Speculation

CONTEXT, STEPS = 1024, 8


def _as_nvidia_ships_r1(layer: str, predictor: bool) -> Declared:
    return Declared("nvfp4" if ".mlp." in layer and not predictor else None)


MODELS = {
    "step_nvfp4": functools.partial(random_model, LLAMA_8B, quantize="nvfp4"),
    "step_fp8": functools.partial(random_model, LLAMA_8B, lambda *_: Declared("fp8-tensor", STATIC)),
    "step_bf16": functools.partial(random_model, LLAMA_8B, lossless=False),
    "step_lossless": functools.partial(random_model, LLAMA_8B),
    "step_int4": functools.partial(random_model, LLAMA_8B, quantize="int4"),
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
    if isinstance(model.layers[0].mixer, Mla):
        with wootz.settings(disable=["wgmma", "bulk_copy", "clusters", "pdl"]):
            expected = logits()
    else:
        expected = oracle_logits(state, CONTEXT - 1)
    if isinstance(model.layers[-1].mlp, Moe):
        tolerance = 0.15  # A near tie in some of the routers goes the other way.
    elif isinstance(mlp := model.layers[0].mlp, Mlp) and mlp.down.quantizer:
        tolerance = 4 * 2**-4  # Once inputs differ at all, a layer's four roundings to FP8 go their own ways.
    else:
        # About ten roundings in each layer add up at random. An adapter adds two to each GEMM, and two to the gate.
        roundings = 20 if isinstance(mlp, Mlp) and mlp.down.lora else 10
        tolerance = 2**-9 * (roundings * len(model.layers)) ** 0.5
    expect_close(logits(), expected, tolerance)


def decode_step(op: str, requests: int, drafts: int = 0) -> Case:
    model, predictor = model_of(op)
    job = model, [CONTEXT] * requests, STEPS * (1 + drafts), Sampling()
    state = (
        Speculation(*job, drafts, predictor) if drafts else Generation(*job, adapters=[0] * requests * ("lora" in op))
    )
    for cached in itertools.chain(*state.cache.layers):
        cached.normal_()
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
        return model.logits(state.hidden_states(state.tokens.flatten(), batch))

    with Traffic() as traffic, op_by_op():
        call(0)
    return Case(call, functools.partial(_check, state, logits), nbytes=traffic.nbytes)


def rows() -> Iterator[Row]:
    for op in [*list(MODELS)[:-1], "step_bf16_lora"]:
        for requests in (1, 16, 64):
            yield Row(op, str(requests), functools.partial(decode_step, op, requests))
    for drafts in (0, 1, 3):
        for requests in (1, 4, 7, 8, 12, 16):
            yield Row("step_r1", f"{requests}x{drafts}", functools.partial(decode_step, "step_r1", requests, drafts))
