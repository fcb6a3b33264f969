"""The ranks of vLLM's tensor parallelism. They check Wootz's all-reduce and race it against vLLM's."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

import wootz
from wootz.integrations.vllm.layers.fused_reduce import PEERS
from wootz.integrations.vllm.switch import Left, Switch, leave_if
from wootz.ranks.group import Mapping, Unmapped
from wootz.ranks.launch import START_S
from wootz.ranks.peers import Peers

RACE_TOKENS, RACE_CALLS, RACE_TIMEOUT_S = (1, 4, 16, 64, 256, 1024), 8, 2
HEAD_START_CYCLES = 3_000_000  # For the host to queue all the calls, so that its own time does not count.


def _time_ms(call: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    torch.cuda._sleep(HEAD_START_CYCLES)
    for event, calls in zip(events, (1, RACE_CALLS), strict=True):  # The first call brings the ranks into step.
        for _ in range(calls):
            call()
        event.record()
    events[1].synchronize()
    return float(events[0].elapsed_time(events[1]))


class VllmPeers(Peers):
    """What peer memory does not take goes to vLLM's all-reduce.

    Attributes:
        most_tokens: Of a message that it does take.
    """

    _uses_nccl = False

    def __init__(self, config: Any, switch: Switch) -> None:
        self._vllm, self._config, self._switch, self.most_tokens = get_tp_group(), config, switch, RACE_TOKENS[-1]
        timeout = config.parallel_config.distributed_timeout_seconds or START_S  # Ranks may compile for minutes.
        super().__init__(self._vllm.cpu_group, device=self._vllm.device, timeout=timeout)
        if self.unmapped is None:
            self._set_timeout(RACE_TIMEOUT_S)
            self._race(config.model_config.get_hidden_size(), config.model_config.dtype)
            self._set_timeout(timeout)

    def _map(self, nbytes: int) -> Mapping:
        try:
            self._switch.require("all_reduce")
            disabled = self._config.parallel_config.disable_custom_all_reduce and not self._switch.forced
            leave_if({"custom all-reduces are off": disabled})
        except Left as reason:
            raise Unmapped(str(reason)) from None
        return super()._map(nbytes)

    def add_up(self, part: Tensor) -> Tensor:
        total: Tensor = self._vllm.all_reduce(part)
        return total

    def _lap(self, tokens: int, hidden: int, dtype: torch.dtype) -> tuple[float, float] | None:
        """Wootz's time and vLLM's, each with the norm behind it. None if the sums differ."""
        assert self.group
        generator, norm = torch.Generator(self.device).manual_seed(self.rank), wootz.Norm(None, 1e-6)
        x = torch.empty((tokens, hidden), dtype=dtype, device=self.device)
        ours, theirs = torch.zeros_like(x), torch.zeros_like(x)
        calls = (
            lambda: wootz.all_reduce(x.clone(), self, residual=ours, norm=norm),  # Outside a graph, vLLM's copies too.
            lambda: wootz.rms_norm(self.add_up(x), *norm, residual=theirs),
        )
        try:
            for _ in range(3):  # Small whole numbers, whose sums are exact in any order.
                x.random_(-4, 5, generator=generator)
                calls[1]()
                torch.cuda.synchronize(self.device)
                calls[0]()
            right = ours.equal(theirs)
        except RuntimeError:  # A sum never came.
            right = False
        if not all(self.group.gather(right)):
            return None
        times = self.group.gather([min(_time_ms(call) for _ in range(2)) for call in calls])
        return max(own[0] for own in times), max(own[1] for own in times)

    def _race(self, hidden: int, dtype: torch.dtype) -> None:
        row_bytes, won = hidden * dtype.itemsize, 0
        for tokens in (own for own in RACE_TOKENS if self.takes(own, row_bytes)):
            if (times := self._lap(tokens, hidden, dtype)) is None:
                self.unmapped = "Wootz's gave a wrong sum"
                self._failed.zero_()
                return
            if times[0] > times[1] and not self._switch.forced:
                break
            won = tokens
        self.most_tokens, self.unmapped = won, None if won else "vLLM's is faster here"

    def takes(self, tokens: int, row_bytes: int) -> bool:
        return super().takes(tokens, row_bytes) and tokens <= self.most_tokens

    def remark(self) -> str:
        if self.unmapped:
            return f" It leaves all-reduces, because {self.unmapped}."
        return f" It takes all-reduces of up to {self.most_tokens} tokens."


def tp_peers(config: Any, switch: Switch) -> VllmPeers | None:
    """All the ranks call it together."""
    group = get_tp_group()
    if group.world_size > 1 and group.unique_name not in PEERS:
        PEERS[group.unique_name] = VllmPeers(config, switch)
    return cast(VllmPeers | None, PEERS.get(group.unique_name))
