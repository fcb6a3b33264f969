"""Random experts, and what a MoE layer of them should give."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import wootz
from wootz.check import gemms, oracles
from wootz.check.tensors import FLOAT32_STEP, assert_rounded, expect, laid_out, randn

# A format of weights, then any precision of activations, then whether their scale is static.
FORMATS = [
    "dense", "nvfp4", "nvfp4 nvfp4", "nvfp4 nvfp4 static", "rows", "rows fp8", "rows fp8 static", "blocks",
    "blocks fp8", "blocks fp8 static", "mxfp4", "int4", "int4-32-sym", "lossless",
]  # fmt: skip

GATES: dict[str, Callable[[Tensor, Tensor, Any], Tensor]] = {
    "silu": lambda gate, up, limit: F.silu(gate) * up,
    "gelu": lambda gate, up, limit: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up, limit: F.gelu(gate, approximate="tanh") * up,
    "mul_and_silu": lambda gate, up, limit: gate * F.silu(up),
    "fatrelu": lambda gate, up, limit: F.threshold(gate, limit, 0) * up,
    "swigluoai": lambda g, up, limit: (
        (up.clamp(-limit, limit) + 1) * g.clamp(max=limit) * (1.702 * g.clamp(max=limit)).sigmoid()
    ),
}


# FP8 tensor cores cut each product about 13 bits below the largest of its sum. At worst the cuts come to this share of
# the products' magnitudes. They add up at random, though: on an H200, to an eighth of the second share of their norm.
FP8_WORST_ERROR, FP8_LIKELY_ERROR = 2**-11, 2**-10


class Expectation(NamedTuple):
    """The exact result, and the errors that the number formats allow."""

    exact: Tensor
    slack: Tensor  # Of each value.
    norm: float  # Of all together, which is far less than that of the slack.

    def check(self, got: Tensor) -> None:
        assert_rounded(got, self.exact, self.slack)
        error = float((got.double() - self.exact).norm())
        expect(error <= self.norm, f"the error's norm is {error:.3g}, over {self.norm:.3g}")


class Projection(NamedTuple):
    values: Tensor
    input_scale: Tensor | None
    bias: Tensor | float = 0


class MoeLayer(NamedTuple):
    packed: wootz.PackedExperts
    format: str
    gate_ups: list[Projection]
    downs: list[Projection]


def random_layer(format: str, n: int, k: int, dtype: torch.dtype) -> tuple[Tensor | oracles.Layer, Projection]:
    """A layer as a checkpoint has it, and its values."""
    layer, values = gemms.random_layer(format.split()[0], n, k, dtype)
    if isinstance(layer, Tensor):
        return layer, Projection(values, None)
    if "static" in format:
        layer["input_scale"] = (3 + 5 * torch.rand(())) / (2688 if "nvfp4" in format else 448)
    return layer, Projection(values, layer.get("input_scale"))


def random_moe(
    format: str,
    experts: int,
    hidden: int,
    width: int,
    dtype: torch.dtype = torch.bfloat16,
    shared: bool = False,
    layout: str = "dense",
    biased: bool = False,
) -> MoeLayer:
    gates, ups, downs = (
        [random_layer(format, *shape, dtype) for _ in range(experts + shared)]
        for shape in ((width, hidden), (width, hidden), (hidden, width))
    )
    pairs = [[gate[0], up[0]] for gate, up in zip(gates, ups, strict=True)]
    biases = (randn(experts, 2 * width, dtype=dtype), randn(experts, hidden, dtype=dtype)) if biased else None
    packed = wootz.pack_experts(
        pairs[:experts],
        [layer for layer, _ in downs[:experts]],
        "lossless" if gemms.is_lossless(format, dtype) else None,
        biases=biases,
        shared=(pairs[-1], downs[-1][0]) if shared else None,
        activations=[*format.split(), "16bit"][1],
    )
    if packed.tensors[0].dim() == 3:
        tensors, half = list(packed.tensors), len(packed.gate_up.tensors)
        tensors[0], tensors[half] = laid_out(tensors[0], layout), laid_out(tensors[half], layout)
        packed = wootz.PackedExperts(tuple(tensors), packed.spec)
        if tensors[0].is_cuda:
            torch.cuda.synchronize()
    widest = max((part.input_scale for _, part in gates + ups if part.input_scale is not None), key=float, default=None)
    gate_ups = [Projection(torch.cat([g[1].values, u[1].values]), widest) for g, u in zip(gates, ups, strict=True)]
    layer = MoeLayer(packed, format, gate_ups, [part for _, part in downs])
    for projections, rows in zip((layer.gate_ups, layer.downs), biases or (), strict=False):
        projections[:experts] = [own._replace(bias=row.double()) for own, row in zip(projections, rows, strict=False)]
    return layer


def random_routing(tokens: int, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
    return torch.rand(tokens, top_k), torch.rand(tokens, experts).argsort(1)[:, :top_k].int()


def in_precision(x: Tensor, ruler: Tensor, format: str, fixed: Tensor | None) -> Tensor:
    """The values that stand for `x`, with the scales that `ruler` would get."""
    x, ruler, width = x.float(), ruler.float().abs(), x.shape[1]

    def largest(group: int) -> Tensor:
        padded: Tensor = F.pad(ruler, (0, -width % group)).unflatten(1, (-1, group))
        return padded.amax(-1).repeat_interleave(group, 1)[:, :width]

    if " fp8" in format and fixed is not None:
        return oracles.to_fp8(x * fixed.reciprocal()).double() * fixed
    if " fp8" in format:
        scales = largest(128).clamp(min=1e-10) if "blocks" in format else largest(width).clamp(min=2**-9)
        return oracles.to_fp8(x / (scales := (scales.double() / 448).float())).double() * scales
    if " nvfp4" in format:
        overall = (largest(width).clamp(min=1e-10).double() / 2688).float() if fixed is None else fixed
        scales = oracles.to_fp8(largest(16) / (6 * overall)).float()
        codes = oracles.e2m1_codes(torch.where(scales > 0, x / (scales * overall), 0)).long()
        return torch.tensor(oracles.E2M1).double()[codes & 7] * (1 - codes // 8 * 2) * scales * overall
    return x.double()


def _gemm(inputs: Tensor, projection: Projection, format: str) -> tuple[Tensor, Tensor, Tensor]:
    """The exact sums, the most error that adding may give them, and a bound that it seldom passes."""
    weight = projection.values
    size = inputs.abs() @ weight.abs().T + torch.as_tensor(projection.bias).abs()
    worst = likely = (inputs.shape[1] ** 0.5 + 4) * FLOAT32_STEP * size
    if inputs.is_cuda and " fp8" in format:
        worst = worst + FP8_WORST_ERROR * size
        likely = likely + FP8_LIKELY_ERROR * (inputs.square() @ weight.square().T).sqrt()
    return inputs @ weight.T + projection.bias, worst, likely


def _expert(
    x: Tensor, gate_up: Projection, down: Projection, format: str, gate: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The exact result and each value's slack. Then each token's squared error, if all its near ties round wrongly."""
    sums, worst, likely = _gemm(in_precision(x, x, format, gate_up.input_scale), gate_up, format)
    first, second = sums.chunk(2, 1)
    exact = gate(first, second)
    inputs = in_precision(exact.to(x.dtype), exact.to(x.dtype), format, down.input_scale)

    def spread_of(error: Tensor) -> Tensor:
        first_slack, second_slack = error.chunk(2, 1)
        corners = [gate(first + a * first_slack, second + b * second_slack) for a in (-1, 1) for b in (-1, 1)]
        slack = (torch.stack(corners) - exact).abs().amax(0) + 16 * FLOAT32_STEP * (first * second).abs()
        # Within that slack a value may round to a neighbour, and so may the largest, which sets the others' scale.
        near = [(exact + side * exact.sign() * slack).to(x.dtype) for side in (0, -1, 1)]
        rounded = [in_precision(own, ruler, format, down.input_scale) for own, ruler in itertools.product(near, near)]
        return (torch.stack(rounded) - inputs).abs().amax(0)

    spread = spread_of(worst)
    likely_spread = spread if likely is worst else spread_of(likely)
    sums, slack, likely = _gemm(inputs, down, format)
    squares = (likely.square() + likely_spread.square() @ down.values.square().T).sum(1)
    slack = slack + spread @ down.values.abs().T
    return sums, slack + _half_step(sums.abs() + slack, x.dtype), squares


def _half_step(values: Tensor, dtype: torch.dtype) -> Tensor:
    format = torch.finfo(dtype)
    return format.eps / 2 * (values.abs() + format.smallest_normal)


def expected(
    x: Tensor,
    layer: MoeLayer,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    expert_map: Tensor | None = None,
    residual: Tensor | None = None,
) -> Expectation:
    exact = torch.zeros_like(x, dtype=torch.float64) if residual is None else residual.double()
    slack, size = torch.zeros_like(exact), exact.abs()
    ties, roundings = exact.new_zeros(len(x)), exact.new_zeros(())  # Squares of errors.
    routed = len(layer.downs) - layer.packed.spec.shared
    if expert_map is not None:
        ids = torch.where((ids >= 0) & (ids < len(expert_map)), expert_map[ids.clamp(0, len(expert_map) - 1)], -1)
    for expert, projections in enumerate(zip(layer.gate_ups, layer.downs, strict=True)):
        shares = torch.where(ids == expert, weights, 0).double() if expert < routed else torch.ones(len(x), 1)
        tokens = (ids == expert).any(1) if expert < routed else torch.ones(len(x), dtype=torch.bool)
        if tokens.any() and projections[1].values.numel():
            sums, own_slack, own_squares = _expert(
                x[tokens], *projections, layer.format, lambda a, b: GATES[activation](a, b, limit)
            )
            weight = shares[tokens].abs().sum(1, keepdim=True)
            exact[tokens] += shares[tokens].sum(1, keepdim=True) * sums
            slack[tokens] += weight * own_slack
            size[tokens] += weight * sums.abs()
            ties[tokens] += weight[:, 0].square() * own_squares
            roundings += (weight * _half_step(sums, x.dtype)).square().sum()

    adding = (ids.shape[1] + 2) * FLOAT32_STEP * size
    roundings += (adding + _half_step(exact, x.dtype)).square().sum()
    # Errors are mostly far inside their bounds, so under a 16th of the near ties go wrong. Two tokens may be unlucky.
    squares = roundings + ties.sum() / 16 + ties.topk(min(len(x), 2)).values.sum()
    # The errors have random signs, which in a narrow row may agree.
    return Expectation(exact, slack + adding, float(squares.sqrt()) * (1 + 4 / max(x.shape[1], 1) ** 0.5))


def check_batched(x: Tensor, layer: MoeLayer, counts: list[int], **options: Any) -> None:
    """Rows that are not in use hold NaN, and must get no result."""
    sizes = torch.tensor(counts, dtype=torch.int32)
    used = torch.arange(x.shape[1]) < sizes[:, None]
    x[~used] = torch.nan
    got = wootz.moe_batched(x, layer.packed, sizes, out=torch.full_like(x, 3), **options)
    ids = used.nonzero()[:, :1]
    expected(x[used], layer, torch.ones(ids.shape), ids).check(got[used])
    if not got[~used].eq(3).all():
        raise AssertionError("a row past its batch's count was written")
