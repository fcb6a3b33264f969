"""Wootz's experts behind vLLM's all-to-all, which brings each rank the tokens for its experts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

import wootz
from wootz.formats.quantize import FP8, FP8_BLOCK
from wootz.integrations.vllm.switch import leave_if

STANDARD = ("allgather_reducescatter", "deepep_high_throughput", "flashinfer_nvlink_two_sided")
BATCHED = ("deepep_low_latency", "nixl_ep")


def is_needed(moe: Any) -> bool:
    return bool(moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels)


def _backend(moe: Any) -> str:
    parallel = moe.moe_parallel_config
    own = parallel.use_all2all_kernels or parallel.use_passthrough_all2all
    return str(parallel.all2all_backend) if own else STANDARD[0]


def leave_unless_known(moe: Any) -> None:
    leave_if({f"its exchange is {_backend(moe)}": _backend(moe) not in (*STANDARD, *BATCHED)})


class _Experts(FusedMoEExpertsModular):  # type: ignore[misc]
    def __init__(self, packed: Callable[[], wootz.PackedExperts], **given: Any) -> None:
        super().__init__(**given)
        self.packed = packed

    # For vLLM's own choice of a kernel, which these do not go through.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(lambda *_: False)
    _supports_activation = _supports_parallel_config = staticmethod(lambda *_: False)

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, ...]:
        return len(w1), a1.shape[-2], 0, a1.shape[-1], topk_ids.shape[1]

    def operand(self, x: Tensor, scales: Tensor | None) -> Tensor | wootz.Quantized:
        return x if scales is None else wootz.Quantized(x, scales, dtype=self.moe_config.in_dtype)


class StandardExperts(_Experts):
    """A row for each token, with its ids among all the experts."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def workspace_shapes(self, tokens: int, width: int, hidden: int, *others: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def apply(
        self, output: Tensor, hidden_states: Tensor, topk_weights: Tensor, topk_ids: Tensor, activation: Any,
        expert_map: Tensor | None, a1q_scale: Tensor | None, **others: Any,
    ) -> None:  # fmt: skip
        wootz.moe(
            self.operand(hidden_states, a1q_scale), self.packed(), topk_weights.float(), topk_ids,
            activation=activation.value, expert_map=expert_map, out=output,
        )  # fmt: skip


class BatchedExperts(_Experts):
    """[experts, rows, hidden], with a count for each expert. The exchange weighs the results and adds them up."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def workspace_shapes(
        self, rows: int, width: int, hidden: int, top_k: int, experts: int, own_experts: int, *others: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (own_experts, rows, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def apply(
        self, output: Tensor, hidden_states: Tensor, topk_ids: Tensor, activation: Any, a1q_scale: Tensor | None,
        expert_tokens_meta: Any, **others: Any,
    ) -> None:  # fmt: skip
        ranks, moe = get_forward_context().dp_metadata, self.moe_config
        # Sequence parallelism pads each rank's tokens.
        tokens = int(ranks.num_tokens_across_dp_cpu.sum()) + moe.ep_size if ranks else len(topk_ids) * moe.ep_size
        rows = tokens * topk_ids.shape[1]
        wootz.moe_batched(
            self.operand(hidden_states, a1q_scale), self.packed(), expert_tokens_meta.expert_num_tokens,
            max_rows=rows, expected_rows=-(-rows // moe.ep_size), activation=activation.value, out=output,
        )  # fmt: skip


def make_kernel(layer: Any, moe: Any, packed: Callable[[], wootz.PackedExperts]) -> Any:
    """Block FP8 travels as that, in half the bytes. All else travels in 16 bits."""
    quantizer = packed().quantizer
    as_fp8 = quantizer is not None and quantizer == wootz.Quantizer("fp8-block")
    format = FusedMoEQuantConfig.make(FP8, block_shape=[FP8_BLOCK] * 2) if as_fp8 else FusedMoEQuantConfig.make()
    experts = BatchedExperts if _backend(moe) in BATCHED else StandardExperts
    return make_moe_kernel(format, moe, experts, layer._expert_routing_tables(), experts_kwargs={"packed": packed})
