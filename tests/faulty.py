"""The cases of `activation`, with a fault added to each launch of its kernel. Child processes import this."""

import ctypes
import os
import signal
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from wootz.check.cases import CASES


def wrong(out):
    out[-1, -1] += 1


def crash(out):
    if out.is_cuda:
        out[torch.tensor([len(out)])].sum().item()  # A device-side assertion, which ends the context.
    else:
        ctypes.string_at(0)


def hang(out):
    if out.is_cuda:
        torch.cuda._sleep(2**40)
    else:
        time.sleep(600)


def no_memory(out):
    raise torch.OutOfMemoryError("CUDA out of memory")


def killed(out):
    os.kill(os.getpid(), signal.SIGKILL)


def cases(fault):
    class Spoiling(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op.name() == "wootz::activation":
                fault(args[0])
            return result

    with Spoiling():
        yield from CASES["activation"]()
