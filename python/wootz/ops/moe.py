"""A mixture of experts: choosing them, and running them."""

from typing import Any

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import (
    copy_back,
    dense,
    expect_dims,
    expect_rows,
    expect_shape,
    result,
    rows,
    writable_rows,
    write_back,
)
from wootz.formats.quantize import Operand, Quantized, quantized_operand
from wootz.ops.activation import ALPHA, FUNCTIONS
from wootz.ops.collective import Reduction
from wootz.ops.experts import PackedExperts

_SCORINGS = {"softmax": 0, "sigmoid": 1}  # wootz::Scoring
_GATES = {name: code for name, code in FUNCTIONS.items() if "and" in name}
_GATES |= {name.removesuffix("_and_mul"): code for name, code in _GATES.items()}


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    padding: Tensor | None = None,
    expert_scales: Tensor | None = None,
    shared_logits: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's experts, best first: float32 weights and int32 ids, both [..., top_k].

    Ties go to the lower id, and NaN comes last, so a token's ids always differ.

    Args:
        logits: [..., experts], for up to 1,024 experts.
        scoring: "softmax" or "sigmoid" makes scores of them. The weights are the chosen scores.
        bias: [experts]. It is added to the scores for choosing only.
        groups: Experts are chosen only from the best `top_groups` of so many equal runs. A run counts as much as its
            best score, or with a bias, as its best two together.
        renormalize: Divide a token's weights by their sum.
        scale: Multiplies them after that.
        padding: bool [...]. Such rows, which only fill a captured graph's batch, get id -1 and weight 0.
        expert_scales: [experts] float32. Each multiplies its expert's weights.
        shared_logits: [..., 1]. Their sigmoids become one column more of the weights, for `moe`'s shared experts.
    """
    if scoring not in _SCORINGS:
        raise ValueError(f"route: scoring is {scoring!r}, expected 'softmax' or 'sigmoid'")
    if logits.dim() == 0 or top_k < 1:
        raise ValueError(
            f"route: top_k is {top_k} of logits {list(logits.shape)}, expected 1 or more of [..., experts]"
        )
    shape = (*logits.shape[:-1], top_k)
    if shared_logits is not None:
        shared_logits = rows(expect_shape("route", "shared_logits", shared_logits, (*shape[:-1], 1)))
    weighted = (*shape[:-1], top_k + (shared_logits is not None))
    weights = result("route", out[0] if out else None, logits, weighted, torch.float32)
    ids = result("route", out[1] if out else None, logits, shape, torch.int32)
    if padding is not None:
        padding = dense(expect_shape("route", "padding", padding, shape[:-1]).reshape(-1))
        padding = padding.view(torch.uint8) if padding.dtype == torch.bool else padding
    call(
        native.route, first := writable_rows(weights), second := writable_rows(ids), rows(logits), _SCORINGS[scoring],
        dense(bias), groups, top_groups, renormalize, scale, padding, dense(expert_scales), shared_logits,
    )  # fmt: skip
    return write_back(weights, first), write_back(ids, second)


def _gate(op: str, activation: str, alpha: float, limit: float | None) -> tuple[int, float, float]:
    if activation not in _GATES:
        raise ValueError(f"{op}: activation is {activation!r}, expected one of {list(_GATES)}")
    return _GATES[activation], alpha, 7.0 * activation.startswith("swigluoai") if limit is None else limit


def _stacks(experts: PackedExperts) -> list[Any]:
    projections = zip((experts.gate_up, experts.down), experts.biases, strict=True)
    return [own for w, bias in projections for own in (w.tensors[0], list(w.spec), w.scales, w.input_scales, bias)]


def moe(
    x: Tensor | Quantized,
    experts: PackedExperts,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    alpha: float = ALPHA,
    limit: float | None = None,
    expert_map: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    reduce: Reduction | None = None,
) -> Any:
    """The sum of weight * down(activation(gate_up(x))) over each token's experts, in the order of its ids.

    The activation's result and each expert's are rounded to the dtype of `x`. All else is float32.

    Args:
        x: [..., hidden] in float16 or bfloat16; on the CPU, float32 too. It goes through the experts' `quantizer` on
            the way, unless it is `Quantized` already.
        experts: From `pack_experts`.
        weights: [..., top_k] float32. One column more is the weight of the shared experts, which is otherwise 1.
        ids: [..., top_k] int32 or int64. One that names no expert, as -1, adds nothing.
        activation: "silu", "gelu", "gelu_tanh", "fatrelu", "swigluoai" or "mul_and_silu".
        alpha: swigluoai's.
        limit: swigluoai's clamp, by default 7, or fatrelu's threshold, by default 0. Other activations refuse both.
        expert_map: int32 [ids]: each id's place among these experts, or -1 if another rank has it.
        residual: Shaped as `x`, and added to the sum. It may be `out`.
        reduce: The sum is this rank's part of that `all_reduce`, whose result is returned. The kernel that adds up a
            token's experts sends it to the peers.
    """
    data = x if isinstance(x, Tensor) else x.data
    expect_rows("moe", data)
    gate = _gate("moe", activation, alpha, limit)
    first, shape = experts.gate_up, (*data.shape[:-1], experts.spec.down.n)
    expect_shape("moe", "ids", ids, (*shape[:-1], ids.shape[-1] if ids.dim() else 1))
    gates_shared = 1 if experts.spec.shared > 0 and weights.shape[-1:] == (ids.shape[-1] + 1,) else 0
    expect_shape("moe", "weights", weights, (*ids.shape[:-1], ids.shape[-1] + gates_shared))
    if residual is not None:
        residual = rows(expect_shape("moe", "residual", residual, shape))
    if reduce:
        if out is not None:
            raise ValueError("moe: out is given, expected none with reduce=")
        out = reduce.scratch(data, shape, x.dtype)
    out = result("moe", out, data, shape, x.dtype if out is None else None)
    operand = Operand(rows(x)) if isinstance(x, Tensor) else quantized_operand("moe", x, first.quantizer)
    written = writable_rows(out)

    def run(*reduction: Any) -> None:
        call(
            native.moe_all_reduce if reduction else native.moe,
            written, operand.rows, operand.scales, rows(weights), rows(ids), *_stacks(experts),
            experts.spec.shared, dense(expert_map), residual, *gate, operand.group_scales, operand.swizzled, *reduction,
        )  # fmt: skip

    if reduce:
        return reduce.of("moe", out, run)
    run()
    return write_back(out, written)


def moe_batched(
    x: Tensor | Quantized,
    experts: PackedExperts,
    counts: Tensor,
    *,
    max_rows: int | None = None,
    expected_rows: int | None = None,
    activation: str = "silu",
    alpha: float = ALPHA,
    limit: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each expert on a batch of its own, as an all-to-all delivers them. Other arguments are as for `moe`.

    Args:
        x: [experts, capacity, hidden]. If it is `Quantized`, it is FP8 with scales [experts, capacity, groups].
        counts: [experts] int32: the rows of each batch that are in use. The others of `out` are left as they are.
        max_rows: The most that `counts` add up to, which sizes the workspace. The CPU refuses more, and a GPU drops it.
        expected_rows: What they usually add up to. It only affects speed.
    """
    data, scales = (x, None) if isinstance(x, Tensor) else x
    expect_dims("moe_batched", "x", data, "experts", "capacity", "hidden")
    if experts.spec.shared:
        raise ValueError(f"moe_batched: experts has {experts.spec.shared} shared ones, expected none")
    out = data.new_zeros(data.shape, dtype=x.dtype) if out is None else result("moe_batched", out, data, data.shape)
    call(
        native.moe_batched, written := dense(out), dense(data), scales, dense(counts), *_stacks(experts),
        max_rows or 0, expected_rows or 0, *_gate("moe_batched", activation, alpha, limit),
    )  # fmt: skip
    return copy_back(out, written)
