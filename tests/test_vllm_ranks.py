"""Models that vLLM shards over two processes on the CPU, against transformers."""

import pytest

from vllm_jobs import (
    MARKS,
    Models,
    assert_native,
    assert_right,
    family_jobs,
    in_two_stages,
    native_jobs,
    on_two_ranks,
    run_jobs,
    taken_in,
)

pytestmark = [*MARKS, pytest.mark.ranks]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    models = Models(tmp_path_factory.mktemp("models"))
    return native_jobs(models, "float32") | family_jobs(models, "float32")


def checked(folder, given, **options):
    [result] = run_jobs(folder, {0: given}, **options).values()
    assert_right(given, result)
    return result


@pytest.mark.parametrize(
    ("name", "whole_experts"),
    [
        ("llama", False),
        ("deepseek_v3", False),
        ("qwen3_moe", True),
        ("qwen3_5_moe_text", False),
        ("gemma4_text, shared", False),
        ("minimax_m2", False),
    ],
)
def test_two_ranks(jobs, tmp_path, name, whole_experts):
    """CPUs map no memory, so all sums go through vLLM's all-reduce."""
    given = on_two_ranks(jobs[name](), tensor_parallel_size=2, enable_expert_parallel=whole_experts)
    assert_native(checked(tmp_path, given, ranks=2), r" It leaves all-reduces, because they are CPUs\.")


def test_two_ranks_exchange_their_tokens(jobs, tmp_path):
    given = on_two_ranks(jobs["fp8-block"](), data_parallel_size=2, enable_expert_parallel=True)
    result = checked(tmp_path, given, ranks=2)
    assert "moe" in taken_in(result) and "its tokens travel between ranks" in result["log"][0]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_next"])
def test_two_stages(jobs, tmp_path, name):
    assert_native(checked(tmp_path, in_two_stages(jobs[name]())))
