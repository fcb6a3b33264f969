"""Batches for the delta rule, against the recurrence in float64."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import wootz
from wootz.check import oracles
from wootz.check.tensors import FLOAT32_STEP, assert_rounded, assert_same_bits, expect, int32, laid_out, randn

# On the way to a result on tensor cores: q, k, v, the state, and four operands in a chunk. Then the result itself.
ROUNDINGS = 9
LEAST_ERROR = 64 * FLOAT32_STEP  # Of float32 sums and approximate exponentials.


class Heads(NamedTuple):
    keys: int = 2
    group: int = 2
    key_dim: int = 128
    value_dim: int = 128


def assert_near(got: Tensor, exact: Tensor, sizes: Tensor, step: float) -> None:
    """Roundings add up at random. `sizes` is how long each row would be if nothing in it cancelled."""
    errors, allowed = (got.double() - exact).norm(dim=-1), max(ROUNDINGS**0.5 * step / 2, LEAST_ERROR)
    expect((errors <= 4 * allowed * sizes).all(), f"a row is off by {(errors / sizes).max():.2g} of its size")
    least = sizes.norm() / exact.shape[-1] ** 0.5
    expect(errors.norm() <= allowed * max(exact.norm(), least), f"the error is {errors.norm() / exact.norm():.2g}")


class Recurrence:
    """Requests that go on from call to call. Their slots are shuffled, and hold NaN until they are written.

    Unless it is `fused`, q and k come as unit vectors and the gates as they are. Rates run from a head that forgets
    nearly nothing to one that forgets all.
    """

    def __init__(
        self, requests: int, heads: Heads = Heads(), dtype: torch.dtype = torch.bfloat16, *, fused: bool = True,  # noqa: B008
        taps: int = 4, columns: int = 1, wide: bool = True, layout: str = "dense",
    ) -> None:  # fmt: skip
        self.heads, self.dtype, self.fused, self.layout, self.taps = heads, dtype, fused, layout, taps
        self.widths = [heads.keys * heads.key_dim] * 2 + [heads.keys * heads.group * heads.value_dim]
        count, channels, slots = heads.keys * heads.group, sum(self.widths), requests * columns + 2
        shape = (slots, count, heads.value_dim, heads.key_dim)
        self.states = laid_out(torch.full(shape, torch.nan, dtype=torch.float32 if wide else dtype), layout)
        self.histories = laid_out(torch.full((slots, taps + columns - 2, channels), torch.nan, dtype=dtype), layout)
        order = torch.randperm(slots).int()
        self.slots, self.spare = order[2:].view(requests, columns), int(order[0])
        self.conv_weight, self.norm_weight = (
            randn(channels, taps, dtype=dtype, scale=0.7),
            randn(heads.value_dim, dtype=dtype),
        )
        self.a_log, self.dt_bias = torch.linspace(-14, 5, count), torch.randn(count)
        # For each request: its inputs so far, and its state after each token of its last call.
        self.past = [torch.zeros((0, channels), dtype=dtype) for _ in range(requests)]
        self.exact = [[torch.zeros(shape[1:], dtype=torch.float64)] for _ in range(requests)]

    def inputs(self, tokens: int) -> list[Tensor]:
        """All of q, k and v, then z, a and b."""
        h, count = self.heads, len(self.a_log)
        x, z = (
            randn(tokens, width, dtype=self.dtype, layout=self.layout) for width in (sum(self.widths), self.widths[2])
        )
        a, b = randn(2, tokens, count, dtype=self.dtype, layout=self.layout)
        if self.fused:
            return [x, z, a, b]
        both = x[:, : 2 * self.widths[0]].unflatten(1, (-1, h.key_dim))
        both.copy_(F.normalize(both.float() + 0.5, dim=2))
        return [x, z, -self.a_log.exp() * F.softplus(a.float()), b.float().sigmoid()]

    def _heads(self, x: Tensor) -> list[Tensor]:
        dims = self.heads.key_dim, self.heads.key_dim, self.heads.value_dim
        return [own.unflatten(1, (-1, dim)) for own, dim in zip(x.split(self.widths, 1), dims, strict=True)]

    def call(self, *args: Any, **options: Any) -> Any:
        return self.bound(*args, **options)()

    def bound(
        self, inputs: Sequence[Tensor], counts: Sequence[int], gated: bool = False, earlier: int = 0, **options: Any
    ) -> Callable[[], Any]:
        """The op with its arguments. Each request has so many `earlier` tokens more than are known here."""
        x, z, a, b = inputs
        lengths = int32([earlier + len(past) + count for past, count in zip(self.past, counts, strict=True)])
        given: dict[str, Any] = {
            "lengths": lengths,
            "slots": self.slots,
            "states": self.states,
            "max_q_len": max(counts),
        }
        if set(counts) != {1} or len(x) != len(counts):
            given["q_starts"] = int32(list(accumulate(counts, initial=0)))
        if self.fused:
            given |= {"conv_weight": self.conv_weight, "conv_states": self.histories}
            given |= {"a_log": self.a_log, "dt_bias": self.dt_bias}
        if gated:
            given |= {"z": z.unflatten(1, (-1, self.heads.value_dim)), "norm_weight": self.norm_weight}
        q, k, v = self._heads(x)
        return partial(wootz.delta_rule, q, k, v, a, b, **given | options)

    def _follow(self, request: int, x: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        self.past[request] = torch.cat([self.past[request], x])
        q, k, v = self._heads(x.double())
        if self.fused:
            q, k, v = self._heads(F.silu(oracles.convolved(self.past[request], self.conv_weight))[-len(x) :])
            q, k = (own * (own.square().sum(2, keepdim=True) + 1e-6).rsqrt() for own in (q, k))
            a, b = -self.a_log.double().exp() * F.softplus(a.double() + self.dt_bias), b.double().sigmoid()
        o, sizes, self.exact[request] = oracles.delta_rule(q, k, v, a, b, self.exact[request][-1], self.slots.shape[1])
        return o, sizes

    def roll_back(self, request: int, rejected: int) -> None:
        if rejected:
            self.past[request], self.exact[request] = self.past[request][:-rejected], self.exact[request][:-rejected]

    def check(self, counts: Sequence[int], inputs: Sequence[Tensor] | None = None, **options: Any) -> None:
        """The next so many tokens of each request. The gated norm is checked on the o that comes without it."""
        x, z, a, b = inputs = inputs or self.inputs(sum(counts))
        before = self.states.clone(), self.histories.clone()
        gated = self.call(inputs, counts, gated=True, **options)
        after = self.states.clone(), self.histories.clone()
        self.states.copy_(before[0]), self.histories.copy_(before[1])
        o = self.call(inputs, counts, **options).unflatten(1, (-1, self.heads.value_dim))
        assert_same_bits(self.states, after[0]), assert_same_bits(self.histories, after[1])  # type: ignore[func-returns-value]
        exact = oracles.rms_norm(o, self.norm_weight, 1e-6).flatten(1) * F.silu(z.double())
        assert_rounded(gated, exact, 16 * FLOAT32_STEP * exact.abs())

        step, accepted = torch.finfo(self.dtype).eps, options.get("accepted")
        parts = zip(*(own.split(list(counts)) for own in (o, x, a, b)), strict=True)
        for request, (got, *given) in enumerate(parts):
            if not len(got):
                continue
            # A 16-bit state is rounded after every token.
            own_step = (
                step if self.states.dtype == torch.float32 else step * (1 + len(self.past[request]) + len(got)) ** 0.5
            )
            assert_near(got, *self._follow(request, *given), own_step)
            slot = self.slots[request, len(got) - 1 if accepted is not None and accepted[request] else 0]
            state = self.exact[request][-1].flatten(1)
            assert_near(self.states[slot].flatten(1), state, state.norm(dim=1), own_step)
