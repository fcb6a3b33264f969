"""The `wootz` command. Results go to stdout; progress, speed and errors go to stderr."""

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import wootz
from wootz.cli import models
from wootz.formats import FORMATS
from wootz.ranks import launch
from wootz.runtime import resolve_device, summary


def _info(args: argparse.Namespace) -> None:
    info = wootz.info(args.device, arch=args.arch)
    if args.json:
        return print(json.dumps(info, indent=2))
    print(f"{summary(info)}\n")
    width = max(map(len, info["ops"]), default=0)
    for op, kernels in info["ops"].items():
        for rank, kernel in enumerate(kernels):
            takes = "" if info["takes"][kernel] == "any" else f" ({info['takes'][kernel]})"
            notes = ["unproven"] * (kernel in info["unproven"])
            notes += ["off until it passes `wootz check`"] * (kernel in info["off"])
            note = f" [{', '.join(notes)}]" if notes else ""
            print(f"{'' if rank else op:{width}}  {'else ' if rank else ''}{kernel}{takes}{note}")
    if info["tuned"]:
        print(f"\n`wootz tune` has made another choice for {info['tuned']} problems")


def _check(args: argparse.Namespace) -> int:
    from wootz.check.driver import run

    return 0 if run(args.patterns, args.device, args.timeout) else 1


def _tune(args: argparse.Namespace) -> None:
    from wootz.tune import driver, work

    if min(tokens := args.tokens or driver.TOKENS) < 1:
        raise ValueError(f"--tokens has {min(tokens)}, expected 1 or more")
    if (device := resolve_device(args.device)).type != "cuda":
        raise ValueError("tuning needs a GPU: on the CPU, each op has one kernel")
    with torch.cuda.device(device):
        if args.model:
            return driver.run(work.of_model(models.load(args)), tokens, device)
        for format in [args.quantize] if args.quantize else [next(iter(own.names), None) for own in FORMATS.values()]:
            print(f"A dense 8B model's layers in {format or 'bfloat16'}", flush=True)
            driver.run(work.of_stock_layers(format, device), tokens, device)


def _bench(args: argparse.Namespace) -> None:
    from wootz.bench.driver import run

    run(args.patterns, args.out, args.device, args.plot)


def _engine_argument(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    with contextlib.suppress(ValueError):
        return name.replace("-", "_"), json.loads(value)
    return name.replace("-", "_"), value


def _bench_serve(args: argparse.Namespace) -> None:
    from wootz.bench.serve import run

    run(args.model, args.requests, args.alone, args.out, dict(args.engine))


def _serve_parser() -> argparse.ArgumentParser:
    serve = argparse.ArgumentParser(prog="wootz bench serve", description="Time vLLM with the plugin off and then on.")
    serve.set_defaults(run=_bench_serve)
    serve.add_argument(
        "model",
        nargs="?",
        help="as for vllm serve, or a shape with random weights, such as llama8b-nvfp4 (default: all)",
    )
    serve.add_argument("--requests", type=int, nargs="+", metavar="N", help="the batch sizes (default: 1 16 64)")
    serve.add_argument(
        "--engine", type=_engine_argument, action="append", default=[], metavar="NAME=VALUE",
        help="an argument of vllm.LLM, such as tensor_parallel_size=2",
    )  # fmt: skip
    serve.add_argument(
        "--alone", action="store_true", help="give each engine of a shape the whole card, as a model's has"
    )
    serve.add_argument("--out", type=Path, help="as for bench")
    return serve


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wootz", description="Native kernels for LLM inference.")
    parser.add_argument("--version", action="version", version=wootz.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    generate, chat = models.add_generate(commands), models.add_chat(commands)

    info = commands.add_parser("info", help="show the build, the device and each op's kernels")
    info.set_defaults(run=_info)
    info.add_argument("--json", action="store_true")
    info.add_argument("--arch", help="describe a card that need not be present, as in sm_121")

    check = commands.add_parser("check", help="test each kernel on this device, and enable the unproven ones that pass")
    check.set_defaults(run=_check)
    check.add_argument("patterns", nargs="*", metavar="REGEX", help="the kernels to test (default: all)")
    check.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="for each kernel (default: 300)")

    tune = commands.add_parser("tune", help="time the kernels and tiles for a model's shapes, and record the fastest")
    tune.set_defaults(run=_tune)
    tune.add_argument(
        "model", nargs="?", help="as for generate (default: the shapes of a dense 8B model, in each format)"
    )
    models.add_weight_options(tune)
    tune.add_argument(
        "--tokens", type=int, nargs="+", metavar="N", help="the batch sizes (default: 11 from 1 to 2,048)"
    )

    bench = commands.add_parser(
        "bench", help="time the ops and whole decode steps on the GPU. `bench serve` times vLLM"
    )
    bench.set_defaults(run=_bench)
    bench.add_argument(
        "patterns", nargs="*", metavar="REGEX", help='the rows to run, as in "nvfp4_gemm 1x" (default: all)'
    )
    bench.add_argument("--out", type=Path, help="the file whose rows are rewritten (default: bench/results/CARD.jsonl)")
    bench.add_argument(
        "--plot", action="store_true", help="time only the rows that the file lacks, and draw it as an SVG beside it"
    )

    for command in (generate, chat, info, check, tune, bench):
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    return parser


def _run(args: argparse.Namespace) -> int:
    if not launch.is_several() or args.run not in (models.generate, models.chat, _check, _bench):
        return 0 if launch.rank() else args.run(args) or 0
    with launch.joined(args.device) as args.device:
        return args.run(args) or 0


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    args = _serve_parser().parse_args(words[2:]) if words[:2] == ["bench", "serve"] else _parser().parse_args(words)
    try:
        return _run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout once more as it exits.
        return 141
    except (ValueError, OSError, MemoryError, RuntimeError, ModuleNotFoundError) as error:
        if rank := launch.rank():
            time.sleep(3)  # If rank 0 has the same fault, it says so, and torchrun ends the others.
        print(f"wootz: rank {rank}:" if rank else "wootz:", *str(error).split(), file=sys.stderr)
        return 1
