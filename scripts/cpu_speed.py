"""Times the runner beside transformers on the CPU: a prompt up to its first token, and each later token.

The engines take turns in one process, and a figure is the median of the rounds, by the wall clock.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers_speed import Clock

import wootz
from wootz.runner.loading import DTYPES

TOKENS = 17

Engine = Callable[[list[int]], list[float]]  # Gives the time of each token.


def in_transformers(name: str, dtype: str) -> Engine:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[dtype])

    def run(prompt: list[int]) -> list[float]:
        ids, clock = torch.tensor([prompt]), Clock()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=TOKENS, do_sample=False, streamer=clock)
        return clock.times[1:]  # It streams the prompt first.

    return run


def in_wootz(name: str, weights: str) -> Engine:
    load = functools.partial(wootz.load, name, device="cpu")
    model = load(dtype=weights) if weights in DTYPES else load(quantize=weights)
    return lambda prompt: [time.perf_counter() for _ in model.stream_tokens([prompt], TOKENS, temperature=0)]


def milliseconds(engine: Engine, prompt: list[int]) -> tuple[float, float]:
    start, times = time.perf_counter(), engine(prompt)
    return 1e3 * (times[0] - start), 1e3 * statistics.median(b - a for a, b in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--prompts", nargs="+", type=int, default=[32, 2048], metavar="TOKENS")
    parser.add_argument("--transformers", nargs="+", choices=DTYPES, default=["bfloat16", "float16", "float32"])
    parser.add_argument(
        "--wootz", nargs="+", default=["bfloat16", "float16", "float32", "fp8", "nvfp4", "mxfp4", "int4"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    engines = {f"transformers {dtype}": in_transformers(args.model, dtype) for dtype in args.transformers}
    engines |= {f"Wootz {weights}": in_wootz(args.model, weights) for weights in args.wootz}
    text = transformers.AutoTokenizer.from_pretrained(args.model).encode("One, two, three, and so on. ")

    for length in args.prompts:
        prompt = list(itertools.islice(itertools.cycle(text), length))
        rounds = [[milliseconds(engine, prompt) for engine in engines.values()] for _ in range(args.rounds)]
        medians = torch.tensor(rounds).median(0).values
        print(f"A prompt of {length:,} tokens: ms, and the speed against the first row")
        for name, own, ratios in zip(engines, medians, medians[0] / medians, strict=True):
            print(
                f"{name:22} prompt {own[0]:8.0f} {ratios[0]:5.2f}x   token {own[1]:6.1f} {ratios[1]:5.2f}x", flush=True
            )


if __name__ == "__main__":
    main()
