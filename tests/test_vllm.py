"""A real vLLM on the CPU, with the plugin against the runner and against vLLM's own kernels."""

import contextlib
import json
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch

import wootz
from checkpoints import trained_folder, write_nvfp4
from vllm_jobs import (
    COMMON,
    MLP,
    MORE_OPS,
    assert_like_the_runner,
    assert_takes_the_producers_checkpoints,
    environment,
    job,
    on_two_ranks,
    run_jobs,
    varied,
    write_jobs,
)

PYTHON = Path(os.environ.get("WOOTZ_TEST_VLLM") or Path(__file__).parents[1] / "build/vllm") / "bin/python"
pytestmark = [
    pytest.mark.vllm,
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="run scripts/setup_vllm"),
]

TEXT = "The capital of France is"
TRACED = {"mode": 2, "backend": "eager"}
TASK = {"task": "capitals", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
TASK |= {"doc_to_text": "The capital of {{land}} is", "doc_to_choice": "{{cities}}", "doc_to_target": "answer"}
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    jobs = write_jobs(tmp_path_factory.mktemp("models"), "float32")
    return jobs | {"compiled": varied(jobs["dense"], enforce_eager=False, compilation_config=TRACED)}


@pytest.fixture(scope="module")
def results(jobs, tmp_path_factory):
    return run_jobs(PYTHON, tmp_path_factory.mktemp("on"), jobs)


@pytest.mark.parametrize("name", [*MORE_OPS, "compiled"])
def test_gives_the_runners_tokens(jobs, results, name):
    assert_like_the_runner(jobs[name], results[name], MORE_OPS.get(name, MLP))


@pytest.mark.ranks
def test_two_ranks_fuse_their_all_reduces(jobs, tmp_path, monkeypatch):
    """CPUs map no memory, so the fused op falls back on vLLM's all-reduce, as it does for large messages."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    given = on_two_ranks(jobs["dense"])
    result = run_jobs(PYTHON, tmp_path, {"dense": given}, ranks=2)["dense"]
    assert_like_the_runner(given, result)
    steps, layers = len(result["tokens"][0]), 2
    assert result["calls"]["all_reduce_norm"] == steps * 2 * layers


def test_takes_the_producers_checkpoints(tmp_path_factory, tmp_path):
    assert_takes_the_producers_checkpoints(PYTHON, tmp_path_factory.getbasetemp(), tmp_path, "cpu")


@pytest.fixture(scope="module")
def folder():
    return trained_folder()


@pytest.mark.hub
def test_a_trained_model_gives_the_same_text_on_off_and_half_on(folder, tmp_path):
    prompt = wootz.load(folder, device="cpu").tokenizer.encode(TEXT, chat=False)
    jobs = {"trained": job(folder, prompts=[prompt]) | {"new_tokens": 24}}
    on, off, half = (run_jobs(PYTHON, tmp_path, jobs, switch)["trained"] for switch in ("", "off", "-attention,-norms"))
    assert on["tokens"] == off["tokens"] == half["tokens"]
    assert set(on["calls"]) >= COMMON | MLP and on["calls"]["attention"] == 24 * 30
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
    # This is `vllm serve`, which looks for a distribution of another name than the CPU build's.
    command = [PYTHON, "-m", "vllm.entrypoints.openai.api_server", "--model", model, *flags.split()]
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
