"""Races the candidates for each problem, prints the outcomes and records the winners."""

import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import wootz
from wootz import record
from wootz.bench.case import replay_us
from wootz.record import Choice
from wootz.tune.samples import Sample, collect
from wootz.tune.work import Work

Timer = Callable[[Sample, Choice], float]

TOKENS = (1, 16, 32, 48, 64, 96, 128, 256, 512, 1024, 2048)
TOKENS_OF_PROBLEM = 16  # As wootz::tokens_of_problem.

# A smaller gain may be noise, or be lost among the kernel's real neighbours.
LEAST_GAIN = 1.03


class Winner(NamedTuple):
    choice: Choice
    gain: float


def time_on_gpu(sample: Sample, choice: Choice) -> float:
    """Microseconds a call, back to back in a graph."""
    calls = sample.calls
    with wootz.settings(kernel=choice.kernel, variant=choice.variant):
        calls[0]()
        return replay_us(lambda i: calls[i % len(calls)](), max(len(calls), 8), 5)


def race(samples: Sequence[Sample], timer: Timer) -> Winner | None:
    """The best candidate for samples of one problem, if it beats the default twice."""

    def gain(choice: Choice, timer: Timer) -> float:
        return statistics.geometric_mean(timer(own, own.default) / timer(own, own.under(choice)) for own in samples)

    times: dict[tuple[int, Choice], float] = {}

    def once(sample: Sample, choice: Choice) -> float:
        if (key := (id(sample), choice)) not in times:
            times[key] = timer(sample, choice)
        return times[key]

    candidates = dict.fromkeys(choice for sample in samples for choice in sample.candidates)
    if len(candidates) == 1:
        return None
    best = max(candidates, key=lambda choice: gain(choice, once))
    if gain(best, once) < LEAST_GAIN:
        return None
    # The best of many was partly lucky, and the card's clock has drifted since the default ran.
    return Winner(best, again) if (again := gain(best, timer)) >= LEAST_GAIN else None


def run(work: Work, token_counts: Sequence[int], device: torch.device, timer: Timer = time_on_gpu) -> None:
    tried = won = 0
    for _, counts in itertools.groupby(sorted(set(token_counts)), lambda count: -(-count // TOKENS_OF_PROBLEM)):
        problems: dict[str, list[Sample]] = {}
        for tokens in counts:
            for problem, sample in collect(functools.partial(work, tokens)).items():
                problems.setdefault(problem, []).append(sample)
        for problem, samples in problems.items():
            winner = race(samples, timer)
            record.set_choice(device, problem, winner.choice if winner else None)
            tried, won = tried + 1, won + bool(winner)
            kernel, variant = winner.choice if winner else samples[-1].default
            outcome = f"{winner.gain:.2f} times as fast as the default" if winner else "the default"
            print(f"{samples[-1].label}: {kernel}{f' {variant}' if variant else ''}, {outcome}", flush=True)
    print(f"{won} of {tried} problems have a faster choice. The record is {record.path(device)}", file=sys.stderr)
