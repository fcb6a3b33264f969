"""What users type or pipe in. It is UTF-8, where a byte-order mark and the kind of line ending make no difference."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import cast

import torch.distributed as dist

from wootz.ranks import launch


def _open_stdin(hint: str) -> None:
    # Bytes that are not UTF-8 get through, so that the error can say where they are.
    cast(io.TextIOWrapper, sys.stdin).reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if sys.stdin.isatty():
        print(hint, file=sys.stderr)


def read_prompt() -> str:
    """All of stdin but its last line ending. Ranks share a stdin, so the first reads it for all."""
    prompt = [""]
    if launch.rank() == 0:
        _open_stdin("Type the prompt, and then Ctrl-D on a line of its own.")
        prompt = [sys.stdin.read().removesuffix("\n")]
    if launch.is_several():
        dist.broadcast_object_list(prompt)
    if not prompt[0]:
        raise ValueError("there is no prompt: give it as an argument, or on stdin")
    return prompt[0]


def read_messages(hint: str) -> Iterator[str]:
    """Each line of stdin that is not blank. In a terminal they can be edited, and a pasted text is one message."""
    _open_stdin(hint)
    if shown := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ModuleNotFoundError):  # Python can be built without it.
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("\n> " if shown else "")).strip():
                yield line
    if shown:
        print()


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """In a terminal, Ctrl-C or a message that is refused ends only this block."""
    try:
        yield
    except (KeyboardInterrupt, ValueError, MemoryError) as error:
        if not sys.stdin.isatty():
            raise
        print("" if isinstance(error, KeyboardInterrupt) else f"wootz: {error}", file=sys.stderr)
