"""What `wootz check` puts each op through. A kernel gets the cases that it takes, so every row needs one.

A case raises AssertionError if a result is wrong. Its tensors are on the default device.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import wootz
from wootz.check import adapters, collectives, gemms, moe_layers, oracles, rowwise, steps
from wootz.check.paged import Latent, Paged
from wootz.check.recurrences import Heads, Recurrence
from wootz.check.tensors import FLOAT32_STEP, FLOATS, HALVES, assert_rounded, assert_same_bits, int32, nans, randn
from wootz.formats.quantize import widen_nvfp4 as widen
from wootz.ranks.local import LocalRanks

Cases = Iterator[Callable[[], object]]

CASES: dict[str, Callable[[], Cases]] = {}

# Wide enough for several rounds of vectors, and too odd for any.
WIDTHS = ((2080, "dense"), (77, "odd"))

DECODES, DRAFTS = [(1, 3000), (1, 1), (1, 0), (1, 333)], [(3, 900), (8, 8), (1, 70)]
PREFILLS = [(300, 300), (1, 500), (0, 20), (70, 1100)]


def cases_of_op(cases: Callable[[], Cases]) -> Callable[[], Cases]:
    CASES[cases.__name__] = cases
    return cases


@cases_of_op
def activation() -> Cases:
    for name, dtype, (width, layout) in itertools.product(oracles.ACTIVATIONS, FLOATS, WIDTHS):
        yield partial(rowwise.check_activation, name, randn(9, 2 * width, dtype=dtype, layout=layout, scale=3))


@cases_of_op
def all_reduce() -> Cases:
    """One rank, through its own Lamport buffer. Under torchrun there are more."""
    return collectives.cases(partial(LocalRanks.all, 1, torch.get_default_device()))


@cases_of_op
def permute_cols() -> Cases:
    x, order = randn(9, 300), torch.randperm(300)
    yield lambda: assert_same_bits(wootz.permute_cols(x, order), x[:, order])


@cases_of_op
def rms_norm() -> Cases:
    for dtype, (width, layout) in itertools.product(FLOATS, (*WIDTHS, (40_000, "dense"))):
        x, residual = randn(2, 9, width, dtype=dtype, layout=layout)
        yield partial(rowwise.check_norm, x, randn(width, dtype=dtype), residual)
        weights, scale = randn(2, width, dtype=dtype), randn(1, dtype=dtype)
        x, residual = randn(2, 9, width, dtype=dtype, layout=layout)
        yield partial(rowwise.check_branch_norm, x, residual, weights, scale, 1)


@cases_of_op
def gate() -> Cases:
    for dtype, (dim, layout) in itertools.product(FLOATS, ((128, "padded"), (21, "odd"))):
        x, gates = randn(9, 17 * dim, dtype=dtype, layout=layout), randn(9, 17, dim, dtype=dtype, layout=layout)
        yield partial(rowwise.check_gate, x, gates, "sigmoid")
        yield partial(rowwise.check_gate, x, gates, "silu", randn(dim, dtype=dtype))


@cases_of_op
def delta_rule() -> Cases:
    def run(counts: tuple[int, ...], *args: Any, **options: Any) -> None:
        batch = Recurrence(len(counts), *args, **options)
        for own in counts, counts[::-1]:
            batch.check(own)

    for counts in (1, 1, 1), (150, 3, 0, 70):
        yield partial(run, counts, Heads(2, 3))
        yield partial(run, counts, Heads(1, 2, 40, 72), torch.float16, fused=False, wide=False)


@cases_of_op
def quantize() -> Cases:
    def fp8(x: torch.Tensor, group: int | None) -> None:
        got = wootz.quantize(x, "fp8-block" if group else "fp8")
        for own, exact in zip(got, oracles.quantize_fp8(x, group), strict=True):
            assert_same_bits(own, exact)

    def nvfp4(x: torch.Tensor, swizzled: bool) -> None:
        exact = oracles.quantize_nvfp4(torch.nn.functional.pad(x, (0, -x.shape[1] % 16)))
        codes, scales = got = wootz.quantize(x, wootz.Quantizer("nvfp4", swizzled=swizzled))
        assert got.global_scale is not None
        assert_same_bits(got.global_scale.reshape(()), exact["weight_scale_2"].reshape(()))
        assert_same_bits(codes, exact["weight"])
        assert_same_bits(scales, oracles.swizzled(exact["weight_scale"]) if swizzled else exact["weight_scale"])

    for dtype, (width, layout) in itertools.product(FLOATS, WIDTHS):
        x = randn(130, width, dtype=dtype, layout=layout)
        yield from (partial(fp8, x, None), partial(fp8, x, 128), partial(nvfp4, x, False), partial(nvfp4, x, True))


@cases_of_op
def tensor_scale() -> Cases:
    x = randn(3000, 64)
    exact = (x.abs().max().double() / 448).float()
    yield lambda: assert_same_bits(wootz.quantize(x, "fp8-tensor").scales.reshape(()), exact)


@cases_of_op
def widen_nvfp4() -> Cases:
    layer = oracles.random_nvfp4(9, 2080, scale=1)
    x = wootz.Quantized(layer["weight"], layer["weight_scale"])
    yield lambda: assert_rounded(widen(x, 2080, torch.bfloat16), oracles.nvfp4_values(layer), roundings=0)


@cases_of_op
def dequantize() -> Cases:
    def round_trip(format: str, n: int, k: int) -> None:
        w, exact = gemms.make_weight(format, n, k, torch.float32)
        if isinstance(w, wootz.PackedWeight):
            assert_rounded(w.dequantize(), exact, FLOAT32_STEP * exact.abs())

    for format in ("nvfp4", "rows", "blocks", "mxfp4", "int4", "int4-32-sym", "lossless"):
        yield from (partial(round_trip, format, 256, 1024), partial(round_trip, format, 70, 80))


CASES["pack"] = dequantize


@cases_of_op
def linear() -> Cases:
    def behind_a_norm(x: torch.Tensor, w: gemms.Weight, values: torch.Tensor) -> None:
        weight, normalized = randn(x.shape[1]), nans(*x.shape)
        got, exact = (
            wootz.linear(x, w, norm=wootz.Norm(weight, 1e-6, 1), normalized=normalized),
            oracles.rms_norm(x, weight.double() + 1, 1e-6),
        )
        assert_rounded(normalized, exact, 8 * FLOAT32_STEP * exact.abs())
        assert_rounded(got, *gemms.expected(normalized, w, values))

    n, k = 1280, 1792
    for format in gemms.FORMATS:
        plain, gated = gemms.make_weight(format, n, k), gemms.make_weight(format, n, k, gated=True)
        for tokens in (1, 16, 37, 150, 530):
            x = randn(tokens, k)
            yield partial(gemms.check, x, *plain, out=nans(tokens, n))
            yield partial(gemms.check, x, *plain, bias=randn(n), residual=randn(tokens, n, layout="padded"))
            yield partial(gemms.check, x, *gated, bias=randn(n), activation="silu")
        yield partial(gemms.check, randn(70, k), *plain, out=nans(70, n, dtype=torch.float32))
        yield partial(behind_a_norm, randn(2, k), *plain)
        for dtype, layout, shape in (
            (torch.float16, "dense", (264, 400)),
            (torch.bfloat16, "padded", (264, 400)),
            (torch.bfloat16, "odd", (71, 100)),
        ):
            for tokens in (21, 131):
                x = randn(tokens, shape[1], dtype=dtype, layout=layout)
                yield partial(gemms.check, x, *gemms.make_weight(format, *shape, dtype, layout))


@cases_of_op
def linear_per_head() -> Cases:
    def heads(format: str | None, tokens: int) -> None:
        x, w = randn(tokens, 3, 512), wootz.pack(randn(3, 128, 512, scale=0.04), format)
        got = wootz.linear(x, w)
        for head, values in enumerate(
            w.dequantize(dtype=x.dtype if format == "int4" and x.is_cuda else torch.float32).double()
        ):
            assert_rounded(got[:, head], *gemms.expected(x[:, head], w, values))

    for format, tokens in itertools.product((None, "fp8", "fp8-block", "nvfp4", "mxfp4", "int4", "lossless"), (1, 70)):
        yield partial(heads, format, tokens)


@cases_of_op
def lora() -> Cases:
    shapes = (2080, [(16, 512), (0, 64), (72, 264)], "dense"), (77, [(3, 45), (256, 30)], "odd")
    for (k, slices, layout), tokens, dtype in itertools.product(shapes, (1, 37, 300), HALVES):
        yield partial(adapters.check_lora, torch.randint(-1, 3, (tokens,)), k, slices, dtype, layout)


@cases_of_op
def route() -> Cases:
    common: dict[str, Any] = {"renormalize": True, "scale": 2.5}
    softmax: dict[str, Any] = {"scoring": "softmax", "bias": None, "groups": 1, "top_groups": 1}
    sigmoid: dict[str, Any] = {"scoring": "sigmoid", "bias": torch.randn(256), "groups": 8, "top_groups": 4}
    for options, dtype in itertools.product((softmax, sigmoid), FLOATS):
        yield partial(rowwise.check_route, randn(9, 256, dtype=dtype), 8, **common | options)


@cases_of_op
def moe() -> Cases:
    def run(layer: moe_layers.MoeLayer, tokens: int) -> None:
        x, residual = randn(2, tokens, layer.packed.spec.down.n)
        routing = moe_layers.random_routing(tokens, len(layer.downs) - layer.packed.spec.shared, 2)
        got = wootz.moe(x, layer.packed, *routing, residual=residual)
        moe_layers.expected(x, layer, *routing, residual=residual).check(got)

    for format in moe_layers.FORMATS:
        layer = moe_layers.random_moe(format, 6, 384, 128, shared=True)
        yield from (partial(run, layer, tokens) for tokens in (1, 13, 40, 200))
    for format in ("mxfp4", "blocks fp8"):
        layer = moe_layers.random_moe(format, 6, 384, 128, biased=True)
        yield from (partial(run, layer, tokens) for tokens in (1, 200))
    if torch.get_default_device().type == "cuda":  # Large experts have a row of their own there.
        yield partial(run, moe_layers.random_moe("mxfp4", 2, 2880, 2048), 9)


@cases_of_op
def moe_batched() -> Cases:
    for format in moe_layers.FORMATS:
        layer = moe_layers.random_moe(format, 4, 384, 128)
        yield partial(moe_layers.check_batched, randn(4, 150, 384), layer, [37, 0, 150, 1], max_rows=200)


@cases_of_op
def rope() -> Cases:
    for dtype, (dim, layout), other in itertools.product(FLOATS, ((128, "dense"), (78, "odd")), (False, True)):
        yield partial(
            rowwise.check_rope, torch.randint(50, (9,)), torch.rand(50, 64), dim, dtype, layout, other, other, other
        )


@cases_of_op
def attention() -> Cases:
    for requests, fp8 in itertools.product((DECODES, DRAFTS, PREFILLS), (False, True)):
        yield Paged(requests, heads=8, dim=128, fp8=fp8).check
        yield partial(Paged(requests, dim=256, page=1, dtype=torch.float16, fp8=fp8).check, window=200, softcap=30)
        yield partial(Paged(requests, dim=64, page=64, fp8=fp8).check, split_len=256, sinks=randn(4))
        yield Paged(requests, heads=16, dim=512, fp8=fp8).check


@cases_of_op
def mla_attention() -> Cases:
    for requests, heads, fp8 in itertools.product((DECODES, DRAFTS), (16, 128), (False, True)):
        yield Latent(requests, heads, fp8=fp8).check


@cases_of_op
def attention_plan() -> Cases:
    lengths = torch.randint(0, 5000, (700,))
    yield lambda: assert_same_bits(wootz.attention_plan(lengths.int())[:-1], lengths.cumsum(0))


@cases_of_op
def merge_attn_states() -> Cases:
    for dtype, dim in itertools.product(HALVES, (128, 37)):
        yield partial(rowwise.check_merge, randn(2, 20, 5, dim, dtype=dtype), torch.randn(2, 5, 20) * 5)


@cases_of_op
def gather_cache() -> Cases:
    batch = Paged([(1, 90), (1, 33)], dim=576, fp8=True)
    values = batch.k.float() * 0.3
    exact = torch.cat([values[at] for at in batch.places]).bfloat16()
    gather = partial(wootz.gather_cache, batch.k, batch.table, int32([0, 90, 123]), 123, scale=torch.tensor([0.3]))
    yield lambda: assert_same_bits(gather(out=nans(*exact.shape)), exact)


@cases_of_op
def step() -> Cases:
    for shape in (
        steps.Shape(length=3000),
        steps.Shape("int4", torch.float16, dim=64, window=70, extras=True),
        steps.Shape("mxfp4", width=192, experts=8, extras=True),
        steps.Shape("lossless", length=1, width=192, experts=12),
        steps.Shape("blocks fp8", hidden=512, width=640, experts=6, hybrid=True, dim=256),
        steps.Shape("dense", dim=512, branches=True),
    ):
        yield steps.Layers(shape).check


@cases_of_op
def sample() -> Cases:
    logits = torch.randint(-9, 9, (3, 151_936)).bfloat16()
    yield lambda: assert_same_bits(wootz.sample(logits, temperature=0), logits.argmax(1))
    tokens = torch.randperm(2500)[:30]
    sparse = torch.full((2500,), -torch.inf).index_put((tokens,), torch.randn(30))
    yield partial(rowwise.check_draws, sparse, tokens, temperature=1.3, top_k=12, top_p=0.8)
    yield partial(rowwise.check_draws, sparse, tokens, temperature=0.8, min_p=0.2)
    # Enough draws to show a temperature that is 2% off.
    yield partial(rowwise.check_draws, torch.linspace(-4, 4, 30), torch.arange(30), 400_000, temperature=1)


@cases_of_op
def penalize() -> Cases:
    history = torch.randperm(20_000)[torch.randint(300, (2, 1500))]
    for dtype in FLOATS:
        given = randn(4, 20_000, dtype=dtype), history, int32([1499, 1500, 0, 70]), int32([600, 9])
        yield partial(rowwise.check_penalties, *given, 1.3, 0.4, 0.1)
