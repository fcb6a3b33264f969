"""A real vLLM on the CPU, with the plugin against the runner and against vLLM's own kernels."""

import contextlib
import json
import os
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import wootz
from checkpoints import DEEPSEEK, QWEN3_MOE, write_adapter, write_block_fp8, write_nvfp4, write_tiny
from wootz import _library
from wootz.checkpoint.files import locate

PYTHON = Path(os.environ.get("WOOTZ_TEST_VLLM") or Path(__file__).parents[1] / "build/vllm") / "bin/python"
pytestmark = [
    pytest.mark.vllm,
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="run scripts/setup_vllm"),
]

TOKENS = [(7 * i * i + 3) % 256 for i in range(300)]
PROMPTS = [TOKENS[:5], TOKENS[5:280], TOKENS[280:]]
TEXT = "The capital of France is"
COMMON = {"activation", "rms_norm", "rope", "linear", "attention"}


TASK = {"task": "capitals", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
TASK |= {"doc_to_text": "The capital of {{land}} is", "doc_to_choice": "{{cities}}", "doc_to_target": "answer"}
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}


def environment(switch):
    settings = {"WOOTZ_VLLM": switch, "WOOTZ_LIBRARY": str(_library.PATH), "VLLM_NO_USAGE_STATS": "1"}
    return (
        os.environ
        | settings
        | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}
    )


def run_jobs(folder, jobs, switch=""):
    (folder / "jobs").write_text(json.dumps(jobs, default=str))
    command = [PYTHON, Path(__file__).with_name("vllm_driver.py"), folder / "jobs", folder / "results"]
    subprocess.run(command, env=environment(switch), check=True, timeout=1200)
    return json.loads((folder / "results").read_text())


def job(model, dtype="float32", prompts=PROMPTS, adapters=None, reload=None, **engine):
    engine |= {"model": model, "dtype": dtype, "skip_tokenizer_init": True}
    return {"engine": engine, "prompts": prompts, "adapters": adapters, "reload": reload}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    dense = write_tiny(root / "dense", model_type="qwen3", head_dim=64, intermediate_size=256)
    other = write_tiny(root / "other", model_type="qwen3", head_dim=64, intermediate_size=256, seed=5)
    nvfp4, other_nvfp4 = (write_nvfp4(own, root / f"{own.name}4", root / f"{own.name}4p")[0] for own in (dense, other))
    moe = write_tiny(root / "moe", **QWEN3_MOE | {"intermediate_size": 256})
    adapter = write_adapter(dense, root / "adapter", r=8, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"])
    return {
        "chunked": job(dense, max_num_batched_tokens=64),
        "compiled": job(dense, enforce_eager=False, compilation_config={"mode": 2, "backend": "eager"}),
        "window": job(write_tiny(root / "window", model_type="mistral", sliding_window=20)),
        "nvfp4": job(nvfp4, "bfloat16"),
        "reloaded": job(nvfp4, "bfloat16", reload=other_nvfp4),
        "moe": job(moe),
        "moe-fp8": job(write_block_fp8(moe, root / "moe8", root / "moe8p")[0], "bfloat16"),
        "deepseek": job(write_tiny(root / "deepseek", **DEEPSEEK, topk_method="noaux_tc", scoring_func="sigmoid")),
        "lora": job(dense, "bfloat16", adapters=[adapter, adapter, None], enable_lora=True),
    }


@pytest.fixture(scope="module")
def results(jobs, tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("on"), jobs)


@pytest.mark.parametrize(
    ("name", "more_ops"),
    [
        *((name, set()) for name in ("chunked", "compiled", "window", "nvfp4", "reloaded")),
        *((name, {"route", "moe"}) for name in ("moe", "moe-fp8")),
        ("deepseek", {"route", "moe", "mla_attention", "gather_cache"}),
        ("lora", {"lora"}),
    ],
)
def test_gives_the_runners_tokens(jobs, results, name, more_ops):
    given, result = jobs[name], results[name]
    assert "error" not in result
    assert set(result["calls"]) >= COMMON | more_ops
    [line] = result["log"]
    assert "takes over" in line and "leaves" not in line
    assert wootz.info("cpu")["build"] in result["key"]
    assert result.get("stayed", True)

    adapters = {str(folder): folder for folder in given["adapters"] or () if folder}
    load = partial(wootz.load, given["reload"] or given["engine"]["model"], device="cpu", adapters=adapters)
    assert result["bytes"] < 1.2 * load(dtype=given["engine"]["dtype"]).network.nbytes
    model = load(dtype="float32")
    for prompt, tokens, adapter in zip(PROMPTS, result["tokens"], given["adapters"] or [None] * 3, strict=True):
        logits = model.logits(prompt + tokens[:-1], adapter=adapter and str(adapter))[len(prompt) - 1 :]
        # In 16 bits, a near tie may go the other way.
        slack = 1e-4 if given["engine"]["dtype"] == "float32" else 2**-5 * logits.abs().max()
        assert (logits.max(1).values - logits[range(len(tokens)), tokens]).max() <= slack


@pytest.fixture(scope="module")
def folder():
    return locate(os.environ.get("WOOTZ_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.mark.hub
def test_a_trained_model_gives_the_same_text_on_off_and_half_on(folder, tmp_path):
    prompt = wootz.load(folder, device="cpu").tokenizer.encode(TEXT, chat=False)
    jobs = {"trained": job(folder, prompts=[prompt]) | {"new_tokens": 24}}
    on, off, half = (run_jobs(tmp_path, jobs, switch)["trained"] for switch in ("", "off", "-attention,-norms"))
    assert on["tokens"] == off["tokens"] == half["tokens"]
    assert set(on["calls"]) >= COMMON and on["calls"]["attention"] == 24 * 30
    assert not off["calls"] and not off["log"]
    assert set(half["calls"]) & COMMON == COMMON - {"attention", "rms_norm"}
    assert "It leaves attention (30), because WOOTZ_VLLM says so." in half["log"][0]
    assert len({on["key"], off["key"], half["key"]}) == 3


@contextlib.contextmanager
def served(model, log):
    """Gives the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --enforce-eager --max-model-len 256 --kv-cache-memory-bytes {1 << 28}"
    command = [PYTHON.with_name("vllm"), "serve", model, *flags.split()]
    settings = environment("") | {"TORCHDYNAMO_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as out, subprocess.Popen(command, env=settings, stdout=out, stderr=out) as server:
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            yield port
        finally:
            server.terminate()


@pytest.mark.hub
def test_lm_eval_scores_a_served_nvfp4_checkpoint(folder, tmp_path):
    model, plain = write_nvfp4(folder, tmp_path / "nvfp4", tmp_path / "plain")
    rows = [{"land": land, "cities": [*CAPITALS.values()], "answer": i} for i, land in enumerate(CAPITALS)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    task = TASK | {"dataset_kwargs": {"data_files": str(data), "cache_dir": str(tmp_path)}}
    (tmp_path / "task.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))
    with served(model, tmp_path / "log") as port:
        where = f"model={model},base_url=http://127.0.0.1:{port}/v1/completions"
        command = [PYTHON, "-m", "lm_eval", "--model", "local-completions", "--model_args", where, "--log_samples"]
        command += ["--tasks", "capitals", "--include_path", tmp_path, "--output_path", tmp_path / "scores"]
        subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=900)
    assert "takes over activations (30), norms (61), rope (1), linear (121)" in (tmp_path / "log").read_text()

    [report], [samples] = (list(tmp_path.glob(f"scores/*/{kind}_*")) for kind in ("results", "samples"))
    assert json.loads(report.read_text())["results"]["capitals"]["acc,none"] == 1
    runner = wootz.load(plain, device="cpu", dtype="float32")
    for sample in map(json.loads, samples.read_text().splitlines()):
        prompt, *cities = (
            runner.tokenizer.encode(own, chat=False)
            for own in (f"The capital of {sample['doc']['land']} is", *(f" {city}" for city in CAPITALS.values()))
        )
        expected = runner.logits(prompt)[-1].log_softmax(0)[[token for [token] in cities]]
        got = torch.tensor([float(score) for score, _ in sample["filtered_resps"]])
        torch.testing.assert_close(got, expected, atol=0.5, rtol=0)  # bfloat16's logits come in steps of 1 / 8.
