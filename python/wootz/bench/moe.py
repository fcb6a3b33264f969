"""Mixtures of experts, with 16-bit activations in and out. A shape is the tokens. Each call has its own routing."""

import functools
from collections.abc import Iterator

import torch

import wootz
from wootz.bench.case import H100_FP8_GAIN, Case, Row, expect_close, random

HIDDEN, TOP_K, ROUTINGS = 7168, 8, 64


@functools.lru_cache(maxsize=1)
def random_experts(format: str, count: int, width: int) -> wootz.PackedExperts:
    gate_up, down = (
        random(count, 2 * width, HIDDEN, scale=HIDDEN**-0.5),
        random(count, HIDDEN, width, scale=width**-0.5),
    )
    return wootz.pack_experts(gate_up, down, format)


def mixture(format: str, count: int, width: int, tokens: int) -> Case:
    experts, x, out = random_experts(format, count, width), random(tokens, HIDDEN), random(tokens, HIDDEN)
    torch.manual_seed(tokens)
    routings = [wootz.route(random(tokens, count).float(), TOP_K) for _ in range(ROUTINGS)]

    def call(i: int) -> torch.Tensor:
        return wootz.moe(x, experts, *routings[i % ROUTINGS], out=out)

    def operand(rows: torch.Tensor) -> torch.Tensor:
        if experts.quantizer is None:
            return rows.float()
        codes, scales = wootz.quantize(rows, experts.quantizer)
        return codes.float() * scales.repeat_interleave(rows.shape[1] // scales.shape[1], 1)

    def check() -> None:
        (weights, ids), expected = routings[0], torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            own, choice = (ids == expert).nonzero().T
            gate, up = (operand(x[own]) @ experts.gate_up[expert].dequantize().T).chunk(2, 1)
            hidden = operand((torch.nn.functional.silu(gate) * up).to(x.dtype))
            expected[own] += weights[own, choice, None] * (hidden @ experts.down[expert].dequantize().T)
        # Where a sum's last bit moves a group's scale, all its FP8 codes are rounded anew.
        expect_close(call(0), expected, 2**-5 if experts.quantizer else 2**-7)

    chosen = sum(len(ids.unique()) for _, ids in routings) / ROUTINGS
    flops = 6 * tokens * TOP_K * width * HIDDEN / (H100_FP8_GAIN if experts.quantizer else 1)
    return Case(call, check, nbytes=experts.nbytes * chosen / count + x.nbytes + out.nbytes, flops=flops)


def rows() -> Iterator[Row]:
    for op, format, count, width, token_counts in (
        ("moe_nvfp4", "nvfp4", 256, 256, (1, 4, 16, 64, 4096)),
        ("moe_fp8", "fp8-block", 256, 256, (1, 4, 16, 64, 4096)),
        ("moe_fp8_wide", "fp8-block", 32, 2048, (1, 64, 4096)),
    ):
        for tokens in token_counts:
            yield Row(op, str(tokens), functools.partial(mixture, format, count, width, tokens))
