"""Between the tensors that callers have and those that kernels take: rows whose last dimension is dense."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor


@overload
def dense(x: Tensor) -> Tensor: ...
@overload
def dense(x: Tensor | None) -> Tensor | None: ...
def dense(x: Tensor | None) -> Tensor | None:
    """`x`, or a copy if its last dimension has gaps."""
    return x if x is None or x.is_contiguous() or x.stride(-1) == 1 else x.contiguous()


@overload
def copy_back(x: Tensor, written: Tensor) -> Tensor: ...
@overload
def copy_back(x: Tensor | None, written: Tensor | None) -> Tensor | None: ...
def copy_back(x: Tensor | None, written: Tensor | None) -> Tensor | None:
    """`x`, holding what a kernel wrote to `dense(x)`."""
    return x if x is None or written is None or written is x else x.copy_(written)


def is_readable(x: Tensor) -> bool:
    """Whether the host can look at its values."""
    return not (x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def flat(scale: Tensor | None) -> Tensor | None:
    return scale[None] if scale is not None and scale.dim() == 0 else dense(scale)


@overload
def stored(cache: Tensor) -> Tensor: ...
@overload
def stored(cache: Tensor | None) -> Tensor | None: ...
def stored(cache: Tensor | None) -> Tensor | None:
    """Engines keep FP8 caches as bytes."""
    return cache.view(torch.float8_e4m3fn) if cache is not None and cache.dtype == torch.uint8 else cache


def rows(x: Tensor) -> Tensor:
    """`x` as [tokens, width]."""
    return dense(x if (dims := x.dim()) == 2 else x.flatten(0, -2) if dims > 2 else x[None])


def _writable(x: Tensor) -> bool:
    return x.is_contiguous() or (x.dim() == 2 and x.stride(-1) == 1)


def writable_rows(x: Tensor) -> Tensor:
    """As `rows`, for a tensor that a kernel writes. Follow the kernel with `write_back`."""
    return rows(x if _writable(x) else x.contiguous())


def write_back(x: Tensor, written: Tensor) -> Tensor:
    return x if written is x or _writable(x) else x.copy_(written.view(x.shape))


def expect_shape(op: str, name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape != tuple(shape):
        raise ValueError(f"{op}: {name} has shape {list(x.shape)}, expected {list(shape)}")
    return x


def expect_dims(op: str, name: str, x: Tensor, *dims: str) -> None:
    if x.dim() != len(dims):
        raise ValueError(f"{op}: {name} has shape {list(x.shape)}, expected [{', '.join(dims)}]")


def expect_rows(op: str, x: Tensor) -> None:
    if x.dim() == 0:
        raise ValueError(f"{op}: x has shape [], expected at least one dimension")


def result(op: str, out: Tensor | None, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """The caller's `out`, or a new tensor."""
    if out is None:
        return like.new_empty(shape, dtype=dtype)
    if dtype is not None and out.dtype != dtype:
        raise ValueError(f"{op}: out has dtype {out.dtype}, expected {dtype}")
    if out.dim() and out.stride(-1) == 0 and out.numel() and out.shape[-1] > 1:  # The library would only see a copy.
        raise ValueError(f"{op}: out has elements that share memory, expected a place for each")
    return expect_shape(op, "out", out, shape)
