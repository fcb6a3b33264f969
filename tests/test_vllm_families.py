"""The families that are unlike Llama, on vLLM's native path on the CPU, against transformers."""

import pytest

from families import SIGHT
from vllm_jobs import (
    MARKS,
    Models,
    assert_native,
    assert_right,
    assert_sees,
    family_jobs,
    native_jobs,
    run_jobs,
    seeing,
)
from wootz.models import FAMILIES, WRAPPERS

pytestmark = MARKS
NAMES = list(family_jobs(Models(None), "float32"))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    models = Models(tmp_path_factory.mktemp("models"))
    jobs = {name: make() for name, make in family_jobs(models, "float32").items()}
    return jobs | {f"{name} sees": seeing(models, name, "float32") for name in SIGHT}


@pytest.fixture(scope="module")
def results(jobs, tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("results"), jobs)


def test_every_family_has_a_job():
    assert {*NAMES, *native_jobs(Models(None), "float32")} >= {*FAMILIES, *(f"{own}'s text" for own in WRAPPERS)}


@pytest.mark.parametrize("name", NAMES)
def test_the_native_path(jobs, results, name):
    assert_native(results[name])
    assert_right(jobs[name], results[name])


@pytest.mark.parametrize("name", ["phi3", "gemma3_text", "qwen3_5_text", "hybrid, one launch"])
def test_a_lone_tokens_layers_are_one_call(results, name):
    assert results[name]["deferred"]


@pytest.mark.parametrize("name", SIGHT)
def test_vllms_tower_feeds_wootzs_language_model(jobs, results, name):
    assert_sees(jobs[f"{name} sees"], results[f"{name} sees"])
