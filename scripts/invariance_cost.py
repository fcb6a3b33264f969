"""Shows what batch invariance adds to a decode step and to a prefill. It needs a GPU."""

import argparse

import torch

import wootz
from wootz.bench import step
from wootz.bench.case import Call, replay_us
from wootz.runner.generation import PREFILL_TOKENS, Generation, Sampling, chunks


def prefill(op: str, length: int) -> Call:
    model, _ = step.model_of(op)
    state = Generation(model, [length], 0, Sampling())
    batches = [state.cache.prefill(spans) for spans in chunks([length], PREFILL_TOKENS)]
    tokens = torch.randint(model.config.vocabulary, (len(batches), PREFILL_TOKENS), device=model.device)
    return lambda i: list(map(state.hidden_states, tokens, batches))


def cost(call: Call) -> str:
    us = []
    for invariant in (False, True):
        with wootz.settings(batch_invariant=invariant):
            call(0)
            us.append(replay_us(call, 1, 3))
    return f"{us[1] / us[0] - 1:+4.0%} of {us[0] / 1000:6.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(step.MODELS), help="the benchmark's names for them")
    for op in parser.parse_args().models:
        steps = (f"{requests} requests {cost(step.decode_step(op, requests).call)}" for requests in (1, 16, 64))
        prompts = (f"{length} tokens {cost(prefill(op, length))}" for length in (2048, 8192))
        print(f"{op:15}", *steps, *prompts, sep="  ", flush=True)


if __name__ == "__main__":
    main()
