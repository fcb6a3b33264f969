"""The gated delta rule, with heads of 128 and float32 states. A shape is key heads:value heads_requests x tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from wootz.bench.case import Case, Row, sets_for
from wootz.check.recurrences import Heads, Recurrence

DIM, CHUNK = 128, 64
CHECKED_TOKENS = 300


def _case(key_heads: int, value_heads: int, requests: int, tokens: int, fused: bool) -> Case:
    heads, counts = Heads(key_heads, value_heads // key_heads), [tokens] * requests
    state_bytes, channels = 4 * value_heads * DIM * DIM, (2 * key_heads + value_heads) * DIM
    token_bytes = 2 * channels + 2 * (1 + fused) * value_heads * DIM
    nbytes = requests * (2 * state_bytes + fused * 2 * 6 * channels + tokens * token_bytes)
    with torch.device("cuda"):
        batches = [Recurrence(requests, heads, fused=fused) for _ in range(sets_for(nbytes))]
        for batch in batches:
            batch.states.normal_(), batch.histories.normal_()
        calls = [own.bound(own.inputs(sum(counts)), counts, gated=fused, earlier=1024) for own in batches]

    def call(i: int) -> Any:
        return calls[i % len(calls)]()

    def check() -> None:
        with torch.device("cuda"):
            batch = Recurrence(2, heads, fused=fused)
            for _ in range(2):
                batch.check([min(tokens, CHECKED_TOKENS)] * 2)

    flops = 2 * requests * tokens * value_heads * DIM * (3 * DIM + 2 * CHUNK) if tokens > 1 else 0
    return Case(call, check, nbytes, flops)


def rows() -> Iterator[Row]:
    """`delta_prefill` is the recurrence alone, as others publish it. The other two are a layer's whole op."""
    for value_heads in 48, 32:
        name, case = f"h16:{value_heads}", partial(_case, 16, value_heads)
        for requests, tokens in (1, 8192), (8, 1024):
            yield Row("delta_prefill", f"{name}_{requests}x{tokens}", partial(case, requests, tokens, fused=False))
        for tokens in 256, 8192:
            yield Row("delta_layer", f"{name}_1x{tokens}", partial(case, 1, tokens, fused=True))
        for requests in 1, 16, 64:
            yield Row("delta_decode", f"{name}_{requests}", partial(case, requests, 1, fused=True))
