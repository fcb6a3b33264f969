"""The calls that can be tuned, taken from real work with their tensors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from wootz import record
from wootz.ops.step import op_by_op
from wootz.record import Choice

# Each layer has weights of its own, and so many are seldom all in L2.
MOST_CALLS = 12


@dataclass
class Sample:
    """Calls with one problem and one number of tokens."""

    label: str
    candidates: list[Choice]
    calls: list[Callable[[], object]] = field(default_factory=list)

    @property
    def default(self) -> Choice:
        return self.candidates[0]

    def under(self, choice: Choice) -> Choice:
        """What runs, if that is recorded."""
        return choice if any(own.kernel == choice.kernel for own in self.candidates) else self.default


class _Collector(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.samples: dict[str, Sample] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        repeat = functools.partial(op, *args, **kwargs or {})
        result = repeat()
        for call in record.take_calls() if op.namespace == "wootz" else ():
            if call.problem:
                # Both ops have their result and x first.
                label = f"{call.op} {len(args[1])} x {args[1].shape[1]} to {args[0].shape[1]}"
                sample = self.samples.setdefault(call.problem, Sample(label, call.candidates))
                if len(sample.calls) < MOST_CALLS:
                    sample.calls.append(repeat)
        return result


def collect(work: Callable[[], object]) -> dict[str, Sample]:
    """By problem."""
    with record.watching(), op_by_op(), _Collector() as collector:
        work()
    samples: dict[str, Sample] = collector.samples
    return samples
