"""What turns the plugin on: a win on this card, and a trial of a release that it has not been tested with."""

import json
import subprocess

import pytest
import torch

from vllm_jobs import MARKS, PYTHON, Models, assert_native, assert_right, environment, job, run_jobs
from wootz.integrations.vllm import verdicts

pytestmark = MARKS
CPU = torch.device("cpu")
LOAD_ONLY = {"new_tokens": 0}  # On a CPU, vLLM's own attention cannot run.


@pytest.fixture
def llama(records):
    records.mkdir()
    return job(Models(records).get("llama"), "float32", switch="")


def test_another_card_needs_a_recorded_win(llama, records):
    [result] = run_jobs(records, {0: llama | LOAD_ONLY}).values()
    assert result["log"] == [
        "Wootz leaves the model to vLLM, because it is not known to be faster on this CPU. "
        "A win in `wootz bench serve` turns it on."
    ]


def test_a_new_release_is_tried_once(llama, records):
    verdicts.set_speed(CPU, True)
    first, second = run_jobs(records, {0: llama, 1: llama}, TEST_VLLM_VERSION="0.37.0").values()
    notice, of_the_child, *first["log"] = first["log"]
    assert "has not been tested with vLLM 0.37.0" in notice and "as its own model" in of_the_child
    for result in first, second:
        assert_native(result, r" `wootz bench serve` has found it faster on this card\.")
        assert_right(llama, result)


def test_a_hook_that_has_changed_its_meaning_fails_the_trial(llama, records):
    verdicts.set_speed(CPU, True)
    jobs = {0: llama | LOAD_ONLY, 1: llama | LOAD_ONLY}
    first, second = run_jobs(records, jobs, TEST_VLLM_VERSION="0.37.0", TEST_VLLM_DRIFTS="1").values()
    [line] = second["log"]
    assert line == first["log"][-1] and "leaves the model to vLLM, because vLLM 0.37.0 failed a trial" in line
    assert "from the runner's" in line


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("qwen3_moe", "quantized"),
        ("deepseek_v3", "quantized"),
        ("gpt_oss", "mxfp4"),
        ("qwen3_5_moe_text", "quantized"),
        ("gemma4_text", "floats"),
    ],
)
def test_the_tested_release_passes_the_trial(gpu, tmp_path, family, weights):
    command = [PYTHON, "-m", "wootz.integrations.vllm.trial", family, "native", weights]
    assert subprocess.run(command, env=environment(tmp_path, WOOTZ_VLLM="force"), timeout=600).returncode == 0


def test_the_benchmark_writes_its_rows(gpu, tmp_path):
    model, out = Models(tmp_path).get("qwen3"), tmp_path / "rows.jsonl"
    engine = [
        f"--engine={own}" for own in ("kv-cache-memory-bytes=100000000", "gpu_memory_utilization=0.02", "dtype=float16")
    ]
    subprocess.run(
        [PYTHON, "-m", "wootz", "bench", "serve", model, "--out", out, *engine], env=environment(tmp_path), check=True
    )
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert [row["op"] for row in rows] == ["serve_step"] * 3 + ["serve_first"] * 2 + ["serve_mixed"]
    assert all(row["us"].keys() == {"wootz", "vllm"} for row in rows)
