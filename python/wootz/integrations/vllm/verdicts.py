"""What has been found of a card and of a release of vLLM. Each finding is a line in a file beside the card's record."""

import contextlib
import fcntl
from collections.abc import Callable
from pathlib import Path

import torch

import wootz
from wootz import record
from wootz.integrations.vllm.switch import Left

PASSED, SPEED = "passed", "speed"


def path(device: torch.device, subject: str) -> Path:
    return Path(record.path(device) or "/dev/null/wootz").with_suffix(f".vllm-{subject}")


def set_speed(device: torch.device, won: bool) -> None:
    (file := path(device, SPEED)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(PASSED if won else "lost")


def needs_win(device: torch.device) -> bool:
    """Only on Hopper is Wootz known to be faster without one."""
    return "wgmma" not in wootz.info(device)["features"]


def require_speed(device: torch.device) -> str:
    """Raises unless Wootz is known to be faster here. Gives what the log should say of that."""
    if not needs_win(device):
        return ""
    with contextlib.suppress(OSError):
        if path(device, SPEED).read_bytes() == PASSED.encode():
            return " `wootz bench serve` has found it faster on this card."
    name = wootz.info(device)["name"]
    raise Left(f"it is not known to be faster on this {name}. A win in `wootz bench serve` turns it on")


def remembered(device: torch.device, subject: str, find: Callable[[], str]) -> str:
    """One process calls `find`, and the others wait for it."""
    with contextlib.ExitStack() as stack:
        try:
            (file := path(device, subject)).parent.mkdir(parents=True, exist_ok=True)
            kept = stack.enter_context(file.open("a+", errors="replace"))
            fcntl.flock(kept, fcntl.LOCK_EX)
        except OSError:
            return find()
        kept.seek(0)
        if not (verdict := kept.read()):
            kept.write(verdict := find())
        return verdict
