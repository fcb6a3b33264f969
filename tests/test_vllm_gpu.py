"""vLLM beside its own extensions, with its graphs and its compiler, against transformers and the runner."""

import re

import pytest

import producers
import wootz
from vllm_jobs import (
    FEW,
    MARKS,
    Models,
    assert_native,
    assert_right,
    assert_sees,
    by_layers,
    exchanging,
    family_jobs,
    in_two_stages,
    job,
    layer_jobs,
    native_jobs,
    on_two_ranks,
    run_jobs,
    seeing,
    taken_in,
    varied,
)

pytestmark = MARKS
NATIVE, LAYERS = (list(jobs(Models(None), "float16")) for jobs in (native_jobs, layer_jobs))
FAMILIES = list(family_jobs(Models(None), "float16"))
OTHER = r" It leaves attention \(2\), because {}\."


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def run(gpu, tmp_path):
    """Checks each job, and gives the results."""

    def run(*jobs, ranks=1):
        results = run_jobs(tmp_path, dict(enumerate(jobs)), ranks, VLLM_ALLREDUCE_USE_SYMM_MEM="0").values()
        for given, result in zip(jobs, results, strict=True):
            assert_right(given, result, "cuda")
        return list(results)

    return run


@pytest.fixture
def native(models):
    return lambda name, **engine: varied(native_jobs(models, "float16")[name](), **engine)


def precompiled(given):
    """vLLM would take FlashAttention 4, which needs the CuTe DSL."""
    return varied(given, attention_config={"flash_attn_version": 3}) if "wgmma" in wootz.info()["features"] else given


@pytest.mark.parametrize("names", [NATIVE[:6], NATIVE[6:12], *zip(NATIVE[12:])], ids="+".join)
def test_the_native_path(run, native, names):
    for result in run(*map(native, names)):
        assert_native(result)
        assert result["graphs"] == "FULL_AND_PIECEWISE"


@pytest.mark.parametrize("first", range(0, len(FAMILIES), 6))
def test_the_families_that_are_unlike_llama(run, models, first):
    jobs = family_jobs(models, "float16")
    for result in run(*(jobs[name]() for name in FAMILIES[first : first + 6])):
        assert_native(result)
        assert result["graphs"] == "FULL_AND_PIECEWISE"


def test_images(gpu, models, tmp_path):
    jobs = {name: precompiled(seeing(models, name, "bfloat16")) for name in ("qwen3_5", "gemma3", "gemma4", "mistral3")}
    for name, result in run_jobs(tmp_path, jobs).items():
        assert_sees(jobs[name], result)


def test_other_kinds_of_graph(run, native):
    kinds = {"FULL": "qwen2", "PIECEWISE": "qwen3_moe", "FULL_DECODE_ONLY": "deepseek_v3", "NONE": "mistral"}
    jobs = [native(name, compilation_config={"cudagraph_mode": kind}) for kind, name in kinds.items()]
    for kind, result in zip(kinds, run(*jobs), strict=True):
        assert_native(result)
        assert result["graphs"] == kind


def test_a_crowd_of_requests_is_planned(run, native):
    for name in "qwen2", "deepseek_v3":
        given = native(name, max_num_seqs=48)
        assert_native(*run(given | {"prompts": given["prompts"] + [[i + 1] * (3 + 2 * i) for i in range(40)]}))


def test_vllms_own_attention_within_the_native_path(run, native):
    fp8 = precompiled(native("qwen3", kv_cache_dtype="fp8", dtype="bfloat16"))
    fp8, named = run(fp8, native("qwen2") | {"switch": "-attention"})
    assert_native(fp8, OTHER.format("its cache is fp8"))
    assert_native(named, OTHER.format("WOOTZ_VLLM has -attention"))


def test_structured_output(gpu, models, tmp_path):
    [result] = run_jobs(tmp_path, {0: job(models.get("llama"), "float16", FEW, regex="[a-f]{2}-[0-9]{2}")}).values()
    assert_native(result)
    assert all(re.fullmatch("[a-f]{2}-[0-9]{2}", text) for text in result["texts"])


@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_path(run, models, name):
    make, parts = layer_jobs(models, "float16")[name]
    assert taken_in(*run(make())) == set(parts.split())


def test_the_producers_checkpoints(run, tmp_path_factory):
    """vLLM fuses only like layers, and refuses the other two from their configs."""
    kinds = [kind for kind in producers.KINDS if kind not in ("compressed-mixed", "gptq-int4-zeros", "modelopt-mxfp4")]
    jobs = [job(producers.written(tmp_path_factory.getbasetemp(), kind)[0], "bfloat16") for kind in kinds]
    results = run(*(varied(own, enforce_eager=True) for given in jobs for own in (given, by_layers(given))))
    for natively, layered in zip(results[::2], results[1::2], strict=True):
        assert_native(natively)
        assert "It leaves linear" not in layered["log"][0]


def test_experts_behind_an_exchange(run, models):
    jobs = exchanging(models)
    for name, result in zip(jobs, run(*jobs.values()), strict=True):
        assert result["calls"].keys() & {"moe", "moe_batched"} == {"moe_batched" if "batched" in name else "moe"}


@pytest.mark.ranks
@pytest.mark.parametrize("name", ["reloaded", "deepseek_v3", "layers"])
def test_sleep(run, native, name):
    """vLLM watches the card's free memory then."""
    given = by_layers(native("reloaded")) if name == "layers" else native(name)
    [result] = run(varied(given, enable_sleep_mode=True))
    assert ("takes over" if name == "layers" else "as its own model") in result["log"][0]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("name", "engine", "remark"),
    [
        ("llama", {"tensor_parallel_size": 2}, r" It takes all-reduces of up to \d+ tokens\."),
        ("nvfp4", {"tensor_parallel_size": 2, "enable_expert_parallel": True}, r" It takes all-reduces .*"),
    ],
    ids=["tensors", "experts"],
)
def test_two_ranks(run, native, name, engine, remark):
    assert_native(*run(on_two_ranks(native(name), **engine), ranks=2), remark)


@pytest.mark.ranks
def test_two_stages(run, native):
    assert_native(*run(in_two_stages(native("qwen3"))))


@pytest.mark.ranks
def test_two_ranks_fuse_their_all_reduces_on_the_layer_path(run, native):
    [result] = run(on_two_ranks(by_layers(native("qwen3")), tensor_parallel_size=2), ranks=2)
    assert "all_reduce" in taken_in(result) and "It takes all-reduces" in result["log"][0]


@pytest.mark.ranks
def test_two_ranks_exchange_their_tokens(run, native):
    [result] = run(on_two_ranks(native("fp8-block"), data_parallel_size=2, enable_expert_parallel=True), ranks=2)
    assert "moe" in taken_in(result) and "its tokens travel between ranks" in result["log"][0]
