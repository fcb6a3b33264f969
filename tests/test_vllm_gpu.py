"""A CUDA build of vLLM with the plugin, against the runner. `WOOTZ_TEST_VLLM_CUDA` names its environment."""

import os
from pathlib import Path

import pytest

from vllm_jobs import (
    MORE_OPS,
    assert_like_the_runner,
    assert_takes_the_producers_checkpoints,
    on_two_ranks,
    run_jobs,
    varied,
    write_jobs,
)

PREFIX = os.environ.get("WOOTZ_TEST_VLLM_CUDA")
PYTHON = Path(PREFIX or "", "bin/python")
pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.skipif(not PREFIX, reason="set WOOTZ_TEST_VLLM_CUDA")]

# Without `enforce_eager`, vLLM compiles the model with Inductor and captures graphs.
MODES = {"eager": {}, "compiled": {"enforce_eager": False}}
MODES["slept"] = MODES["compiled"] | {"enable_sleep_mode": True}
CASES = [(name, mode) for name in MORE_OPS for mode in ("eager", "compiled")]
CASES += [(name, "slept") for name in ("reloaded", "deepseek")]  # vLLM watches free memory then: run these alone.


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return write_jobs(tmp_path_factory.mktemp("models"), "float16")


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_gives_the_runners_tokens(gpu, jobs, tmp_path, monkeypatch, name, mode):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    given = varied(jobs[name], **MODES[mode])
    result = run_jobs(PYTHON, tmp_path, {name: given})[name]
    assert_like_the_runner(given, result, MORE_OPS[name], "cuda")


@pytest.mark.ranks
@pytest.mark.parametrize("name", ["dense", "moe-nvfp4"])
def test_two_ranks_fuse_their_all_reduces(gpu, jobs, tmp_path, monkeypatch, name):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setenv("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")
    given = on_two_ranks(jobs[name])
    result = run_jobs(PYTHON, tmp_path, {name: given}, ranks=2)[name]
    assert_like_the_runner(given, result, MORE_OPS[name] | {"all_reduce"}, "cuda")


def test_takes_the_producers_checkpoints(gpu, tmp_path_factory, tmp_path):
    assert_takes_the_producers_checkpoints(PYTHON, tmp_path_factory.getbasetemp(), tmp_path, "cuda")
