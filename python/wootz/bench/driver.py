"""Runs the rows that were asked for, prints them, and rewrites them in a results file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import wootz
from wootz.bench import attention, collective, delta, linear, moe, pointwise, step
from wootz.bench.case import Row, time_us
from wootz.ranks import launch
from wootz.ranks.partition import reserve_queues
from wootz.runtime import DeviceLike, resolve_device

FAMILIES = (linear, pointwise, attention, delta, moe, step, collective)


def select(patterns: Sequence[str]) -> list[Row]:
    """The rows whose "op shape" matches any of the patterns. Under torchrun there are only all-reduces."""
    rows = [row for family in ([collective] if launch.is_several() else FAMILIES) for row in family.rows()]
    try:
        chosen = [row for row in rows if not patterns or any(re.search(p, f"{row.op} {row.shape}") for p in patterns)]
    except re.error as error:
        raise ValueError(f"{error.pattern!r} is not a regular expression: {error}") from error
    if not chosen:
        raise ValueError(f"no row matches; the ops are {', '.join(dict.fromkeys(row.op for row in rows))}")
    return chosen


def read(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
        rows = [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise ValueError(f"{path} holds no results of the benchmark: {error}") from error
    if not all(isinstance(row, dict) and row.keys() >= {"op", "shape", "gpu", "us"} for row in rows):
        raise ValueError(f"{path} holds no results of the benchmark: a row lacks op, shape, gpu or us")
    return rows


def record(path: Path, result: dict[str, Any]) -> None:
    """Replaces the row of the same op, shape and GPU, or adds one."""
    by_key = {(row["op"], row["shape"], row["gpu"]): row for row in (*read(path), result)}
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_name(path.name + ".partial")).write_text(
        "".join(json.dumps(r) + "\n" for r in by_key.values())
    )
    partial.replace(path)


def card_name(gpu: str) -> str:
    """From "NVIDIA H100 80GB HBM3", "h100"."""
    model = re.match(r"(?:nvidia |geforce )*(.*?\d\w*|.*)", gpu.lower())
    return re.sub(r"\W+", "-", model[1] if model else gpu)


def _measure(row: Row, gpu: str) -> dict[str, Any]:
    torch.manual_seed(0)
    case = row.prepare()
    try:
        case.check()
    except RuntimeError as error:
        raise RuntimeError(f"{row.op} {row.shape}: {error}") from error
    us = {"wootz": time_us(case.call, case.ranks)}
    with wootz.settings(disable=["pdl"]):
        us["wootz_no_pdl"] = time_us(case.call, case.ranks)
    us |= {name: time_us(call, case.ranks) for name, call in case.rivals.items()}
    for peers in case.ranks.peers if case.ranks else ():
        peers.check()

    limit = {"limit_us": round(case.h100_limit_us, 2)} if card_name(gpu) == "h100" and not case.ranks else {}
    share = f"  {case.h100_limit_us / us['wootz']:4.0%} of the limit" if limit else ""
    others = "".join(f"  {name} {time:.2f}" for name, time in us.items() if name != "wootz")
    print(f"{row.op:17} {row.shape:17} {us['wootz']:9.2f} us{share}{others}", flush=True)
    return {"op": row.op, "shape": row.shape, "gpu": gpu, "us": {name: round(t, 2) for name, t in us.items()}} | limit


def run(patterns: Sequence[str], out: Path | None, device: DeviceLike, plot: bool = False) -> None:
    """With `plot`, only the rows that `out` lacks are timed, and its picture goes beside it."""
    reserve_queues()
    rows, device = select(patterns), resolve_device(device)
    if plot:
        from wootz.bench import picture  # Before anything is timed, in case matplotlib is missing.
    if device.type == "cuda":
        gpu = torch.cuda.get_device_name(device)
        out = out or Path("bench", "results", card_name(gpu) + f"-x{launch.ranks()}" * launch.is_several() + ".jsonl")
        known = {(row["op"], row["shape"]) for row in read(out) if row["gpu"] == gpu and plot}
        with torch.cuda.device(device):
            for row in (row for row in rows if (row.op, row.shape) not in known):
                result = _measure(row, gpu)
                if launch.rank() == 0:
                    record(out, result)
    elif not plot or out is None:
        drawing = ", or results to draw as --out" if plot else ": see `wootz info`"
        raise ValueError(f"the benchmark needs a GPU that this build has kernels for{drawing}")
    if plot and launch.rank() == 0:
        results = [
            row for row in read(out) if any(re.search(p, f"{row['op']} {row['shape']}") for p in patterns or [""])
        ]
        print(*picture.draw(results, out), sep="\n")
