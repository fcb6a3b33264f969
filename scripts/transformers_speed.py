"""Times a step of transformers' `generate` on a model shaped like Llama 3.1 8B, before and after `wootz.patch`.

It needs a GPU. A step's time is by the wall clock, between the tokens that `generate` streams.
"""

import argparse
import itertools
import statistics
import time
from typing import Any

import torch
import transformers

import wootz
from wootz.bench.step import CONTEXT, LLAMA_8B

STEPS = 24


class Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def step_us(model: Any, requests: int, compiled: bool) -> float:
    torch.compiler.reset()
    torch.backends.cuda.enable_cudnn_sdp(compiled)  # As the cache grows, that would more than double an unpatched step.
    prompts = torch.randint(LLAMA_8B["vocab_size"], (requests, CONTEXT - STEPS), device="cuda")
    model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=STEPS, do_sample=False, pad_token_id=0,
        streamer=(clock := Clock()), cache_implementation="static" if compiled else "dynamic",
    )  # fmt: skip
    return 1e6 * statistics.median(b - a for a, b in itertools.pairwise(clock.times[STEPS // 3 :]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--requests", nargs="+", type=int, default=[1], metavar="N")
    args, config = parser.parse_args(), transformers.AutoConfig.for_model(**LLAMA_8B, eos_token_id=None)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for state in ("unpatched", "patched"):
        for mode, requests in itertools.product(args.modes, args.requests):
            print(
                f"{state:9} {mode:8} {requests:3} requests {step_us(model, requests, mode == 'compiled'):8.0f} us",
                flush=True,
            )
        wootz.patch(model)


if __name__ == "__main__":
    main()
