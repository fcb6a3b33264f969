"""The ops of a decoder's layers, as one call of `wootz::step`."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import Tensor

from wootz._library import call, native
from wootz.runtime import device_index

_op_by_op = contextvars.ContextVar("op_by_op", default=False)


def fuses_steps(device: torch.device) -> bool:
    """Whether deferring can gain anything on this device, with this thread's settings."""
    return not _op_by_op.get() and bool(call(native._fuses_steps, device_index(device)))


@contextlib.contextmanager
def op_by_op() -> Iterator[None]:
    """Models defer none of this thread's ops until the block ends."""
    before = _op_by_op.set(True)
    try:
        yield
    finally:
        _op_by_op.reset(before)


@contextlib.contextmanager
def deferred(hidden: Tensor) -> Iterator[None]:
    """This thread's ops run when the block ends, in one launch where they are whole sublayers that add to `hidden`.

    So nothing but those ops may use their results before that, and only `hidden` and the caches afterwards.
    """
    call(native._begin_step, hidden)
    try:
        yield
    finally:
        call(native._end_step)
