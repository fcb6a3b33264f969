"""Linear layers. A shape is tokens x N x K. FP8 activations are quantised beforehand."""

import functools
from collections.abc import Iterator

import torch

import wootz
from wootz.bench import rivals as others
from wootz.bench.case import H100_FP8_GAIN, Case, Row, expect_close, random, sets_for

DENSE_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Llama 3.1
DEEPSEEK = ((2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048))
DENSE_27B = ((34816, 5120), (5120, 17408))  # The MLP of Qwen3.5
DEEPSEEK_ROUTER = (256, 7168)


@functools.lru_cache(maxsize=2)
def weight_sets(format: str | None, n: int, k: int) -> list[wootz.PackedWeight]:
    def weight() -> wootz.PackedWeight:
        if format == "int4":  # Symmetric, as the rivals' is.
            layer = others.random_layer(format, n, k)
            return wootz.pack({name: layer[name] for name in ("qweight", "scales")})
        return wootz.pack(
            random(n, k, scale=k**-0.5),
            format and format.removesuffix("-zeros"),
            activations="fp8" if "fp8" in str(format) else "auto",
        )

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

    plain = weight_sets(None, n, k) if format == "lossless" else weights

    def cublas(i: int) -> None:
        w = plain[i % len(plain)]
        if isinstance(x, wootz.Quantized) and w.scales is not None:
            torch._scaled_mm(
                x.data, w.tensors[0].view(x.data.dtype).T, x.scales, w.scales[:1], out_dtype=out.dtype, out=out
            )
        else:
            torch.mm(floats, w.tensors[0].T, out=out)

    rivals = others.gemms(format, floats, out, len(weights))
    if format in (None, "lossless") or (format == "fp8-tensor" and "fp8_mma" in wootz.info()["features"]):
        rivals["cublas"] = cublas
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
        ("nvfp4_gemm", "nvfp4", DENSE_27B, (32, 128)),
        ("int4_gemm", "int4", DENSE_8B, (1, 8, 32, 64, 128, 512, 4096)),
        ("int4_zeros_gemm", "int4-zeros", DENSE_8B, (1, 64)),
        ("mxfp4_gemm", "mxfp4", DENSE_8B, (1, 64, 4096)),
        ("lossless_gemm", "lossless", DENSE_8B, (1, 16, 64, 256, 4096)),
        ("bf16_gemm", None, (DEEPSEEK[0], *DENSE_8B), (1, 8, 16, 64, 4096)),
        ("bf16_gemm", None, (DEEPSEEK_ROUTER,), (1, 8, 16, 64)),
        ("fp8_gemm", "fp8-tensor", DENSE_8B, (1, 16, 64, 4096)),
        ("fp8_block_gemm", "fp8-block", DEEPSEEK, (1, 16, 64, 128, 4096)),
    ):
        for n, k in shapes:
            for tokens in token_counts:
                yield Row(op, f"{tokens}x{n}x{k}", functools.partial(gemm, format, tokens, n, k))
