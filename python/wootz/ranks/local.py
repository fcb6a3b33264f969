"""Runs work on the ranks that this process has. The checks, the benchmark and the tests share it."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from wootz.graphs import capture
from wootz.ranks.partition import partition
from wootz.ranks.peers import Peers
from wootz.runtime import current_settings, info, settings

T = TypeVar("T")


def _under(inherited: dict[str, Any], work: Callable[[Peers], T], peers: Peers) -> T:
    with settings(**inherited):
        return work(peers)


class LocalRanks:
    """The one that torchrun gave it, or all of them: as threads, or as streams with a share each of the SMs."""

    def __init__(self, peers: Sequence[Peers]) -> None:
        self.peers, self.device, self.count = peers, peers[0].device, peers[0].ranks
        self.streams, self.sms = [None], 0
        if self.device.type == "cuda" and len(peers) > 1:
            self.streams, self.sms = partition(self.device, len(peers))

    @staticmethod
    def all(count: int, device: torch.device, **options: Any) -> "LocalRanks":
        return LocalRanks(Peers.in_process(count, device=device, **options))

    def max_sms(self) -> int:
        """The setting under which a rank's work runs."""
        allowed: int = info(self.device)["sms"]
        return min(self.sms or allowed, allowed)

    def capture(self, work: Callable[[Peers], object]) -> Callable[[], None]:
        """Gives a function that replays every rank's graph, between the current stream's earlier and later work."""
        with settings(max_sms=self.max_sms()):
            replays = [
                capture(functools.partial(work, own), self.device, stream)
                for own, stream in zip(self.peers, self.streams, strict=True)
            ]
        if len(replays) == 1:
            return replays[0]

        def replay() -> None:
            start = (main := torch.cuda.current_stream(self.device)).record_event()
            for stream, own in zip(self.streams, replays, strict=True):
                with torch.cuda.stream(stream):
                    start.wait()
                    own()
            for stream in self.streams:
                main.wait_stream(stream)  # type: ignore[arg-type]

        return replay

    def run(self, work: Callable[[Peers], T]) -> list[T]:
        """Each rank's result. Streams' work is captured first, as loading a kernel waits for those that are running."""
        results: list[T] = []
        if len(self.peers) == 1:
            results.append(work(self.peers[0]))
        elif self.device.type == "cpu":
            with ThreadPoolExecutor(self.count) as threads:
                results += threads.map(functools.partial(_under, current_settings(), work), self.peers)
        else:
            (replay := self.capture(lambda own: results.append(work(own))))()
            torch.cuda.synchronize(self.device)
            del replay
        for own in self.peers:
            own.wait()
        return results
