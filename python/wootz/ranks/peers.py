"""The ranks of an all-reduce."""

import functools
import logging
import time
from typing import Any

import torch
from torch import Tensor

from wootz._library import call, native
from wootz.ranks.group import Group, Mapping, Unmapped
from wootz.runtime import DeviceLike, resolve_device

MAX_RANKS, LINE_BYTES = 8, 128  # As in the library.
MAX_BYTES, TIMEOUT_S = 8 << 20, 60.0


class Peers:
    """The members of a process group, who all make one together.

    They then make the same calls in the same order, each on one stream at a time. It must outlive any graph
    that uses it.

    Args:
        group: By default all the ranks of `torch.distributed`, which must have been initialised.
        device: By default the current GPU, if there is one.
        max_bytes: Messages of up to this size go through peer memory, and each rank keeps four times as much for them.
        one_shot_bytes: Up to this size they take one hop, and above it two. The default suits NVLink.
        timeout: The seconds that a rank waits for the others. After that all of them fail, for good.

    Attributes:
        unmapped: None, or the reason why all messages go through NCCL or gloo.
    """

    _uses_nccl = True

    def __init__(
        self,
        group: Any = None,
        *,
        device: DeviceLike = None,
        max_bytes: int = MAX_BYTES,
        one_shot_bytes: int | None = None,
        timeout: float = TIMEOUT_S,
    ) -> None:
        nbytes = self._configure(device, max_bytes, one_shot_bytes, timeout)
        if not torch.distributed.is_available() or not torch.distributed.is_initialized():
            raise ValueError("Peers: torch.distributed has not started, expected a call of init_process_group first")
        self.group: Group | None = Group(group, self.device, timeout, self._uses_nccl)
        self.rank, self.ranks = self.group.rank, self.group.ranks
        if len(set(options := self.group.gather((self.device.type, max_bytes, one_shot_bytes)))) > 1:
            raise ValueError(f"Peers: the ranks' devices, max_bytes and one_shot_bytes are {options}, expected one")
        try:
            self._connect(self._map(nbytes), nbytes)
        except Unmapped as reason:
            self.unmapped: str | None = str(reason)
            if self.rank == 0 and self.device.type == "cuda" and self._uses_nccl:
                logging.getLogger("wootz").warning("wootz: the ranks use NCCL alone, because %s", reason)

    @classmethod
    def in_process(
        cls,
        ranks: int,
        *,
        device: DeviceLike = None,
        max_bytes: int = MAX_BYTES,
        one_shot_bytes: int | None = None,
        timeout: float = TIMEOUT_S,
    ) -> list["Peers"]:
        """Ranks that are threads or streams of one device, for tests. They take no message over `max_bytes`."""
        if not 1 <= ranks <= MAX_RANKS:
            raise ValueError(f"Peers: ranks is {ranks}, expected 1 to {MAX_RANKS}")
        everyone = [cls.__new__(cls) for _ in range(ranks)]
        [nbytes] = {own._configure(device, max_bytes, one_shot_bytes, timeout) for own in everyone}
        memory = torch.full((ranks * nbytes + LINE_BYTES,), 0xFF, dtype=torch.uint8, device=everyone[0].device)
        if memory.is_cuda:
            torch.cuda.current_stream(memory.device).synchronize()
        first = -(-memory.data_ptr() // LINE_BYTES) * LINE_BYTES
        for rank, own in enumerate(everyone):
            own.group, own.rank, own.ranks = None, rank, ranks
            own._connect(Mapping([first + i * nbytes for i in range(ranks)], 0, memory), nbytes)
        return everyone

    def _configure(self, device: DeviceLike, max_bytes: int, one_shot_bytes: int | None, timeout: float) -> int:
        """Gives the size of a buffer."""
        if not 0.001 <= timeout <= 86_400:
            raise ValueError(f"Peers: timeout is {timeout:g} s, expected from a millisecond to a day")
        if one_shot_bytes is not None and one_shot_bytes < 0:
            raise ValueError(f"Peers: one_shot_bytes is {one_shot_bytes}, expected None, or 0 or more")
        self.device, self.max_bytes, self.timeout = resolve_device(device), max_bytes, timeout
        self._one_shot_bytes = -1 if one_shot_bytes is None else one_shot_bytes
        self._failed = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=self.device.type == "cuda")
        self.unmapped, self.multicast = None, False
        return int(call(native._peer_buffer_size, max_bytes))

    def _map(self, nbytes: int) -> Mapping:
        assert self.group
        if self.ranks > MAX_RANKS:
            raise Unmapped(f"there are over {MAX_RANKS} ranks")
        return self.group.map(nbytes)

    def _set_timeout(self, timeout: float) -> None:
        self.timeout, self.fields[4] = timeout, round(timeout * 1000)

    def _connect(self, mapping: Mapping, nbytes: int) -> None:
        self._mapping, self.multicast = mapping, bool(mapping.multicast)
        self.fields = [  # As wootz::Peers.
            self.rank, self.ranks, nbytes, self._one_shot_bytes, round(self.timeout * 1000), self._failed.data_ptr(),
            mapping.multicast, *mapping.addresses,
        ]  # fmt: skip

    def takes(self, tokens: int, row_bytes: int) -> bool:
        """Whether such a message goes through peer memory."""
        unit = LINE_BYTES * self.ranks
        return self.unmapped is None and tokens * (-(-row_bytes // unit) * unit) <= self.max_bytes

    def expect_device(self, op: str, x: Tensor) -> None:
        if x.device != self.device:
            raise ValueError(f"{op}: x is on {x.device}, expected the peers' {self.device}")

    def add_up(self, part: Tensor) -> Tensor:
        """Through NCCL or gloo. The next call may overwrite the sum."""
        assert self.group
        self.check()
        try:
            return self.group.add_up(part)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._failed.fill_(1)
            raise RuntimeError(f"{self._failure()}: {error}") from error

    def _failure(self) -> str:
        return f"all_reduce: a rank died, made other calls or was over {self.timeout:g} s late"

    def check(self) -> None:
        """Raises if any all-reduce that has ended gave up on a rank. Later all-reduces do so by themselves."""
        if self._failed.item():
            raise RuntimeError(f"{self._failure()}, and the sums since then are wrong")

    def wait(self, event: Any = None) -> None:
        """Waits for a CUDA event, or else the current stream, and then does `check`.

        NCCL does not watch the calls in a graph, so this ends them if they take longer than the timeout.
        """
        if self.device.type == "cuda":
            event = event or torch.cuda.current_stream(self.device).record_event()
            deadline = time.monotonic() + self.timeout
            while self.group and not event.query():
                if time.monotonic() > deadline:
                    self._failed.fill_(1)
                    self.group.abort()
                    break
            event.synchronize()
        self.check()


@functools.cache
def _of_world(world: Any, device: torch.device) -> Peers:
    return Peers(world, device=device)


def default_peers(device: torch.device) -> Peers:
    """All the ranks. The first call makes them."""
    return _of_world(torch.distributed.group.WORLD, device)
