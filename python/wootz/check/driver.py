"""Tries a device's kernels, prints a table of the outcomes and records them."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence

from wootz import record
from wootz.check.cases import CASES, Cases
from wootz.check.trial import try_kernel
from wootz.runtime import DeviceLike, info, resolve_device, summary


def run(
    patterns: Sequence[str], device: DeviceLike, timeout: float, cases: Mapping[str, Callable[[], Cases]] = CASES
) -> bool:
    """Whether every kernel passed, of those that any of `patterns` matches, or of all."""
    if not 0 < timeout <= 86_400:
        raise ValueError(f"the timeout is {timeout:g} s, expected over 0 and at most a day")
    about = info(device := resolve_device(device))
    if not about["ops"]:
        raise ValueError(f"this build ({' '.join(about['targets'])}) has no kernels for {about['arch']}")
    try:
        wanted = re.compile("|".join(patterns))
    except re.error as error:
        raise ValueError(f"a pattern is no regular expression: {error}") from None
    rows = [(op, kernel) for op, kernels in about["ops"].items() for kernel in kernels if wanted.search(kernel)]
    if not rows:
        raise ValueError(f"no kernel matches {' or '.join(patterns)}: `wootz info` lists them")

    width = max(len(kernel) for _, kernel in [*rows, ("", "Kernel")])
    print(f"{summary(about)}\n\n| {'Kernel':{width}} | Result  | Detail |\n|{'-' * (width + 2)}|---------|--------|")
    results = {}
    for op, kernel in rows:
        results[kernel], detail = try_kernel(device, kernel, cases[op], timeout)
        unproven = "; unproven" if kernel in about["unproven"] else ""
        print(f"| {kernel:{width}} | {results[kernel]:7} | {detail.replace('|', '/')}{unproven} |", flush=True)
    # Only now, so that the table is whole even if the record cannot be written.
    verdicts = {kernel: result == "passed" for kernel, result in results.items() if result != "not run"}
    for kernel, passed in verdicts.items():
        record.set_verdict(device, kernel, passed)

    report = f"{sum(verdicts.values())} of {len(rows)} kernels passed"
    if off := info(device)["off"]:
        report += f"; off: {', '.join(off)}"
    print(f"{report}. The record is {record.path(device)}" if verdicts else report, file=sys.stderr)
    return sum(verdicts.values()) == len(rows)
