"""One decode step of an eighth of DeepSeek R1, as a rank has it under tensor parallelism, with no communication.

Attention, the head and the prediction layer are in bfloat16 and the other MLPs in NVFP4, as NVIDIA ships them. A shape
is requests x drafts. A step with drafts checks them all, and then drafts anew.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import wootz
from wootz._library import native
from wootz.bench.case import Case, Row, expect_close
from wootz.bench.step import CONTEXT
from wootz.checkpoint.config import LatentConfig, MixtureConfig, ModelConfig
from wootz.checkpoint.weights import WeightReader
from wootz.generation import Generation, Sampling
from wootz.models.mlp import Mixture
from wootz.models.predictor import Predictor
from wootz.models.transformer import Transformer
from wootz.runtime import resolve_device
from wootz.speculation import Speculation

LAYERS, HIDDEN = 61, 7168
MIXTURE = MixtureConfig(
    layers=range(3, 5), experts=256, width=256, top_k=8, shared_width=256, biased=True, scoring="sigmoid",
    groups=8, top_groups=4, scale=2.5,
)  # fmt: skip
# The three dense layers, and one of those that follow.
FIRST_LAYERS = ModelConfig(
    vocabulary=16160, hidden=HIDDEN, intermediate=2304, layers=4, heads=16, kv_heads=1, head_dim=64,
    max_context=163840, rope={"rope_theta": 10000.0}, eps=1e-6, mixture=MIXTURE,
    latent=LatentConfig(q_rank=1536, kv_rank=512, key_dim=128, value_dim=128), predicts=True,
)  # fmt: skip
SHAPES = {
    "embed_tokens": (16160, HIDDEN), "lm_head": (16160, HIDDEN), "eh_proj": (HIDDEN, 2 * HIDDEN), "gate": (256, HIDDEN),
    "q_a_proj": (1536, HIDDEN), "q_a_layernorm": (1536,), "q_b_proj": (3072, 1536), "kv_a_proj_with_mqa": (576, HIDDEN),
    "kv_a_layernorm": (512,), "kv_b_proj": (4096, 512), "o_proj": (HIDDEN, 2048),
}  # fmt: skip

# What layers add is small beside the embedding. Otherwise all tokens would drift together, and choose the same experts.
BRANCH_SCALE = 0.05


class RandomTensors:
    """The checkpoint, which is made up as it is read."""

    def __contains__(self, name: str) -> bool:
        return name.endswith(".weight") or (name.endswith(("weight_scale", "weight_scale_2")) and self._is_nvfp4(name))

    @staticmethod
    def _is_nvfp4(name: str) -> bool:
        return "_proj" in name and ".mlp." in name and f".layers.{FIRST_LAYERS.layers}." not in name

    @staticmethod
    def _shape(name: str) -> tuple[int, ...]:
        module, width = name.split(".")[-2], MIXTURE.width if "experts" in name else FIRST_LAYERS.intermediate
        mlp = {"gate_proj": (width, HIDDEN), "up_proj": (width, HIDDEN), "down_proj": (HIDDEN, width)}
        return (MIXTURE.experts,) if name.endswith("bias") else (SHAPES | mlp).get(module, (HIDDEN,))

    def peek(self, name: str) -> Tensor:
        shape, dtype = self._shape(name), torch.bfloat16
        if self._is_nvfp4(name):
            (n, k), role = shape, name.rpartition(".")[2]
            stored = {"weight": ((n, k // 2), torch.uint8), "weight_scale": ((n, k // 16), torch.float8_e4m3fn)}
            shape, dtype = stored.get(role, ((), torch.float32))
        return torch.empty(shape, dtype=dtype, device="meta")

    def read(self, name: str) -> Tensor:
        shape, tensor = self._shape(name), torch.empty_like(self.peek(name), device="cuda")
        size = (BRANCH_SCALE if "o_proj" in name or "down_proj" in name else 1) * shape[-1] ** -0.5
        if tensor.dtype == torch.bfloat16:
            spread = 1 if "embed" in name else size if len(shape) == 2 else 0.001 if name.endswith("bias") else 0.1
            return tensor.normal_(int("norm" in name), spread)
        if tensor.dtype == torch.float32:
            return tensor.fill_(size / 4)
        return (
            tensor.view(torch.uint8)
            .random_(*((0, 256) if tensor.dtype == torch.uint8 else (48, 66)))
            .view(tensor.dtype)
        )


@functools.lru_cache(maxsize=1)
def random_model() -> tuple[Transformer, Predictor | None]:
    reader = WeightReader(RandomTensors(), resolve_device("cuda"), torch.bfloat16)
    model = Transformer(FIRST_LAYERS, reader)
    predictor = Predictor.read(model, reader)
    while len(model.layers) < LAYERS:
        model.layers.append(layer := copy.deepcopy(model.layers[-1]))
        cast(Mixture, layer.mlp).router.weights[0].tensors[0].normal_(0, HIDDEN**-0.5)
    wootz.fence(model.device)
    return model, predictor


class Traffic(TorchDispatchMode):
    """Counts the bytes of weights and of the cache that ops must read."""

    nbytes = 0

    def __torch_dispatch__(self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op == native.linear.default:
            self.nbytes += args[2].nbytes
        elif op == native.mla_attention.default:
            self.nbytes += int(args[6].sum()) * args[4][0, 0].nbytes
        elif op == native.moe.default:
            self.nbytes += (len(args[4].unique()) + 1) * (args[5][0].nbytes + args[9][0].nbytes)
        return op(*args, **kwargs or {})


def decode_step(requests: int, drafts: int) -> Case:
    model, predictor = random_model()
    job = model, [CONTEXT] * requests, 8 * (1 + drafts), Sampling()
    state = Speculation(*job, drafts, predictor) if drafts else Generation(*job)
    state.cache.storage.normal_()
    tokens = state.tokens.random_(model.config.vocabulary).clone()
    place = state.positions if isinstance(state, Speculation) else state.cursor
    start = place - (0 if drafts else 1)

    def call(i: int) -> None:
        if i % 8 == 0:
            place.copy_(start)  # So the context runs from 1,024 on.
            state.tokens.copy_(tokens)
        state.step()

    def logits() -> Tensor:
        batch = state.cache.following(state.batch.positions.new_full((requests,), CONTEXT - 1), 1 + drafts)
        return model.logits(model.hidden_states(tokens.flatten(), batch, state.cache, state.cos_sin))

    def check() -> None:
        with wootz.settings(disable=["wgmma", "bulk_copy", "clusters", "pdl"]):
            portable = logits()
        # Beside roundings, a near tie in some of the routers goes the other way.
        expect_close(logits(), portable, 0.15)

    with Traffic() as traffic:  # type: ignore[no-untyped-call]
        for i in range(8):
            call(i)
    return Case(call, check, nbytes=traffic.nbytes / 8)


def rows() -> Iterator[Row]:
    for drafts in (0, 1, 3):
        for requests in (1, 4, 7, 8, 12, 16):
            yield Row("step_r1", f"{requests}x{drafts}", functools.partial(decode_step, requests, drafts))
