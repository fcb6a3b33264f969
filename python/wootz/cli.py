"""The `wootz` command. Results go to stdout; progress, speed and errors go to stderr."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import wootz


def _generate(args: argparse.Namespace) -> None:
    model = wootz.load(
        args.model,
        device=args.device,
        dtype=args.dtype,
        quantize=args.quantize,
        activations=args.activations,
        kv_cache=args.kv_cache,
        batch_invariant=args.batch_invariant,
        progress=sys.stderr.isatty(),
    )
    from wootz.text import TextStream

    prompt = model.tokenizer.encode(args.prompt, chat=model.tokenizer.has_chat_template and not args.raw)
    drafter = "the prediction layer" if args.draft_tokens > 0 and model.predictor else "n-grams"
    text, times = TextStream(model.tokenizer, prompt), [time.perf_counter()]
    for _, token in model.stream_tokens(
        [prompt],
        args.max_new_tokens,
        args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        draft_tokens=args.draft_tokens,
    ):
        times.append(time.perf_counter())
        print(text.push(token), end="", flush=True)
    print(text.finish(), flush=True)

    report = f"{len(prompt)} prompt tokens and {len(times) - 1} new on {model.device}"
    if len(times) > 2:
        report += (
            f": first after {times[1] - times[0]:.2f} s, then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
        )
    if (drafts := model.drafts).proposed:
        report += (
            f"; {drafts.accepted} of {drafts.proposed} drafts from {drafter} accepted ({drafts.acceptance_rate:.0%})"
        )
    print(report, file=sys.stderr)


def _info(args: argparse.Namespace) -> None:
    info = wootz.info(args.device)
    if args.json:
        return print(json.dumps(info, indent=2))
    build = f"CUDA {info['cuda']} for {' '.join(info['targets'])}" if info["cuda"] else "built for the CPU alone"
    print(f"Wootz {info['version']}, {build}, on torch {info['torch']}")
    card = f": {info['name']}, {info['arch']}, {info['sms']} SMs" if info["arch"] else ""
    print(f"{info['device']}{card}; features: {' '.join(info['features']) or 'none in this build'}\n")
    width = max(map(len, info["ops"]), default=0)
    for op, kernels in info["ops"].items():
        for rank, kernel in enumerate(kernels):
            takes = "" if info["takes"][kernel] == "any" else f" ({info['takes'][kernel]})"
            print(f"{'' if rank else op:{width}}  {'else ' if rank else ''}{kernel}{takes}")


def _bench(args: argparse.Namespace) -> None:
    from wootz.bench.driver import run

    run(args.patterns, args.out, args.device)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wootz", description="Native kernels for LLM inference.")
    parser.add_argument("--version", action="version", version=wootz.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    generate = commands.add_parser("generate", help="generate text from a checkpoint")
    generate.set_defaults(run=_generate)
    generate.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    generate.add_argument("prompt")
    generate.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    generate.add_argument("--dtype", help="bfloat16, float16 or, on the CPU, float32 (default: the checkpoint's)")
    generate.add_argument(
        "--quantize",
        metavar="FORMAT",
        help="quantise 16-bit weights while loading: fp8, fp8-tensor, fp8-block or nvfp4",
    )
    generate.add_argument("--activations", default="auto", help="of quantised layers: auto, 16bit or quantized")
    generate.add_argument("--kv-cache", default="auto", help="fp8, or auto for the dtype of activations")
    generate.add_argument(
        "--batch-invariant", action="store_true", help="give the same logits in any batch, and with drafts"
    )
    generate.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="(default: 256)")
    generate.add_argument("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, which is greedy)")
    generate.add_argument("--top-k", type=int, default=0, metavar="K", help="sample among the K likeliest tokens")
    generate.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample among the likeliest P of all")
    generate.add_argument("--seed", type=int, help="(default: random)")
    generate.add_argument(
        "--draft-tokens", type=int, default=0, metavar="K", help="check K guessed tokens in each step (default: 0)"
    )

    info = commands.add_parser("info", help="show the build, the device and each op's kernels")
    info.set_defaults(run=_info)
    info.add_argument("--json", action="store_true")

    bench = commands.add_parser("bench", help="time the ops and whole decode steps on the GPU")
    bench.set_defaults(run=_bench)
    bench.add_argument(
        "patterns", nargs="*", metavar="REGEX", help='the rows to run, as in "nvfp4_gemm 1x" (default: all)'
    )
    bench.add_argument("--out", type=Path, help="the file whose rows are rewritten (default: bench/results/CARD.jsonl)")

    for command in (generate, info, bench):
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout once more as it exits.
        return 141
    except (ValueError, OSError, MemoryError, RuntimeError, ModuleNotFoundError) as error:
        print("wootz:", *str(error).split(), file=sys.stderr)
        return 1
    return 0
