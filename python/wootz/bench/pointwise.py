"""Activations and norms. A shape is tokens x the result's width."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import wootz
from wootz.bench.case import Case, Row, expect_close, random, sets_for

EPS = 1e-6


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def silu_and_mul(tokens: int, width: int) -> Case:
    def plain(x: Tensor) -> Tensor:
        return torch.nn.functional.silu(x[:, :width]) * x[:, width:]

    inputs, rival = [random(tokens, 2 * width) for _ in range(sets_for(6 * tokens * width))], _compiled(plain)

    def call(i: int) -> Any:
        return wootz.silu_and_mul(inputs[i % len(inputs)])

    return Case(
        call,
        check=lambda: expect_close(call(0), plain(inputs[0].float())),
        nbytes=6 * tokens * width,
        rivals={"compile": lambda i: rival(inputs[i % len(inputs)])},
    )


def add_rms_norm(tokens: int, width: int) -> Case:
    def plain(x: Tensor, residual: Tensor) -> Tensor:
        summed = residual.add_(x).float()
        return (summed * (summed.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight).to(x.dtype)

    inputs = [(random(tokens, width), random(tokens, width)) for _ in range(sets_for(4 * tokens * width))]
    weight, rival = random(width), _compiled(plain)

    def call(i: int) -> Any:
        x, residual = inputs[i % len(inputs)]
        return wootz.rms_norm(x, weight, EPS, residual=residual)

    def check() -> None:
        expected = plain(inputs[0][0].float(), inputs[0][1].float())
        expect_close(call(0), expected)

    return Case(call, check, nbytes=8 * tokens * width, rivals={"compile": lambda i: rival(*inputs[i % len(inputs)])})


def rows() -> Iterator[Row]:
    for case, width in ((silu_and_mul, 14336), (add_rms_norm, 7168)):
        for tokens in (1, 16, 256, 4096):
            yield Row(case.__name__, f"{tokens}x{width}", partial(case, tokens, width))
