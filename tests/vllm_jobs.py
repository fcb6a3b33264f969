"""Small models as jobs for `vllm_driver.py`, and what should come of them."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path

import producers
import wootz
from checkpoints import (
    DEEPSEEK,
    FEW_TOKENS,
    QWEN3_MOE,
    write_adapter,
    write_block_fp8,
    write_nvfp4,
    write_predicting,
    write_tiny,
)
from support import launcher
from wootz import _library

TOKENS = [(7 * i * i + 3) % 256 for i in range(300)]
PROMPTS = [TOKENS[:5], TOKENS[5:280], TOKENS[280:]]

COMMON = {"rms_norm", "rope", "linear", "attention"}
MLP, EXPERTS = {"activation"}, {"route", "moe"}
MORE_OPS = dict.fromkeys(("dense", "chunked", "window", "nvfp4", "reloaded"), MLP) | {"lora": MLP | {"lora"}}
MORE_OPS |= dict.fromkeys(("moe", "moe-nvfp4"), MLP | EXPERTS) | {"moe-fp8": EXPERTS}
MORE_OPS |= dict.fromkeys(("deepseek", "mtp"), MLP | EXPERTS | {"mla_attention", "gather_cache"})

# The checkpoints whose layers vLLM refuses to make: it fuses only like ones, and has few kernels for the CPU.
REFUSED = {"cuda": ("mixed",), "cpu": ("mixed", "block", "a16")}

# How far from the best logit a near tie may go, as a share of the largest.
SLACK = {"float32": 2**-16, "float16": 2**-8, "bfloat16": 2**-5, "fp8": 2**-4}


def environment(switch):
    settings = {"WOOTZ_VLLM": switch, "WOOTZ_LIBRARY": str(_library.PATH), "VLLM_NO_USAGE_STATS": "1"}
    settings |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return os.environ | settings | {"VLLM_HOST_IP": "127.0.0.1"}


def run_jobs(python, folder, jobs, switch="", ranks=1):
    (folder / "jobs").write_text(json.dumps(jobs, default=str))
    command = launcher(ranks, python) if ranks > 1 else [python]
    command += [Path(__file__).with_name("vllm_driver.py"), folder / "jobs", folder / "results"]
    subprocess.run(command, env=environment(switch), check=True, timeout=1200)
    return json.loads((folder / "results").read_text())


def job(model, dtype="float32", prompts=PROMPTS, adapters=None, reload=None, **engine):
    engine |= {"model": model, "dtype": dtype, "skip_tokenizer_init": True}
    return {"engine": engine, "prompts": prompts, "adapters": adapters, "reload": reload}


def varied(given, **engine):
    return given | {"engine": given["engine"] | engine}


def on_two_ranks(given):
    """Compiled, and with none of vLLM's own all-reduces that need a card for each rank."""
    sharing = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
    return varied(given, enforce_eager=False, disable_custom_all_reduce=True, **sharing)


def write_jobs(root, finest):
    """`finest` is the dtype of the jobs that need no other."""
    dense = write_tiny(root / "dense", model_type="qwen3", head_dim=64, intermediate_size=256)
    other = write_tiny(root / "other", model_type="qwen3", head_dim=64, intermediate_size=256, seed=5)
    moe = write_tiny(root / "moe", **QWEN3_MOE | {"intermediate_size": 256})
    # FP8 activations sway a router's choice, even between two dtypes of the runner. This one has none to make.
    every = write_tiny(root / "every", **QWEN3_MOE | {"num_hidden_layers": 1, "num_experts_per_tok": 8})
    nvfp4, other_nvfp4, moe_nvfp4 = (
        write_nvfp4(own, root / f"{own.name}4", root / f"{own.name}4p")[0] for own in (dense, other, moe)
    )
    adapter = write_adapter(dense, root / "adapter", r=8, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"])
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    predicting = write_predicting(root / "mtp", **FEW_TOKENS, **routing)
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "disable_log_stats": False}
    few = [[token % FEW_TOKENS["vocab_size"] for token in prompt] for prompt in PROMPTS]
    return {
        "dense": job(dense, finest),
        "chunked": job(dense, finest, max_num_batched_tokens=64),
        "window": job(write_tiny(root / "window", model_type="mistral", sliding_window=20), finest),
        "nvfp4": job(nvfp4, "bfloat16"),
        "reloaded": job(nvfp4, "bfloat16", reload=other_nvfp4),
        "moe": job(moe, finest),
        "moe-fp8": job(write_block_fp8(every, root / "moe8", root / "moe8p")[0], "bfloat16"),
        "moe-nvfp4": job(moe_nvfp4, "bfloat16"),
        "deepseek": job(write_tiny(root / "deepseek", **DEEPSEEK, **routing), finest),
        "mtp": job(predicting, finest, few, **drafting) | {"new_tokens": 24},
        "lora": job(dense, "bfloat16", adapters=[adapter, adapter, None], enable_lora=True),
    }


def assert_like_the_runner(given, result, more_ops=MLP, device="cpu"):
    engine = given["engine"]
    assert "error" not in result, result["error"]
    assert set(result["calls"]) >= COMMON | more_ops, result["calls"]
    assert len(result["log"]) == 1 + ("speculative_config" in engine)
    assert all("takes over" in line and "leaves" not in line for line in result["log"])
    assert wootz.info("cpu")["build"] in result["key"]
    assert result.get("stayed", True) and result.get("accepted", True)

    adapters = {str(folder): folder for folder in given["adapters"] or () if folder}
    load = partial(wootz.load, given["reload"] or engine["model"], device=device, adapters=adapters)
    assert result["bytes"] < 1.2 * load(dtype=engine["dtype"]).network.nbytes
    model = load(dtype="float32" if device == "cpu" else engine["dtype"])
    slack = SLACK["fp8" if model.network.layers[0].mixer.out.quantizer else engine["dtype"]]
    for prompt, tokens, adapter in zip(
        given["prompts"], result["tokens"], given["adapters"] or [None] * 3, strict=True
    ):
        logits = model.logits(prompt + tokens[:-1], adapter=adapter and str(adapter))[len(prompt) - 1 :]
        behind = logits.max(1).values - logits[range(len(tokens)), tokens]
        assert behind.max() <= slack * logits.abs().max(), behind / logits.abs().max()


def assert_takes_the_producers_checkpoints(python, root, folder, device):
    kinds = [kind for kind in producers.KINDS if not kind.endswith(REFUSED[device])]
    jobs = {kind: job(producers.written(root, kind)[0], "bfloat16") for kind in kinds}
    for kind, result in run_jobs(python, folder, jobs).items():
        print("Checking", kind)
        assert_like_the_runner(jobs[kind], result, device=device)
