"""Passes of so many tokens, which make the calls that are to be tuned."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

import wootz
from wootz.bench.linear import DENSE_8B

if TYPE_CHECKING:
    from wootz.runner.model import Model

Work = Callable[[int], None]

PROMPT_TOKENS = 64
STOCK_LAYERS = 6


def of_model(model: "Model") -> Work:
    from wootz.runner.cache import Span
    from wootz.runner.generation import Generation
    from wootz.runner.model import MAX_REQUESTS
    from wootz.runner.sampling import Sampling

    def work(tokens: int) -> None:
        lengths = [min(PROMPT_TOKENS, tokens - first) for first in range(0, tokens, PROMPT_TOKENS)]
        state = Generation(model.network, lengths, 0, Sampling())
        batch = state.cache.prefill([Span(request, 0, length) for request, length in enumerate(lengths)])
        ids = torch.randint(model.config.vocabulary, (tokens,), device=model.device)
        hidden = state.hidden_states(ids, batch)
        if tokens <= MAX_REQUESTS:
            model.network.logits(hidden)

    return work


def of_stock_layers(format: str | None, device: torch.device) -> Work:
    """The GEMMs of a dense 8B model, with random weights."""

    def random(rows: int, columns: int, scale: float = 1) -> torch.Tensor:
        return torch.empty(rows, columns, dtype=torch.bfloat16, device=device).normal_(0, scale)

    layers = [
        [wootz.pack(random(n, k, k**-0.5), format, gated=index == 2) for index, (n, k) in enumerate(DENSE_8B)]
        for _ in range(STOCK_LAYERS)
    ]
    width = layers[0][0].spec.k
    norm = wootz.Norm(random(1, width)[0], 1e-5)

    def work(tokens: int) -> None:
        hidden = random(tokens, width)
        for qkv, out, gate_up, down in layers:
            attended = wootz.linear(hidden, qkv, norm=norm)[:, :width].contiguous()
            wootz.linear(attended, out, residual=hidden, out=hidden)
            activated = wootz.linear(hidden, gate_up, activation="silu", norm=norm, quantize=down.quantizer)
            wootz.linear(activated, down, residual=hidden, out=hidden)

    return work
