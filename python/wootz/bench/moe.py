"""MoE layers, with 16-bit activations in and out. A shape is the tokens. Each call has its own routing."""

import functools
import importlib.util
from collections.abc import Iterator

import torch
from torch import Tensor

import wootz
from wootz.bench.case import H100_FP8_GAIN, Call, Case, Row, expect_close, random

HIDDEN, TOP_K, ROUTINGS = 7168, 8, 64


@functools.lru_cache(maxsize=1)
def random_experts(format: str | None, count: int, width: int) -> wootz.PackedExperts:
    gate_up, down = (
        random(count, 2 * width, HIDDEN, scale=HIDDEN**-0.5),
        random(count, HIDDEN, width, scale=width**-0.5),
    )
    return wootz.pack_experts(gate_up, down, format)


def deepgemm_gemms(experts: wootz.PackedExperts, x: Tensor, ids: Tensor) -> Call:
    """DeepGEMM's two grouped GEMMs alone. Their rows are sorted, padded with zeros and quantised beforehand."""
    deep_gemm, count = importlib.import_module("deep_gemm"), experts.down.shape[0]
    tile = deep_gemm.get_mk_alignment_for_contiguous_layout()
    own_tokens = [(ids == expert).any(1).nonzero()[:, 0] for expert in range(count)]
    padded = [torch.nn.functional.pad(own, (0, -len(own) % tile), value=-1) for own in own_tokens]
    owners = torch.cat([torch.where(own < 0, -1, expert) for expert, own in enumerate(padded)]).int()

    def gemm(rows: Tensor, w: wootz.PackedWeight) -> tuple[Tensor, Call]:
        codes, scales = wootz.quantize(rows.masked_fill(owners[:, None] < 0, 0), "fp8-block")
        a, b = (codes, scales.T.contiguous().T), (w.tensors[0].view(codes.dtype), w.scales)
        out = rows.new_zeros((len(rows), w.spec.n))
        return out, lambda i: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, owners)

    gated, first = gemm(x[torch.cat(padded)], experts.gate_up)
    first(0)
    _, second = gemm(wootz.silu_and_mul(gated), experts.down)
    return lambda i: (first(i), second(i))


def moe_layer(format: str | None, count: int, width: int, tokens: int) -> Case:
    experts, x, out = random_experts(format, count, width), random(tokens, HIDDEN), random(tokens, HIDDEN)
    torch.manual_seed(tokens)
    routings = [wootz.route(random(tokens, count).float(), TOP_K) for _ in range(ROUTINGS)]

    def call(i: int) -> Tensor:
        wootz.moe(x, experts, *routings[i % ROUTINGS], out=out)
        return out

    def operand(rows: Tensor) -> Tensor:
        if experts.quantizer is None:
            return rows.float()
        codes, scales = wootz.quantize(rows, experts.quantizer)
        return codes.float() * scales.repeat_interleave(rows.shape[1] // scales.shape[1], 1)

    def values(w: wootz.PackedWeight) -> Tensor:
        return w.dequantize(dtype=x.dtype if format == "int4" else torch.float32).float()  # As the kernels round them.

    def check() -> None:
        (weights, ids), expected = routings[0], torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            own, choice = (ids == expert).nonzero().T
            gate, up = (operand(x[own]) @ values(experts.gate_up[expert]).T).chunk(2, 1)
            hidden = operand((torch.nn.functional.silu(gate) * up).to(x.dtype))
            expected[own] += weights[own, choice, None] * (hidden @ values(experts.down[expert]).T)
        # Where a sum's last bit moves a group's scale, all its FP8 codes are rounded anew.
        expect_close(call(0), expected, 2**-5 if experts.quantizer else 2**-7)
        expect_close(out.flatten(), expected.flatten(), 2**-6)  # FP8's near ties go wrong in only a few rows.

    chosen = sum(len(ids.unique()) for _, ids in routings) / ROUTINGS
    flops = 6 * tokens * TOP_K * width * HIDDEN / (H100_FP8_GAIN if experts.quantizer else 1)
    # With few rows for each expert, DeepGEMM has a better layout than this one.
    raced = format == "fp8-block" and tokens * TOP_K >= 512 * count and importlib.util.find_spec("deep_gemm")
    rivals = {"deepgemm": deepgemm_gemms(experts, x, routings[0][1])} if raced else {}
    return Case(call, check, experts.nbytes * chosen / count + x.nbytes + out.nbytes, flops, rivals)


def rows() -> Iterator[Row]:
    for op, format, count, width, token_counts in (
        ("moe_nvfp4", "nvfp4", 256, 256, (1, 4, 16, 64, 4096)),
        ("moe_int4", "int4", 256, 256, (1, 16, 4096)),
        ("moe_mxfp4", "mxfp4", 256, 256, (1, 16, 4096)),
        ("moe_bf16", None, 256, 256, (1, 16, 64, 4096)),
        ("moe_lossless", "lossless", 256, 256, (1, 16, 64, 4096)),
        ("moe_fp8", "fp8-block", 256, 256, (1, 4, 16, 64, 4096)),
        ("moe_fp8_wide", "fp8-block", 32, 2048, (1, 64, 4096)),
    ):
        for tokens in token_counts:
            yield Row(op, str(tokens), functools.partial(moe_layer, format, count, width, tokens))
