"""`wootz check` under torchrun: the all-reduce between real ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from wootz.check import collectives
from wootz.check.cases import Cases
from wootz.check.trial import Outcome, run_cases
from wootz.ranks.local import LocalRanks
from wootz.ranks.peers import Peers
from wootz.record import MULTICAST


def usable(rows: list[tuple[str, str]], device: torch.device) -> list[tuple[str, str]]:
    peers = Peers(device=device)
    if peers.unmapped:
        raise ValueError(f"these ranks use none of Wootz's all-reduce kernels, because {peers.unmapped}")
    if not (rows := [(op, kernel) for op, kernel in rows if peers.multicast or kernel != MULTICAST]):
        raise ValueError("these GPUs have no NVLink multicast")
    return rows


def try_kernel(device: torch.device, kernel: str, _: Callable[[], Cases], timeout: float) -> Outcome:
    """A rank that finds a wrong sum stops, and the others then give up on it."""
    made: dict[int, LocalRanks] = {}
    for hops in collectives.ONE_SHOT_BYTES:
        made[hops] = LocalRanks([Peers(device=device, one_shot_bytes=hops, timeout=min(timeout, 60))])
    torch.manual_seed(0)
    with device:
        own = run_cases(kernel, collectives.cases(lambda one_shot_bytes: made[one_shot_bytes]))
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, own)
    worst: Outcome = min(outcomes, key=lambda outcome: ("wrong", "hung", "not run", "passed").index(outcome.result))
    return worst
