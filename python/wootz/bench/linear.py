"""Linear layers. A shape is tokens x N x K. FP8 activations are quantised beforehand."""

import functools
from collections.abc import Iterator

import torch

import wootz
from wootz.bench import humming_rival
from wootz.bench.case import H100_FP8_GAIN, Call, Case, Row, expect_close, random, sets_for

DENSE_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Llama 3.1
DEEPSEEK = ((2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048))
DEEPSEEK_ROUTER = (256, 7168)


@functools.lru_cache(maxsize=1)
def weight_sets(format: str | None, n: int, k: int) -> list[wootz.PackedWeight]:
    def weight() -> wootz.PackedWeight:
        return wootz.pack(random(n, k, scale=k**-0.5), format, activations="fp8" if "fp8" in str(format) else "auto")

    torch.manual_seed(1)  # Not that of x, which would then equal the first rows.
    first = weight()
    return [first, *(weight() for _ in range(sets_for(first.nbytes) - 1))]


def gemm(format: str | None, tokens: int, n: int, k: int) -> Case:
    floats, out, weights = random(tokens, k), random(tokens, n), weight_sets(format, n, k)
    x = wootz.quantize(floats, format) if format and weights[0].quantizer else floats

    def call(i: int) -> torch.Tensor:
        wootz.linear(x, weights[i % len(weights)], out=out)
        return out

    def check() -> None:
        values = x.data.float()
        if isinstance(x, wootz.Quantized):
            values *= x.scales.repeat_interleave(k // x.scales.shape[1], 1)
        expect_close(call(0), values @ weights[0].dequantize().T)

    def cublas(i: int) -> None:
        w = weights[i % len(weights)]
        if isinstance(x, wootz.Quantized) and w.scales is not None:
            torch._scaled_mm(
                x.data, w.tensors[0].view(x.data.dtype).T, x.scales, w.scales[:1], out_dtype=out.dtype, out=out
            )
        else:
            torch.mm(floats, w.tensors[0].T, out=out)

    rivals: dict[str, Call] = {}
    if format is None or (format == "fp8-tensor" and "fp8_mma" in wootz.info()["features"]):
        rivals["cublas"] = cublas
    if format == "nvfp4" and humming_rival.is_installed():
        rivals["humming"] = humming_rival.nvfp4_gemm(floats, out, len(weights))
    return Case(
        call,
        check,
        nbytes=weights[0].nbytes + x.data.nbytes + out.nbytes,
        flops=2 * tokens * n * k / (H100_FP8_GAIN if isinstance(x, wootz.Quantized) else 1),
        rivals=rivals,
    )


def rows() -> Iterator[Row]:
    for op, format, shapes, token_counts in (
        ("nvfp4_gemm", "nvfp4", DENSE_8B, (1, 16, 64, 256, 4096)),
        ("bf16_gemm", None, (DEEPSEEK[0], *DENSE_8B), (1, 8, 16, 64, 4096)),
        ("bf16_gemm", None, (DEEPSEEK_ROUTER,), (1, 8, 16, 64)),
        ("fp8_gemm", "fp8-tensor", DENSE_8B, (1, 16, 64, 4096)),
        ("fp8_block_gemm", "fp8-block", DEEPSEEK, (1, 16, 64, 128, 4096)),
    ):
        for n, k in shapes:
            for tokens in token_counts:
                yield Row(op, f"{tokens}x{n}x{k}", functools.partial(gemm, format, tokens, n, k))
