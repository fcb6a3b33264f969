"""Sums over ranks, alone or behind the op that makes each rank's part."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import copy_back, dense, expect_rows, expect_shape, result, rows, writable_rows, write_back
from wootz.formats.format import FLOATS
from wootz.formats.quantize import Quantized, Quantizer, as_quantizer, emit
from wootz.formats.quantize import quantize as quantize_op
from wootz.ops.norm import Norm, rms_norm
from wootz.ranks.peers import Peers, default_peers


class Reduction(NamedTuple):
    """The arguments of an `all_reduce`, for the ops that can send their result into one."""

    peers: Peers
    residual: Tensor | None = None
    norm: Norm | None = None
    quantize: str | Quantizer | None = None
    out: Tensor | Quantized | None = None

    def _is_direct(self, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        return self.peers.group is None or self.peers.takes(math.prod(shape[:-1]), shape[-1] * dtype.itemsize)

    def scratch(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For a rank's part."""
        if self.peers.group is None or self._is_direct(shape, dtype):
            return like.new_empty(shape, dtype=dtype)
        return self.peers.group.scratch(like, shape, dtype)

    def of(self, op: str, part: Tensor, make: Callable[..., object]) -> Any:
        """`make()` writes the part. Given the native arguments of an all-reduce, it does that too."""
        peers, residual, norm, quantize, out = self
        peers.expect_device(op, part)
        if residual is not None:
            expect_shape(op, "residual", residual, part.shape)
            out = residual if out is None and norm is None and quantize is None else out
        if peers.group and not self._is_direct(part.shape, part.dtype):
            for name, tensor in {"x": part, "residual": residual, "out": out}.items():
                if isinstance(tensor, Tensor) and (tensor.dtype != part.dtype or part.dtype not in FLOATS):
                    raise ValueError(f"{op}: {name} has dtype {tensor.dtype}, expected one of floats for all")
            make()
            return self._finish(op, peers.add_up(part), out)

        def kernel(written: Tensor, recipe: list[int], *scales: Tensor | None) -> None:
            finished = written if recipe or norm else None
            total = (
                writable_rows(residual)
                if residual is not None
                else part.new_empty(rows(part).shape)
                if finished is not None
                else written
            )
            weight, eps, offset = Norm(*norm or (None, 0.0))
            make(
                peers.fields, total, residual is not None, finished, norm is not None,
                dense(weight), eps, offset, recipe, *scales,
            )  # fmt: skip
            if residual is not None:
                write_back(residual, total)
            if finished is None and written is not total:
                written.copy_(total)

        return emit(op, kernel, part, part.shape, quantize, None, out)

    def _finish(self, op: str, total: Tensor, out: Tensor | Quantized | None) -> Any:
        if self.norm:
            return rms_norm(total, *self.norm, residual=self.residual, quantize=self.quantize, out=out)
        total = total if self.residual is None else self.residual.add_(total)
        if isinstance(out, Quantized) or self.quantize:
            return quantize_op(total, self.quantize, out=out)  # type: ignore[arg-type]
        return result(op, out, total, total.shape).copy_(total)


def all_reduce(
    x: Tensor,
    peers: Peers | None = None,
    *,
    residual: Tensor | None = None,
    norm: Norm | None = None,
    quantize: str | Quantizer | None = None,
    scale: Tensor | None = None,
    out: Tensor | Quantized | None = None,
) -> Any:
    """The sum of every rank's `x`, with the same bits on all of them.

    In peer memory the parts are added in float32, in the order of ranks, and what follows takes no launch of its own.

    Args:
        x: float32, float16 or bfloat16.
        peers: By default all the ranks of `torch.distributed`. The first such call must not be captured.
        residual: The rounded sum is added to it in place, and the result is made from that.
        norm: (weight, eps), or a `Norm`. The result goes through that `rms_norm`.
        quantize: With `scale`, as in `wootz.quantize`. The result is then a `Quantized`.
        out: It may be `x`.
    """
    if scale is not None and quantize is None:
        raise ValueError("all_reduce: scale is given, expected it only with quantize=")
    quantizer = None if quantize is None else as_quantizer("all_reduce", quantize, scale)
    reduction = Reduction(peers or default_peers(x.device), residual, norm, quantizer, out)

    def run(own: Reduction, part: Tensor) -> Any:
        return own.of("all_reduce", part, lambda *rest: rest and call(native.all_reduce, rows(part), *rest))

    if norm or quantizer or isinstance(out, Quantized):
        expect_rows("all_reduce", x)
        return run(reduction, x)
    # As one row, so that short ones are not each padded.
    target = (
        result("all_reduce", out, x, x.shape)
        if residual is None
        else expect_shape("all_reduce", "residual", residual, x.shape)
    )
    out = target if out is None else expect_shape("all_reduce", "out", out, x.shape)
    row = (packed := target.contiguous()).view(1, -1 if x.numel() else 0)
    run(reduction._replace(residual=None if residual is None else row, out=row), x.reshape(row.shape))
    copy_back(target, packed)
    return out if out is target else out.copy_(target)
