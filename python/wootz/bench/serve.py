"""`wootz bench serve`: vLLM with the plugin off and then on."""

import contextlib
import importlib.util
import math
import multiprocessing
import os
import re
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import wootz
from wootz.bench import driver, serve_engine
from wootz.bench.serve_engine import CONTEXT, STEPS, Figures, Job
from wootz.bench.shapes import (
    EIGHTH_OF_R1,
    GEMMA4_31B,
    GPT_OSS_20B,
    LLAMA_8B,
    QWEN3_30B_A3B,
    QWEN35_27B,
    QWEN35_35B_A3B,
)
from wootz.checkpoint.split import Split
from wootz.integrations.vllm import verdicts
from wootz.integrations.vllm.switch import SWITCH
from wootz.layers.step import CacheSpec, StateSpec
from wootz.models import model_config
from wootz.models.random import GATES, as_modelopt, write_config
from wootz.runtime import resolve_device

REQUESTS, CROWD = (1, 16, 64), (256,)
MOST_DISAGREEMENT = 0.25  # The mean gap between logprobs, in their standard deviations. Unrelated ones have 1.13.
MOST_OF_MIXTURES = 0.04  # A random one's layers add little. It has 0.017, and 0.065 with the wrong experts.
LEAST_SPEEDUP = 0.97  # Of any one figure in a win.
OVERHEAD_GB = 6  # Of an engine, besides its weights and its cache.


class Shape(NamedTuple):
    config: dict[str, Any]
    weights_gb: float
    most_disagreement: float = MOST_DISAGREEMENT
    requests: tuple[int, ...] = REQUESTS


def _block_fp8(config: dict[str, Any]) -> dict[str, Any]:
    """vLLM would take routers that are not named for FP8. Without scales, all tokens would choose the same experts."""
    kept = [f"model.layers.{index}.{gate}" for index in range(config["num_hidden_layers"]) for gate in GATES]
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return config | {"quantization_config": scheme | {"modules_to_not_convert": kept}}


_R1_SLICE = EIGHTH_OF_R1 | {
    "num_hidden_layers": 16, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}  # fmt: skip
_AWQ = {
    "quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True,
    "modules_to_not_convert": ["lm_head"],
}  # fmt: skip
_MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}
SHAPES = {
    "llama8b-nvfp4": Shape(LLAMA_8B | as_modelopt("NVFP4"), 6),
    "llama8b-fp8": Shape(LLAMA_8B | as_modelopt("FP8"), 9),
    "llama8b-bf16": Shape(LLAMA_8B, 16),
    "llama8b-awq": Shape(LLAMA_8B | {"dtype": "float16", "quantization_config": _AWQ}, 6),
    "gpt-oss-20b": Shape(GPT_OSS_20B | {"quantization_config": _MXFP4}, 14, MOST_OF_MIXTURES),
    "qwen3-30b-nvfp4": Shape(QWEN3_30B_A3B | as_modelopt("NVFP4"), 18, MOST_OF_MIXTURES),
    "qwen3-30b-fp8": Shape(_block_fp8(QWEN3_30B_A3B), 31, MOST_OF_MIXTURES),
    "r1-slice-nvfp4": Shape(_R1_SLICE | as_modelopt("NVFP4", "*self_attn*"), 15, MOST_OF_MIXTURES),
    "qwen3.5-27b-nvfp4": Shape(QWEN35_27B | as_modelopt("NVFP4"), 19),
    "qwen3.5-35b-fp8": Shape(_block_fp8(QWEN35_35B_A3B), 36, MOST_OF_MIXTURES),
    "gemma4-31b-nvfp4": Shape(GEMMA4_31B | as_modelopt("NVFP4"), 20, requests=REQUESTS[:2]),
}
ALL = [*((name, shape.requests) for name, shape in SHAPES.items()), ("llama8b-nvfp4", CROWD), ("qwen3-30b-fp8", CROWD)]


def cause(log: str) -> str:
    """The first error that was not only a warning. One of validation says what is wrong on its second line."""
    found = re.search(r"^(?!.*WARNING).*?\b(\w*(?:Error|Exception): .*(?:\n  Value error.*)?)", log, re.MULTILINE)
    return " ".join(found[1].split()) if found else "it was killed"


class Engine:
    """In a process of its own. It starts at once, and is timed when asked."""

    def __init__(self, job: Job, log: Path) -> None:
        context, self._log = multiprocessing.get_context("spawn"), log
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve_engine.main, args=(job, log, theirs))
        self._process.start()
        theirs.close()

    def _answer(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"vLLM failed: {cause(self._log.read_text(errors='replace'))} ({self._log})") from None

    def wait(self) -> str:
        """Gives the plugin's line of the log, if there is one."""
        self._answer()
        return next(
            iter(re.findall(r"Wootz (?:\S+ (?:runs|takes)|.*leaves) .*", self._log.read_text(errors="replace"))), ""
        )

    def measure(self) -> Figures:
        self._pipe.send(None)
        figures: Figures = self._answer()
        self._process.join()
        return figures

    def close(self) -> None:
        self._pipe.close()
        self._process.terminate()
        self._process.join()


def _cache_bytes(config: dict[str, Any], requests: int) -> int:
    """With delta rule layers, vLLM's pages are as large as a state. A request then takes up to three of each kind."""
    specs = model_config(config).cache_specs(Split())
    token_bytes = sum(2 * math.prod(own) for spec in specs if isinstance(spec, CacheSpec) for own in spec.shapes)
    states = [spec.parts(torch.bfloat16) for spec in specs if isinstance(spec, StateSpec)]
    state_bytes = sum(math.prod(shape) * dtype.itemsize for parts in states for shape, dtype in parts)
    tokens = max(requests * (CONTEXT + 2 * STEPS) + 64, 2 * serve_engine.LONG_PROMPT)
    return token_bytes * tokens + state_bytes * (requests + 1) * 5 // 2


def make_job(
    model: str, requests: Sequence[int], switch: str, alone: bool, folder: Path, **engine: Any
) -> tuple[Job, float]:
    """With the memory that it takes, in GB. Alone, an engine sizes its cache as it does in service."""
    if model not in SHAPES:
        return Job(tuple(requests), switch, {"model": model} | engine), math.inf
    stored = {"max_position_embeddings": 32768, "dtype": "bfloat16"} | SHAPES[model].config
    write_config(folder / model, stored)
    cache_bytes = _cache_bytes(stored, max(requests))
    given: dict[str, Any] = {
        "model": str(folder / model),
        "worker_extension_cls": "wootz.bench.serve_weights.Worker",
    }
    given |= {} if alone else {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.05}
    memory = math.inf if alone else SHAPES[model].weights_gb + cache_bytes / 1e9 + OVERHEAD_GB
    return Job(tuple(requests), switch, given | engine), memory


def measure(jobs: Sequence[tuple[Job, float]], memory_gb: float, folder: Path) -> Iterator[tuple[Figures, str]]:
    """Starting is the slow part, so as many as fit start together. They are then timed one at a time."""
    waiting = list(enumerate(jobs))
    while waiting:
        with contextlib.ExitStack() as stack:
            engines, room = list[Engine](), memory_gb
            while waiting and (not engines or waiting[0][1][1] <= room):
                index, (job, needed) = waiting.pop(0)
                engines.append(stack.enter_context(contextlib.closing(Engine(job, folder / f"{index}.log"))))
                room -= needed
            lines = [engine.wait() for engine in engines]
            yield from ((engine.measure(), line) for engine, line in zip(engines, lines, strict=True))


def disagreement(off: Figures, on: Figures) -> float:
    """Over the prompts' tokens, or the decoded ones that follow the same text, whichever is more."""
    spread = statistics.pstdev(value for key, value in off.logprobs.items() if key[0] == "prompt")
    gaps: dict[str, list[float]] = {"prompt": [], "decode": []}
    for key in off.logprobs.keys() & on.logprobs.keys():
        gaps[key[0]].append(abs(off.logprobs[key] - on.logprobs[key]))
    return max(statistics.fmean(own or [math.inf]) for own in gaps.values()) / spread


def _report(name: str, off: Figures, on: Figures, line: str) -> None:
    print(f"\n{name}: {line}\n{'':34}{'vLLM':>10}{'with Wootz':>12}")
    for (op, size), us in on.us.items():
        before = off.us[op, size]
        if op == "serve_mixed":
            figures = f"{f'Mixed load, {size} at a time, tokens/s':34}{1e6 / before:10,.0f}{1e6 / us:12,.0f}"
        else:
            label = f"Step of {size} requests, ms" if op == "serve_step" else f"First token after {size:,}, ms"
            figures = f"{label:34}{before / 1e3:10.2f}{us / 1e3:12.2f}"
        print(f"{figures}{before / us:8.2f}x")
    print(f"{'Start-up, s':34}{off.start_s:10.0f}{on.start_s:12.0f}")
    print(f"{'KV cache, tokens':34}{off.cache_tokens:10,}{on.cache_tokens:12,}")
    print(f"Logprobs differ by {disagreement(off, on):.3f} of their standard deviation", flush=True)


def rows(name: str, gpu: str, off: Figures, on: Figures) -> Iterator[dict[str, Any]]:
    """Prompts and the mixed load count only in an engine for the usual number of requests."""
    usual = ("serve_mixed", max(SHAPES[name].requests if name in SHAPES else REQUESTS)) in on.us
    for (op, size), us in on.us.items():
        if usual or op == "serve_step":
            shape = name if op == "serve_mixed" else f"{name}_{size}"
            yield {
                "op": op,
                "shape": shape,
                "gpu": gpu,
                "us": {"wootz": round(us, 1), "vllm": round(off.us[op, size], 1)},
            }


def run(
    model: str | None, requests: Sequence[int] | None, alone: bool, out: Path | None, engine: dict[str, Any]
) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ModuleNotFoundError("this benchmark needs vLLM: pip install vllm")
    if requests and min(requests) < 1:
        raise ValueError(f"--requests has {min(requests)}, expected 1 or more")
    about, device = wootz.info(), resolve_device()
    out = out or Path("bench", "results", f"{driver.card_name(about['name'])}.jsonl")
    driver.read(out)  # So that a file of something else is refused before anything is timed.
    usual = SHAPES[model].requests if model in SHAPES else REQUESTS
    work = [(name, requests or usual) for name in ([model] if model else SHAPES)] if model or requests else ALL
    words = [own for own in os.environ.get(SWITCH, "").split(",") if own.strip().startswith("-")]
    switch = ",".join(words + ["force"] * (needs_win := verdicts.needs_win(device)))

    folder, speedups = Path(tempfile.mkdtemp(prefix="wootz-serve-")), []
    print(f"The engines' logs are in {folder}", flush=True)
    jobs = [make_job(*each, own, alone, folder, **engine) for each in work for own in ("off", switch)]
    memory_gb = torch.cuda.get_device_properties(device).total_memory / 1e9 if device.type == "cuda" else 0
    results = measure(jobs, memory_gb, folder)
    for (name, _), (off, _), (on, line) in zip(work, results, results, strict=True):
        if not re.match(r"Wootz \S+ (runs|takes over (?!nothing))", line):
            raise RuntimeError(line or "vLLM has not loaded the plugin: is VLLM_PLUGINS set?")
        _report(name, off, on, line)
        if not disagreement(off, on) <= (SHAPES[name].most_disagreement if name in SHAPES else MOST_DISAGREEMENT):
            verdicts.set_speed(device, False)
            raise RuntimeError(f"the logprobs of {name} disagree. Please report that, and serve it with {SWITCH}=off")
        for row in rows(name, about["name"], off, on):
            driver.record(out, row)
        speedups += [off.us[key] / us for key, us in on.us.items()]
    if needs_win:
        verdicts.set_speed(device, won := statistics.geometric_mean(speedups) > 1 and min(speedups) >= LEAST_SPEEDUP)
        print(
            f"The plugin {'has won, and is now on' if won else 'has not won, and stays off'} for this {about['name']}"
        )
