"""Random layers for one token, as deferred ops and in float64."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import wootz
from wootz.check import gemms, oracles
from wootz.check.tensors import assert_same_bits, expect, int32, nans, randn
from wootz.ops.step import deferred

EPS = 1e-6


@dataclass(frozen=True)
class Shape:
    format: str = "nvfp4"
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


class Linear:
    def __init__(self, s: Shape, n: int, k: int, gated: bool = False) -> None:
        self.weight, self.values = gemms.make_weight(s.format, n, k, s.dtype, gated=gated)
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
        self.qkv, self.out = (
            Linear(s, (s.heads + 2 * s.kv_heads) * s.dim, s.hidden),
            Linear(s, s.hidden, s.heads * s.dim),
        )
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
        return qkv.unflatten(1, (-1, self.s.dim)).split([self.s.heads, self.s.kv_heads, self.s.kv_heads], 1)

    def add_to(self, hidden: Tensor, norm: wootz.Norm) -> None:
        (q, k, v), (k_cache, v_cache) = self._split(self.qkv(hidden, norm=norm)), self.cache.unbind(3)
        wootz.rope(
            self.positions, q, k, self.cos_sin, interleaved=self.s.extras, v=v, k_cache=k_cache, v_cache=v_cache,
            slots=self.slots[-1:], q_weight=self.norms[0], k_weight=self.norms[1], v_weight=self.norms[2], eps=EPS,
        )  # fmt: skip
        x = wootz.attention(q, k_cache, v_cache, self.table, self.lengths, window=self.s.window, sinks=self.sinks)
        self.out(x.flatten(1), residual=hidden, out=hidden)

    def exact(self, x: Tensor) -> Tensor:
        parts = zip(self._split(self.qkv.exact(x)), self.norms, strict=True)
        q, k, v = (own if weight is None else oracles.rms_norm(own, weight, EPS) for own, weight in parts)
        q, k = (oracles.rope(own, self.cos_sin[self.positions], self.s.extras)[0] for own in (q, k))
        self.written = torch.stack([k, v], 2)
        keys, values = torch.cat([self.earlier, self.written]).unbind(2)
        return self.out.exact(oracles.attention(q, keys, values, window=self.s.window, sinks=self.sinks)[0].flatten(1))


class Mlp:
    def __init__(self, s: Shape) -> None:
        self.gate_up, self.down = Linear(s, 2 * s.width, s.hidden, gated=True), Linear(s, s.hidden, s.width)

    def add_to(self, hidden: Tensor, norm: wootz.Norm) -> None:
        self.down(self.gate_up(hidden, norm=norm, activation="silu"), residual=hidden, out=hidden)

    def exact(self, x: Tensor) -> Tensor:
        return self.down.exact(_gated(self.gate_up.exact(x)))


class Moe:
    """Its router's bias keeps the chosen experts clear of the others, so that rounding cannot change the choice."""

    def __init__(self, s: Shape) -> None:
        self.s, count, rows = s, s.experts + s.extras, s.experts + 4 * s.extras
        shapes = (2 * s.width, s.hidden), (s.hidden, s.width)
        (gate_ups, self.gate_ups), (downs, self.downs) = (
            zip(*(gemms.random_layer(s.format, *shape, s.dtype) for _ in range(count)), strict=True) for shape in shapes
        )
        self.biases = [randn(s.experts, n, dtype=s.dtype, scale=0.3) for n, _ in shapes] if s.extras else None
        self.experts = wootz.pack_experts(
            gate_ups[: s.experts], downs[: s.experts], "lossless" if s.format == "lossless" else None,
            shared=(gate_ups[-1], downs[-1]) if s.extras else None, activations="16bit",
            biases=(self.biases[0], self.biases[1]) if self.biases else None,
        )  # fmt: skip
        self.router = randn(rows, s.hidden, dtype=s.dtype, scale=s.hidden**-0.5)
        self.router_bias = torch.zeros(rows, dtype=s.dtype).index_fill_(0, torch.randperm(s.experts)[: s.top_k], 12)

    def add_to(self, hidden: Tensor, norm: wootz.Norm) -> None:
        s, x = self.s, torch.empty_like(hidden)
        logits = wootz.linear(
            hidden, self.router, bias=self.router_bias, norm=norm, normalized=x, out_dtype=torch.float32
        )
        shared = logits[:, s.experts : s.experts + 1] if s.extras else None
        routing = wootz.route(logits[:, : s.experts], s.top_k, shared_logits=shared)
        wootz.moe(x, self.experts, *routing, residual=hidden, out=hidden)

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
        kinds: list[type[Attention | Mlp | Moe]] = [Attention, Moe if shape.experts else Mlp]
        self.shape, self.sublayers = shape, [kind(shape) for kind in kinds * shape.layers]
        self.norms = 1 + randn(len(self.sublayers), shape.hidden, dtype=shape.dtype, scale=0.2)
        self.x = randn(1, shape.hidden, dtype=shape.dtype)

    def add_to(self, hidden: Tensor) -> Tensor:
        for sublayer, weight in zip(self.sublayers, self.norms, strict=True):
            sublayer.add_to(hidden, wootz.Norm(weight, EPS))
        return hidden

    def run(self) -> Tensor:
        with deferred(hidden := self.x.clone()):
            return self.add_to(hidden)

    def assert_near(self, got: Tensor, exact: Tensor, what: str) -> None:
        """Roundings add up at random. Those of a layer weigh as much as about six of the hidden states."""
        error = float((got - exact).norm() / exact.norm())
        allowed = torch.finfo(got.dtype).eps / 2 * (6 * self.shape.layers) ** 0.5
        expect(error <= allowed, f"{what} is off by {error:.2g}, expected at most {allowed:.2g}")

    def check(self) -> None:
        got, exact = self.run(), self.x.double()
        for sublayer, weight in zip(self.sublayers, self.norms, strict=True):
            exact = exact + sublayer.exact(oracles.rms_norm(exact, weight, EPS))
            if isinstance(sublayer, Attention):
                rows = sublayer.cache.flatten(0, 1)
                self.assert_near(rows[sublayer.slots[-1:]], sublayer.written, "the cache")
                assert_same_bits(rows[sublayer.slots[:-1]], sublayer.earlier)
                expect(int((~rows.isnan()).sum()) == rows[sublayer.slots].numel(), "an unused slot was written")
        self.assert_near(got, exact, "the result")
