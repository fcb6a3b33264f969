"""One vLLM engine of `wootz bench serve`, timed by the wall clock through `vllm.LLM`."""

import contextlib
import os
import random
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from wootz.integrations.vllm.switch import SWITCH

SHORT_PROMPT, CONTEXT, LONG_PROMPT, STEPS, REPEATS = 256, 1024, 8192, 64, 5


class Job(NamedTuple):
    requests: tuple[int, ...]
    switch: str
    arguments: dict[str, Any]  # Of `LLM`.


class Figures(NamedTuple):
    us: dict[tuple[str, int], float]  # By the row's op, and its requests or its prompt's length.
    logprobs: dict[tuple[Any, ...], float]  # By "prompt" or "decode", the request, and the place or the tokens.
    start_s: float
    cache_tokens: int


class Bench:
    def __init__(self, job: Job) -> None:
        import vllm

        began, self._params, self._random = time.perf_counter(), vllm.SamplingParams, random.Random(0)
        given = {"skip_tokenizer_init": True, "max_num_seqs": max(job.requests)} | job.arguments
        own = vllm.EngineArgs(**given).create_model_config().max_model_len
        self.llm = vllm.LLM(**given | {"max_model_len": min(own, LONG_PROMPT + 256)})
        self.config, self._start_s = self.llm.llm_engine.vllm_config, time.perf_counter() - began
        # A short model gets what it has room for.
        self._context, longest = min(CONTEXT, own - 2 * STEPS), min(LONG_PROMPT, own - STEPS)
        if self._context < 1:
            raise ValueError(f"the model's context is {own}, expected over {2 * STEPS}")
        self._lengths, self._logprobs = (
            sorted({min(SHORT_PROMPT, longest), self._context, longest}),
            self._take_logprobs(),
        )
        self.batches = {count: self.prompts(count, self._context) for count in job.requests}
        for batch in self.prompts(1, longest), *self.batches.values():
            self.generate(batch, 4)

    def prompts(self, count: int, length: int) -> list[dict[str, list[int]]]:
        tokens = range(self.config.model_config.get_vocab_size())
        return [{"prompt_token_ids": self._random.choices(tokens, k=length)} for _ in range(count)]

    def generate(self, batch: list[Any], tokens: int, **more: int) -> Any:
        sampling = self._params(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more)
        return self.llm.generate(batch, sampling, use_tqdm=False)

    def _us(self, batch: list[Any], tokens: int) -> float:
        start = time.perf_counter()
        self.generate(batch, tokens)
        return (time.perf_counter() - start) * 1e6

    def _take_logprobs(self) -> dict[tuple[Any, ...], float]:
        found: dict[tuple[Any, ...], float] = {}
        results = self.generate(self.prompts(8, min(200, self._context)), 2, logprobs=10, prompt_logprobs=0)
        for request, result in enumerate(results):
            for place, own in enumerate(result.prompt_logprobs[1:], 1):
                found["prompt", request, place] = own[result.prompt_token_ids[place]].logprob
            [output] = result.outputs
            for token, own in output.logprobs[1].items():
                found["decode", request, output.token_ids[0], token] = own.logprob
        return found

    def measure(self) -> Figures:
        """A step is the difference between two runs, whose prompts are in the prefix cache."""
        us = {}
        for count, batch in self.batches.items():
            self.generate(batch, 4)
            short, long = (min(self._us(batch, tokens) for _ in range(REPEATS)) for tokens in (8, 8 + STEPS))
            us["serve_step", count] = (long - short) / STEPS
        for length in self._lengths:
            us["serve_first", length] = min(self._us(self.prompts(1, length), 1) for _ in range(REPEATS))
        if (count := max(self.batches)) <= 64:
            _, total = (self._us(self.prompts(2 * count, self._context), STEPS) for _ in range(2))
            us["serve_mixed", count] = total / (2 * count * STEPS)
        cache = self.config.cache_config
        return Figures(
            us, self._logprobs, self._start_s, cache.kv_cache_size_tokens or cache.num_gpu_blocks * cache.block_size
        )


def main(job: Job, log: Path, pipe: Connection) -> None:
    """It says when it is ready, and waits to be asked for its figures."""
    os.environ[SWITCH] = job.switch
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"
    with log.open("w") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    bench = Bench(job)
    try:
        pipe.send(None)
        with contextlib.suppress(EOFError):
            pipe.recv()
            pipe.send(bench.measure())
    finally:
        bench.llm.llm_engine.engine_core.shutdown()
