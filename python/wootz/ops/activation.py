"""Activations, under vLLM's names.

The gated ones take [..., 2 * width] and round after the function and after the product, as torch does. All take
`quantize=` and `scale=`, as in `wootz.quantize`, and then give a `Quantized` of their rounded result.
"""

import math
from typing import Any, TypedDict

from torch import Tensor
from typing_extensions import Unpack

from wootz._library import call, native
from wootz._tensors import dense, expect_rows, rows
from wootz.formats.quantize import Quantized, Quantizer, emit

# wootz::Activation
FUNCTIONS = {
    "silu_and_mul": 1, "gelu_and_mul": 2, "gelu_tanh_and_mul": 3, "fatrelu_and_mul": 4, "mul_and_silu": 5,
    "swigluoai_and_mul": 6, "gelu_new": 7, "gelu_fast": 8, "gelu_quick": 9,
}  # fmt: skip
FUSABLE = {name: FUNCTIONS[f"{name}_and_mul"] for name in ("silu", "gelu", "gelu_tanh")}
_GATES = FUSABLE | {"sigmoid": 10}
ALPHA = 1.702  # swigluoai's default. No other activation takes another.


class Output(TypedDict, total=False):
    quantize: str | Quantizer | None
    scale: Tensor | None
    out: Tensor | Quantized | None


def _activate(
    name: str,
    x: Tensor,
    alpha: float = ALPHA,
    limit: float = 0,
    *,
    quantize: str | Quantizer | None = None,
    scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    def kernel(written: Tensor, *quantizer: Any) -> None:
        call(native.activation, written, rows(x), FUNCTIONS[name], alpha, limit, *quantizer)

    expect_rows(name, x)
    return emit(name, kernel, x, (*x.shape[:-1], x.shape[-1] // (2 if "_and_" in name else 1)), quantize, scale, out)


def silu_and_mul(x: Tensor, **output: Unpack[Output]) -> Any:
    """silu(first half) * second half."""
    return _activate("silu_and_mul", x, **output)


def mul_and_silu(x: Tensor, **output: Unpack[Output]) -> Any:
    """first half * silu(second half)."""
    return _activate("mul_and_silu", x, **output)


def gelu_and_mul(x: Tensor, **output: Unpack[Output]) -> Any:
    """gelu(first half) * second half."""
    return _activate("gelu_and_mul", x, **output)


def gelu_tanh_and_mul(x: Tensor, **output: Unpack[Output]) -> Any:
    """As `gelu_and_mul`, with gelu's tanh form."""
    return _activate("gelu_tanh_and_mul", x, **output)


def fatrelu_and_mul(x: Tensor, threshold: float = 0.0, **output: Unpack[Output]) -> Any:
    """The first half, or 0 where that is at most `threshold`, times the second half."""
    return _activate("fatrelu_and_mul", x, ALPHA, threshold, **output)


def swigluoai_and_mul(x: Tensor, alpha: float = ALPHA, limit: float = 7.0, **output: Unpack[Output]) -> Any:
    """(u + 1) * g * sigmoid(alpha * g), rounded once, for g = min(even columns, limit), u = odd ones within +-limit."""
    return _activate("swigluoai_and_mul", x, alpha, limit, **output)


def gelu_new(x: Tensor, **output: Unpack[Output]) -> Any:
    """gelu's tanh form, rounded once."""
    return _activate("gelu_new", x, **output)


def gelu_fast(x: Tensor, **output: Unpack[Output]) -> Any:
    """Another spelling of `gelu_new`'s formula."""
    return _activate("gelu_fast", x, **output)


def gelu_quick(x: Tensor, **output: Unpack[Output]) -> Any:
    """x * sigmoid(1.702 * x), rounded once."""
    return _activate("gelu_quick", x, **output)


def gate(
    x: Tensor,
    gates: Tensor,
    activation: str = "sigmoid",
    *,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    quantize: str | Quantizer | None = None,
    scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """x * activation(gates), rounded once.

    Args:
        x: [..., width].
        gates: Shaped as `x`, or [..., heads, width / heads], whose heads may lie apart.
        activation: "sigmoid", "silu", "gelu" or "gelu_tanh".
        weight, eps: [dim]. Each so many values of `x` first go through that RMS norm.
    """
    expect_rows("gate", x)
    if activation not in _GATES:
        raise ValueError(f"gate: activation is {activation!r}, expected one of {list(_GATES)}")
    heads = gates if gates.dim() > x.dim() else gates.unsqueeze(-min(2, gates.dim() + 1))
    if heads.dim() != x.dim() + 1 or heads.shape[:-2] != x.shape[:-1]:
        raise ValueError(f"gate: gates has shape {list(gates.shape)}, expected {list(x.shape)}, or that in heads")
    heads = dense(heads.reshape(math.prod(x.shape[:-1]), *heads.shape[-2:]))

    def kernel(written: Tensor, *quantizer: Any) -> None:
        call(native.gate, written, rows(x), heads, _GATES[activation], dense(weight), eps, *quantizer)

    return emit("gate", kernel, x, x.shape, quantize, scale, out)
