"""Linear layers. A shape is tokens x N x K."""

from collections.abc import Iterator
from functools import partial

import torch
import wootz
from wootz.bench.case import Case, Row, expect_close, random, sets_for

LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
DEEPSEEK_QKV_A, DEEPSEEK_ROUTER = (2112, 7168), (256, 7168)


def product(format: str | None, tokens: int, n: int, k: int) -> Case:
    def weight() -> wootz.PackedWeight:
        return wootz.pack(random(n, k, scale=k**-0.5), format)

    weights = [weight()]
    weights += [weight() for _ in range(sets_for(weights[0].nbytes) - 1)]
    x, out = random(tokens, k), random(tokens, n)

    def call(i: int) -> torch.Tensor:
        return wootz.linear(x, weights[i % len(weights)], out=out)

    def cublas(i: int) -> None:
        torch.mm(x, weights[i % len(weights)].tensors[0].T, out=out)

    return Case(
        call,
        check=lambda: expect_close(call(0), x.float() @ weights[0].dequantize().T),
        nbytes=weights[0].nbytes + x.nbytes + out.nbytes,
        flops=2 * tokens * n * k,
        rivals={} if format else {"cublas": cublas},
    )


def rows() -> Iterator[Row]:
    for op, format, shapes, token_counts in (
        ("nvfp4_gemm", "nvfp4", LLAMA_8B, (1, 16, 64, 256, 4096)),
        ("bf16_gemm", None, (DEEPSEEK_QKV_A, *LLAMA_8B), (1, 8, 16, 64, 4096)),
        ("bf16_gemm", None, (DEEPSEEK_ROUTER,), (1, 8, 16, 64)),
    ):
        for n, k in shapes:
            for tokens in token_counts:
                yield Row(op, f"{tokens}x{n}x{k}", partial(product, format, tokens, n, k))
