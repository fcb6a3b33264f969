"""The ops of a decoder's layers, as one call of `wootz::step`."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from wootz._library import call, native
from wootz.runtime import device_index, settings


def fuses_steps(device: torch.device) -> bool:
    """Whether deferring can gain anything on this device, with this thread's settings."""
    return bool(call(native._fuses_steps, device_index(device)))


def op_by_op() -> contextlib.AbstractContextManager[None]:
    """For those who watch a model's ops. None is deferred while any kernel but the persistent one is forced."""
    return settings(kernel="cpu_step")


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
