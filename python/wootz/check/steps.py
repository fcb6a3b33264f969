"""Random layers for one token, as deferred ops and in float64."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import wootz
from wootz.check import gemms, oracles
from wootz.check.tensors import assert_same_bits, expect, int32, nans, randn
from wootz.ops.step import deferred

EPS, FP8 = 1e-6, torch.float8_e4m3fn


@dataclass(frozen=True)
class Shape:
    format: str = "nvfp4"  # As in `gemms`, or with activations that are "static".
    dtype: torch.dtype = torch.bfloat16
    layers: int = 3
    hidden: int = 320
    width: int = 1216
    heads: int = 6
    kv_heads: int = 2
    dim: int = 128
    length: int = 150  # With the token's own key.
    page: int = 16
    window: int | None = None
    experts: int = 0
    top_k: int = 3
    # Biases, sinks, norms of heads, rope on neighbours of half a head, and with experts a gated one that is shared.
    extras: bool = False
    hybrid: bool = False  # Attention has gates, and every other layer the delta rule, with the same counts of heads.
    branches: bool = False  # Each sublayer's result has a norm of its own.

    @property
    def quantizes(self) -> bool:
        return " " in self.format

    def layer(self, n: int, k: int) -> tuple[Any, Tensor]:
        layer, values = gemms.random_layer(self.format.partition(" ")[0], n, k, self.dtype)
        if isinstance(layer, dict) and self.format.endswith("static"):
            layer["input_scale"] = 0.1 + torch.rand(())
        return layer, values

    def pack(self, packer: Callable[..., Any], *layers: Any, **options: Any) -> Any:
        lossless = "lossless" if self.format == "lossless" else None
        return packer(*layers, lossless, activations="fp8" if self.quantizes else "16bit", **options)


class Linear:
    def __init__(self, s: Shape, n: int, k: int, gated: bool = False) -> None:
        layer, self.values = s.layer(n, k)
        self.weight = s.pack(wootz.pack, layer, gated=gated)
        self.bias = randn(n, dtype=s.dtype, scale=0.3) if s.extras else None

    def __call__(self, x: Tensor, **options: Any) -> Any:
        return wootz.linear(x, self.weight, bias=self.bias, **options)

    def exact(self, x: Tensor) -> Tensor:
        return x @ self.values.T + (0 if self.bias is None else self.bias.double())


def _gated(both: Tensor) -> Tensor:
    return oracles.gated(F.silu)(both)


class Attention:
    """Unused slots of its cache hold NaN, as does the token's own at first."""

    def __init__(self, s: Shape) -> None:
        self.s, pages = s, s.length // s.page + 2
        self.counts = [s.heads * (1 + s.hybrid), s.kv_heads, s.kv_heads]
        self.qkv, self.out = Linear(s, sum(self.counts) * s.dim, s.hidden), Linear(s, s.hidden, s.heads * s.dim)
        self.table, self.lengths, self.positions = torch.randperm(pages).int()[None], int32([s.length]), int32([3])
        places = torch.arange(s.length)
        self.slots = self.table[0, places // s.page].long() * s.page + places % s.page
        self.cache = nans(pages, s.page, s.kv_heads, 2, s.dim, dtype=s.dtype)
        # A mean over many keys is to weigh as much as one over few.
        self.earlier = randn(s.length - 1, s.kv_heads, 2, s.dim, dtype=s.dtype)
        self.earlier[:, :, 1] *= min(s.length, s.window or s.length) ** 0.5 / 2
        self.cache.flatten(0, 1)[self.slots[:-1]] = self.earlier
        angles = 6 * torch.rand(5, s.dim // (4 if s.extras else 2))
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        self.norms = list(1 + randn(3, s.dim, dtype=s.dtype, scale=0.2)) if s.extras else [None] * 3
        self.sinks = randn(s.heads, dtype=torch.float32, scale=3) if s.extras else None

    def _split(self, qkv: Tensor) -> Any:
        """q, k, v and any gates."""
        q, k, v = qkv.unflatten(1, (-1, self.s.dim)).split(self.counts, 1)
        return (q[:, ::2], k, v, q[:, 1::2]) if self.s.hybrid else (q, k, v, None)

    def __call__(self, hidden: Tensor, norm: wootz.Norm | None, **options: Any) -> Any:
        (q, k, v, gates), (k_cache, v_cache) = self._split(self.qkv(hidden, norm=norm)), self.cache.unbind(3)
        wootz.rope(
            self.positions, q, k, self.cos_sin, interleaved=self.s.extras, v=v, k_cache=k_cache, v_cache=v_cache,
            slots=self.slots[-1:], q_weight=self.norms[0], k_weight=self.norms[1], v_weight=self.norms[2], eps=EPS,
        )  # fmt: skip
        x = wootz.attention(q, k_cache, v_cache, self.table, self.lengths, window=self.s.window, sinks=self.sinks)
        x = x.flatten(1) if gates is None else wootz.gate(x.flatten(1), gates, quantize=self.out.weight.quantizer)
        return self.out(x, **options)

    def exact(self, x: Tensor) -> Tensor:
        *qkv, gates = self._split(self.qkv.exact(x))
        parts = zip(qkv, self.norms, strict=True)
        q, k, v = (own if weight is None else oracles.rms_norm(own, weight, EPS) for own, weight in parts)
        q, k = (oracles.rope(own, self.cos_sin[self.positions], self.s.extras)[0] for own in (q, k))
        self.written = torch.stack([k, v], 2)
        keys, values = torch.cat([self.earlier, self.written]).unbind(2)
        x = oracles.attention(q, keys, values, window=self.s.window, sinks=self.sinks)[0]
        return self.out.exact((x if gates is None else x * gates.sigmoid()).flatten(1))

    def check(self, assert_near: Callable[[Tensor, Tensor, str], None]) -> None:
        rows = self.cache.flatten(0, 1)
        assert_near(rows[self.slots[-1:]], self.written, "the cache")
        assert_same_bits(rows[self.slots[:-1]], self.earlier)
        expect(int((~rows.isnan()).sum()) == rows[self.slots].numel(), "an unused slot was written")


class Delta:
    """Its slot is the second of three, and holds NaN too if the token is the first. `extras` has 16-bit states."""

    DIM, TAPS = 128, 4

    def __init__(self, s: Shape) -> None:
        self.s, self.widths = s, [count * self.DIM for count in (s.kv_heads, s.kv_heads, s.heads, s.heads)]
        self.inputs, self.out = Linear(s, sum(self.widths), s.hidden), Linear(s, s.hidden, self.widths[3])
        self.gates = Linear(dataclasses.replace(s, format="dense"), 2 * s.heads, s.hidden)
        self.taps = randn(channels := sum(self.widths[:3]), self.TAPS, dtype=s.dtype, scale=0.7)
        self.norm, (self.a_log, self.dt_bias) = 1 + randn(self.DIM, dtype=s.dtype, scale=0.2), torch.randn(2, s.heads)
        self.slots, self.lengths = int32([1])[None], int32([s.length])
        self.states = nans(3, s.heads, self.DIM, self.DIM, dtype=s.dtype if s.extras else torch.float32)
        self.histories = nans(3, self.TAPS - 1, channels, dtype=s.dtype)
        if s.length > 1:
            self.states[1].normal_(0, 0.1), self.histories[1].normal_()
        self.before = self.states[1].nan_to_num(), self.histories[1].nan_to_num()

    def _split(self, x: Tensor) -> list[Tensor]:
        return [own.unflatten(1, (-1, self.DIM)) for own in x.split(self.widths, 1)]

    def __call__(self, hidden: Tensor, norm: wootz.Norm | None, **options: Any) -> Any:
        (q, k, v, z), (b, a) = self._split(self.inputs(hidden, norm=norm)), self.gates(hidden, norm=norm).chunk(2, 1)
        x = wootz.delta_rule(
            q, k, v, a, b, self.states, self.slots, self.lengths, conv_weight=self.taps, conv_states=self.histories,
            a_log=self.a_log, dt_bias=self.dt_bias, z=z, norm_weight=self.norm, eps=EPS,
            quantize=self.out.weight.quantizer,
        )  # fmt: skip
        return self.out(x, **options)

    def exact(self, x: Tensor) -> Tensor:
        (b, a), (own, z) = self.gates.exact(x).chunk(2, 1), self.inputs.exact(x).split(len(self.taps), 1)
        self.history = torch.cat([self.before[1], own])
        q, k, v, z = self._split(torch.cat([F.silu(oracles.convolved(self.history, self.taps))[-1:], z], 1))
        q, k = (own * (own.square().sum(2, keepdim=True) + 1e-6).rsqrt() for own in (q, k))
        decays = -self.a_log.double().exp() * F.softplus(a + self.dt_bias)
        o, _, [*_, self.state] = oracles.delta_rule(q, k, v, decays, b.sigmoid(), self.before[0].double(), 1)
        return self.out.exact((oracles.rms_norm(o, self.norm, EPS) * F.silu(z)).flatten(1))

    def check(self, assert_near: Callable[[Tensor, Tensor, str], None]) -> None:
        assert_near(self.states[1], self.state, "the state")
        assert_near(self.histories[1, -1], self.history[-1], "the history")
        assert_same_bits(self.histories[1, :-1], self.before[1][1:])
        expect(self.states[::2].isnan().all() & self.histories[::2].isnan().all(), "an unused slot was written")


class Mlp:
    def __init__(self, s: Shape) -> None:
        self.gate_up, self.down = Linear(s, 2 * s.width, s.hidden, gated=True), Linear(s, s.hidden, s.width)

    def __call__(self, hidden: Tensor, norm: wootz.Norm | None, **options: Any) -> Any:
        x = self.gate_up(hidden, norm=norm, activation="silu", quantize=self.down.weight.quantizer)
        return self.down(x, **options)

    def exact(self, x: Tensor) -> Tensor:
        return self.down.exact(_gated(self.gate_up.exact(x)))


class Moe:
    """Its router's bias keeps the chosen experts clear of the others, so that rounding cannot change the choice."""

    def __init__(self, s: Shape) -> None:
        self.s, count, rows = s, s.experts + s.extras, s.experts + 4 * s.extras
        shapes = (2 * s.width, s.hidden), (s.hidden, s.width)
        (gate_ups, self.gate_ups), (downs, self.downs) = (
            zip(*(s.layer(*shape) for _ in range(count)), strict=True) for shape in shapes
        )
        self.biases = [randn(s.experts, n, dtype=s.dtype, scale=0.3) for n, _ in shapes] if s.extras else None
        self.experts = s.pack(
            wootz.pack_experts, gate_ups[: s.experts], downs[: s.experts],
            shared=(gate_ups[-1], downs[-1]) if s.extras else None,
            biases=(self.biases[0], self.biases[1]) if self.biases else None,
        )  # fmt: skip
        self.router = randn(rows, s.hidden, dtype=s.dtype, scale=s.hidden**-0.5)
        self.router_bias = torch.zeros(rows, dtype=s.dtype).index_fill_(0, torch.randperm(s.experts)[: s.top_k], 12)

    def __call__(self, hidden: Tensor, norm: wootz.Norm | None, **options: Any) -> Any:
        s, x = self.s, torch.empty_like(hidden)
        logits = wootz.linear(
            hidden, self.router, bias=self.router_bias, norm=norm, normalized=x, out_dtype=torch.float32
        )
        shared = logits[:, s.experts : s.experts + 1] if s.extras else None
        routing = wootz.route(logits[:, : s.experts], s.top_k, shared_logits=shared)
        return wootz.moe(x, self.experts, *routing, **options)

    def exact(self, x: Tensor) -> Tensor:
        def of_expert(index: int) -> Tensor:
            first, second = (own[index] for own in self.biases) if self.biases and index >= 0 else (0, 0)
            result: Tensor = _gated(x @ self.gate_ups[index].T + first) @ self.downs[index].T + second
            return result

        logits = self.router.double() @ x[0] + self.router_bias
        chosen, ids = logits[: self.s.experts].topk(self.s.top_k)
        shared = logits[self.s.experts].sigmoid() * of_expert(-1) if self.s.extras else torch.zeros_like(x)
        return sum((w * of_expert(i) for w, i in zip(chosen.softmax(0), ids.tolist(), strict=True)), shared)


class Layers:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.x = shape, randn(1, shape.hidden, dtype=shape.dtype)
        self.sublayers: list[Attention | Delta | Mlp | Moe] = []
        for index in range(shape.layers):
            self.sublayers.append(Delta(shape) if shape.hybrid and index % 2 == 0 else Attention(shape))
            self.sublayers.append(Moe(shape) if shape.experts else Mlp(shape))
        self.norms, self.branch_norms = 1 + randn(2, len(self.sublayers), shape.hidden, dtype=shape.dtype, scale=0.2)
        self.scale = torch.full((1,), 0.8, dtype=shape.dtype)  # Of the hidden states, after a branch.
        self._kept = [own for one in self.sublayers if isinstance(one, Delta) for own in (one.states, one.histories)]
        self._at_first = [own.clone() for own in self._kept]

    def add_to(self, hidden: Tensor) -> Tensor:
        """From the same states each time."""
        for own, at_first in zip(self._kept, self._at_first, strict=True):
            own.copy_(at_first)
        x = hidden
        for index, (sublayer, weight) in enumerate(zip(self.sublayers, self.norms, strict=True)):
            if not self.shape.branches:
                sublayer(hidden, wootz.Norm(weight, EPS), residual=hidden, out=hidden)
                continue
            x = wootz.rms_norm(
                sublayer(x, None if index else wootz.Norm(weight, EPS)), self.norms[(index + 1) % len(self.norms)], EPS,
                residual=hidden, x_weight=self.branch_norms[index], residual_scale=self.scale if index % 2 else None,
            )  # fmt: skip
        return hidden

    def run(self) -> Tensor:
        with deferred(hidden := self.x.clone()):
            return self.add_to(hidden)

    def assert_near(self, got: Tensor, exact: Tensor, what: str) -> None:
        """Roundings add up at random. Those of a layer weigh as much as about six of the hidden states.

        FP8 rounds only what goes into a sublayer's GEMMs, which weighs as much as half of one. The norm of a branch
        doubles that.
        """
        error = float((got - exact).norm() / exact.norm())
        dtype, roundings = (FP8, 0.5 * (1 + self.shape.branches)) if self.shape.quantizes else (self.shape.dtype, 6)
        allowed = torch.finfo(dtype).eps / 2 * (roundings * self.shape.layers) ** 0.5
        expect(error <= allowed, f"{what} is off by {error:.2g}, expected at most {allowed:.2g}")

    def check(self) -> None:
        got, exact = self.run(), self.x.double()
        for index, (sublayer, weight) in enumerate(zip(self.sublayers, self.norms, strict=True)):
            result = sublayer.exact(oracles.rms_norm(exact, weight, EPS))
            if self.shape.branches:
                exact = (exact + oracles.rms_norm(result, self.branch_norms[index], EPS)) * self.scale ** (index % 2)
            else:
                exact = exact + result
            if isinstance(sublayer, Attention | Delta):
                sublayer.check(self.assert_near)
        self.assert_near(got, exact, "the result")
        # FP8's noise would hide a wrong scale. But little of it lies along the result.
        gain = float((got * exact).sum() / exact.square().sum())
        expect(abs(gain - 1) <= torch.finfo(FP8).eps / 10, f"the result is off by a factor of {gain:.3f}")
