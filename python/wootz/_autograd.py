"""What autograd must know of the native ops: they write into their arguments, and they have no gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


# An op, so that a compiled graph raises when its backward pass runs, and not when that is traced.
@torch.library.custom_op("wootz::_refuse_gradient", mutates_args=())
def _refuse_gradient(op: str, gradient: Tensor) -> Tensor:
    raise RuntimeError(f"wootz.{op} has no gradient: its kernels are for inference. Detach its inputs, or use torch's")


_refuse_gradient.register_fake(lambda op, gradient: gradient.new_empty(()))


class _NoGradient(torch.autograd.Function):
    """Gives `written` as a function of `sources`."""

    @staticmethod
    def forward(ctx: Any, op: str, written: Tensor, *sources: Tensor) -> Tensor:
        ctx.op, ctx.sources = op, [(source.shape, source.dtype) for source in sources]
        return written.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        refusal = _refuse_gradient(ctx.op, gradient)
        return None, None, *(refusal.to(dtype).expand(shape) for shape, dtype in ctx.sources)


def note_writes(op: str, written: Sequence[Tensor], arguments: Sequence[Any]) -> None:
    """Raises the versions of what an op is about to write, and makes a backward pass through that raise."""
    compiling = torch.compiler.is_compiling()  # The compiler reads the op's schema, and sees to versions itself.
    if not compiling:
        torch._C._increment_version(written)
    if torch.is_grad_enabled() and (compiling or torch._C._any_requires_grad(*arguments)):
        given = [x for own in arguments for x in (own if isinstance(own, list) else [own])]
        sources = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
        for tensor in written:
            if sources and tensor.is_floating_point():
                tensor.copy_(_NoGradient.apply(op, tensor.detach(), *sources))  # A copy onto itself moves no data.
