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
from wootz.formats import FORMATS
from wootz.ranks import launch
from wootz.runtime import resolve_device, summary

NEW_TOKENS = 256  # Unless the flag or the checkpoint says.

# By the name of a setting of `generate`: its type, its placeholder and its help.
_SAMPLING = {
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "sample among the K likeliest tokens"),
    "top_p": (float, "P", "sample among the likeliest P of all"),
    "min_p": (float, "P", "sample among the tokens that are at least P times as likely as the likeliest"),
    "repetition_penalty": (float, "R", "divide the logits of the prompt's tokens and the new ones by R"),
    "presence_penalty": (float, "X", "take X from the logits of the new tokens"),
    "frequency_penalty": (float, "X", "the same, for each time that a token has come"),
}


def _load(args: argparse.Namespace, **options: Any) -> "wootz.Model":
    return wootz.load(
        args.model,
        revision=args.revision,
        device=args.device,
        dtype=args.dtype,
        quantize=args.quantize,
        lossless=args.lossless,
        activations=args.activations,
        progress=sys.stderr.isatty() and launch.rank() == 0,
        **options,
    )


def _generate(args: argparse.Namespace) -> None:
    adapters = {} if args.lora is None else {args.lora: args.lora}
    peers = wootz.Peers(device=args.device, timeout=args.timeout) if launch.is_several() else None
    model = _load(
        args, kv_cache=args.kv_cache, batch_invariant=args.batch_invariant, adapters=adapters, peers=peers,
        expert_parallel=args.expert_parallel,
    )  # fmt: skip
    from wootz.runner.text import TextStream

    prompt = model.tokenizer.encode(args.prompt, chat=model.tokenizer.has_chat_template and not args.raw)
    drafter = "the prediction layer" if args.draft_tokens > 0 and model.predictor else "n-grams"
    count = (model.defaults.max_new_tokens or NEW_TOKENS) if args.max_new_tokens is None else args.max_new_tokens
    settings = {name: getattr(args, name) for name in (*_SAMPLING, "seed", "draft_tokens")}
    text, times = TextStream(model.tokenizer, prompt), [time.perf_counter()]
    for _, token in model.stream_tokens([prompt], count, adapter=args.lora, **settings):
        times.append(time.perf_counter())
        print(text.push(token), end="", flush=True)
    print(text.finish(), flush=True)

    report = f"{len(prompt)} prompt tokens and {len(times) - 1} new on {model.device}"
    if peers:
        report += f" and {peers.ranks - 1} more"
    if len(times) > 2:
        report += (
            f": first after {times[1] - times[0]:.2f} s, then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
        )
    if (drafts := model.drafts).proposed:
        report += (
            f"; {drafts.accepted} of {drafts.proposed} drafts from {drafter} accepted ({drafts.acceptance_rate:.0%})"
        )
    if launch.rank() == 0:
        print(report, file=sys.stderr)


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
            return driver.run(work.of_model(_load(args)), tokens, device)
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


def _add_weight_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--revision", help="a branch, tag or commit on the hub")
    command.add_argument("--dtype", help="bfloat16, float16 or, on the CPU, float32 (default: the checkpoint's)")
    command.add_argument(
        "--quantize",
        metavar="FORMAT",
        help="quantise 16-bit weights while loading: fp8, fp8-tensor, fp8-block, nvfp4, mxfp4 or int4",
    )
    command.add_argument(
        "--lossless",
        action=argparse.BooleanOptionalAction,
        help="keep bfloat16 weights in about 12 bits, which changes none (default: on Hopper, where it is faster)",
    )
    command.add_argument("--activations", default="auto", help="of quantised layers: auto, 16bit or quantized")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wootz", description="Native kernels for LLM inference.")
    parser.add_argument("--version", action="version", version=wootz.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    generate = commands.add_parser("generate", help="generate text from a checkpoint")
    generate.set_defaults(run=_generate)
    generate.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    generate.add_argument("prompt")
    generate.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    _add_weight_options(generate)
    generate.add_argument("--lora", metavar="ADAPTER", help="a PEFT adapter's folder, or its name on the hub")
    generate.add_argument("--kv-cache", default="auto", help="fp8, or auto for the dtype of activations")
    generate.add_argument(
        "--batch-invariant", action="store_true", help="give the same logits in any batch, and with drafts"
    )
    sampling = generate.add_argument_group(
        "sampling", "What is left out comes from the model's generation_config.json."
    )
    sampling.add_argument("--max-new-tokens", type=int, metavar="N", help=f"(else {NEW_TOKENS})")
    for name, (kind, placeholder, meaning) in _SAMPLING.items():
        sampling.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=placeholder, help=meaning)
    generate.add_argument("--seed", type=int, help="(default: random)")
    generate.add_argument(
        "--draft-tokens", type=int, default=0, metavar="K", help="check K guessed tokens in each step (default: 0)"
    )

    generate.add_argument("--expert-parallel", action="store_true", help="under torchrun, give each rank whole experts")
    generate.add_argument(
        "--timeout", type=float, default=60, metavar="SECONDS", help="under torchrun, for a late rank (default: 60)"
    )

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
    _add_weight_options(tune)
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

    for command in (generate, info, check, tune, bench):
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    return parser


def _run(args: argparse.Namespace) -> int:
    if not launch.is_several() or args.run not in (_generate, _check, _bench):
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
