"""Shows where a decode step's time goes: from the end of each kernel to the end of the next. It needs a GPU."""

import argparse
import re
import statistics
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import wootz
from wootz.bench import driver
from wootz.bench.case import Case
from wootz.graphs import capture

REPLAYS = 4


class Place(NamedTuple):
    """The same in each layer."""

    kernel: str
    following: str
    since_attention: int


def times_of(case: Case) -> dict[Place, list[float]]:
    replay = capture(lambda: [case.call(i) for i in range(REPLAYS)], torch.device("cuda"))
    replay()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        replay()
        torch.cuda.synchronize()
    kernels = sorted((e.time_range.end, e.name) for e in trace.events() if e.device_type == DeviceType.CUDA)
    times: dict[Place, list[float]] = {}
    since = 0
    for (before, _), (end, name), (_, following) in zip(kernels, kernels[1:], kernels[2:] + kernels[:1], strict=False):
        since = 0 if re.search("attention_kernel|mla_kernel", name) else since + 1
        times.setdefault(Place(name, following, since), []).append(end - before)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["^step"], metavar="REGEX", help="rows, as for `wootz bench`")
    parser.add_argument("--batch-invariant", action="store_true")
    args = parser.parse_args()
    for row in driver.select(args.patterns):
        with wootz.settings(batch_invariant=args.batch_invariant):
            times = times_of(row.prepare())
        print(f"{row.op} {row.shape}: {sum(map(sum, times.values())) / REPLAYS:.0f} us")
        for (name, *_), own in times.items():
            if len(own) >= REPLAYS - 1:
                short = re.sub(r"void |wootz::|\(anonymous namespace\)::|\(.*", "", name)[:70]
                print(f"  {len(own) / REPLAYS:3.0f} x {statistics.mean(own):6.1f}  {short}", flush=True)


if __name__ == "__main__":
    main()
