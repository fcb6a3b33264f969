"""Devices, and the settings that decide how ops run on them."""

import contextlib
import functools
import json
import operator
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from wootz._library import call, native

DeviceLike = torch.device | str | None

_DEFAULTS: dict[str, Any] = {
    "disable": (),
    "max_sms": 0,
    "max_shared_memory": 0,
    "kernel": "",
    "variant": 0,
    "batch_invariant": False,
}


class _OpenBlocks(threading.local):
    """What each of a thread's `settings` blocks sets. Those of generators and coroutines can end in any order."""

    def __init__(self) -> None:
        self.values: dict[object, dict[str, Any]] = {}


_blocks = _OpenBlocks()


def resolve_device(device: DeviceLike = None) -> torch.device:
    """The CPU or a numbered GPU. By default the current GPU, if there is one and this build has kernels for it."""
    if device is None:
        usable = (
            torch.cuda.is_available() and _describe(-1)["cuda"] and _describe(torch.cuda.current_device())["kernels"]
        )
        device = "cuda" if usable else "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"the device is {device}, expected cpu or cuda")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"the device is {device}, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def device_index(device: torch.device) -> int:
    return device.index if device.type == "cuda" else -1


def _describe(index: int) -> dict[str, Any]:
    return dict(json.loads(call(native._describe, index)))


def _describe_arch(arch: str) -> dict[str, Any]:
    if not (match := re.fullmatch(r"sm_([0-9]{2,3})[af]?|([0-9]{1,2})\.([0-9])[af]?", arch)):
        raise ValueError(f"arch is {arch!r}, expected a form like sm_121 or 12.1")
    return dict(json.loads(call(native._describe_arch, int(match[1] or match[2] + match[3]))))


def info(device: DeviceLike = None, *, arch: str | None = None) -> dict[str, Any]:
    """Describes the build and a device, or with `arch` (as "sm_121") a card that need not be present.

    `ops` lists each op's usable kernels in the order they are tried, and `takes` says which arguments each accepts.
    `checked` has the verdicts of `wootz check`. `off` lists the kernels that are not chosen: those that failed it, and
    the `unproven` that have not passed it.
    """
    if arch is None:
        device = resolve_device(device)
        found = _describe(device_index(device))
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    elif device is None:
        found, name = _describe_arch(arch), None
    else:
        raise ValueError("both a device and an arch are given, expected one")
    kernels, ops = found["kernels"], dict[str, list[str]]()
    for kernel in kernels:
        ops.setdefault(kernel["op"], []).append(kernel["name"])
    return {
        "version": found["version"],
        "build": found["build"],
        "torch": str(torch.__version__),
        "cuda": found["cuda"] or None,
        "targets": found["targets"].split(),
        "device": device and str(device),
        "name": name,
        "arch": f"sm_{found['arch']}" if found["arch"] else None,
        "sms": found["sms"],
        "shared_memory": found["shared_memory"],
        "features": found["features"],
        "ops": ops,
        "takes": {kernel["name"]: kernel["takes"] for kernel in kernels},
        "unproven": [kernel["name"] for kernel in kernels if kernel["unproven"]],
        "checked": {kernel["name"]: kernel["check"] for kernel in kernels if kernel["check"]},
        "off": [k["name"] for k in kernels if k["check"] == "failed" or (k["unproven"] and not k["check"])],
        "tuned": found["tuned"],
    }


def summary(about: dict[str, Any]) -> str:
    """Two lines on the build and the device, from `info`."""
    build = f"CUDA {about['cuda']} for {' '.join(about['targets'])}" if about["cuda"] else "built for the CPU alone"
    device = about["device"] or about["arch"]
    if about["device"] and about["arch"]:
        device += f": {about['name']}, {about['arch']}, {about['sms']} SMs"
    return (
        f"Wootz {about['version']} ({about['build']}), {build}, on torch {about['torch']}\n"
        f"{device}; features: {' '.join(about['features']) or 'none in this build'}"
    )


def current_settings() -> dict[str, Any]:
    """This thread's, as `settings` takes them."""
    return functools.reduce(operator.or_, _blocks.values.values(), dict(_DEFAULTS))


def _configure() -> None:
    disabled, *others = current_settings().values()
    call(native._configure, " ".join(disabled), *others)


@contextlib.contextmanager
def settings(
    *,
    disable: Iterable[str] | None = None,
    max_sms: int | None = None,
    max_shared_memory: int | None = None,
    kernel: str | None = None,
    variant: int | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[None]:
    """Changes how this thread's ops are launched, until the block ends. What is not given stays as it is.

    Args:
        disable: Features to do without, as `info` names them. `["pdl"]` stops kernels from overlapping.
        max_sms: Plan for at most so many SMs; 0 is all.
        max_shared_memory: Give a block at most so many bytes; 0 is the card's limit.
        kernel: The op that has a kernel of this name runs it, or raises if it cannot; "" is none.
        variant: A kernel that has several tile shapes takes this one, from 1, or raises; 0 leaves it the choice.
        batch_invariant: A token's results have the same bits whatever else is in the batch, and however many of its
            request's tokens are.
    """
    if disable is not None:
        disable = (disable,) if isinstance(disable, str) else tuple(disable)
    given = {
        "disable": disable,
        "max_sms": max_sms,
        "max_shared_memory": max_shared_memory,
        "kernel": kernel,
        "variant": variant,
        "batch_invariant": batch_invariant,
    }
    blocks, block = _blocks.values, object()
    blocks[block] = {name: value for name, value in given.items() if value is not None}
    try:
        _configure()
        yield
    finally:
        del blocks[block]
        _configure()


def is_batch_invariant() -> bool:
    return bool(current_settings()["batch_invariant"])


def has_blackwell_kernel(about: dict[str, Any], op: str, precision: str) -> bool:
    """Whether one is on for this op and these activations, on the device that `info` has described."""
    names = (name for name in about["ops"].get(op, ()) if name not in about["off"])
    return any(re.match(rf"sm1\d\d_{precision}_", name) for name in names)


def fence(device: DeviceLike = None) -> None:
    """Makes earlier work on the current stream finish before any later kernel starts.

    Kernels read packed weights while their predecessor still runs. Call this after writing to a packed weight's tensors
    by any means other than `pack`.
    """
    call(native._fence, device_index(resolve_device(device)))
