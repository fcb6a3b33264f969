"""Ranks as processes under torchrun: with gloo on the CPU, and on a GPU, which two of them may share."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rank_driver
import wootz
from checkpoints import (
    DEEPSEEK,
    FEW_TOKENS,
    GPT_OSS,
    QWEN3_MOE,
    errors_of,
    write_adapter,
    write_block_fp8,
    write_int4,
    write_nvfp4,
    write_predicting,
    write_tiny,
)
from families import CONFIGS
from support import launcher
from wootz import cli
from wootz.checkpoint.files import CheckpointError
from wootz.checkpoint.split import Split

pytestmark = [pytest.mark.ranks, pytest.mark.slow]

WIDE = {"intermediate_size": 640, "head_dim": 128}
NAMES = [
    "llama", "qwen2", "lora", "nvfp4", "fp8", "fp8 activations", "nvfp4 activations", "qwen3_moe", "deepseek",
    "deepseek, whole experts", "deepseek, fp8", "deepseek, nvfp4", "1856 columns", "drafts", "sampled", "int4",
    "int4 experts", "gpt_oss", "gpt_oss, whole experts", "lossless",
]  # fmt: skip
FOUR_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "intermediate_size": 512}
FAMILIES = [
    "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gemma4_text", "gemma4_text, experts", "gemma4_text, shared",
    "minimax_m2", "olmo3", "phi3", "granite",
]  # fmt: skip
NAMES += [*FAMILIES, "hybrid, nvfp4"]


def torchrun(count, *arguments, **options):
    return subprocess.run([*launcher(count), *arguments], capture_output=True, text=True, timeout=600, **options)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def job(folder, generate=None, **load):
        return {"load": {"name_or_folder": str(folder), "activations": "16bit"} | load, "generate": generate}

    def stored(write, source):
        return write(source, *(root / f"{source.name}-{write.__name__}-{kind}" for kind in ("stored", "plain")))[0]

    llama = write_tiny(root / "llama", attention_bias=True, mlp_bias=True, **WIDE)
    qwen2 = write_tiny(root / "qwen2", "qwen2", hidden_size=384, num_attention_heads=6, tie_word_embeddings=True)
    adapter = write_adapter(llama, root / "adapter", r=8, target_modules=r".*_proj|lm_head")
    pairs = {"num_attention_heads": 8, "num_key_value_heads": 8}  # Two heads' queries make whole blocks of scales.
    wide = {"moe_intermediate_size": 512, "intermediate_size": 512}
    deepseek = write_tiny(root / "deepseek", **DEEPSEEK | pairs | wide)
    odd = write_tiny(root / "odd", **QWEN3_MOE | {"num_hidden_layers": 1, "moe_intermediate_size": 1856})
    fp8, nvfp4 = stored(write_block_fp8, llama), stored(write_nvfp4, llama)
    others = {name: write_tiny(root / name, **CONFIGS[name] | FOUR_HEADS) for name in FAMILIES}
    hybrid = write_tiny(root / "hybrid", **CONFIGS["qwen3_5_text, usual heads"] | FOUR_HEADS)
    return {name: job(folder) for name, folder in others.items()} | {
        "hybrid, nvfp4": job(stored(write_nvfp4, hybrid)),
        "llama": job(llama),
        "qwen2": job(qwen2),
        "lora": job(llama, {"adapter": "a"}, adapters={"a": str(adapter)}),
        "nvfp4": job(nvfp4),
        "fp8": job(fp8),
        "fp8 activations": job(fp8, activations="quantized"),
        "nvfp4 activations": job(nvfp4, activations="quantized"),
        "qwen3_moe": job(write_tiny(root / "qwen3_moe", **QWEN3_MOE)),
        "deepseek": job(deepseek),
        "deepseek, whole experts": job(deepseek, expert_parallel=True),
        "deepseek, fp8": job(stored(write_block_fp8, deepseek)),
        "deepseek, nvfp4": job(stored(write_nvfp4, deepseek), expert_parallel=True),
        "1856 columns": job(stored(write_nvfp4, odd)),
        "int4": job(stored(write_int4, llama)),
        "int4 experts": job(stored(write_int4, write_tiny(root / "narrow", **QWEN3_MOE))),
        "gpt_oss": job(gpt_oss := write_tiny(root / "gpt_oss", **GPT_OSS), quantize="mxfp4"),
        "gpt_oss, whole experts": job(gpt_oss, expert_parallel=True),
        "lossless": job(qwen2, lossless=True, dtype="bfloat16"),
        "drafts": job(write_predicting(root / "mtp", **FEW_TOKENS), {"draft_tokens": 2}),
        "sampled": job(llama, {"temperature": 1.0}),
    }


def on_ranks(count, device, jobs, folder):
    dtype = "float32" if device == "cpu" else "float16"
    jobs = {name: job | {"load": {"dtype": dtype} | job["load"]} for name, job in jobs.items()}
    (folder / "jobs").write_text(json.dumps(jobs))
    done = torchrun(count, Path(__file__).with_name("rank_driver.py"), folder, device)
    assert done.returncode == 0, done.stderr
    return jobs, [torch.load(folder / str(rank)) for rank in range(count)]


def assert_like_one_rank(job, results, device):
    first, alone = results[0], rank_driver.run(**job, device=device)
    assert all(own["logits"].equal(first["logits"]) and own["tokens"] == first["tokens"] for own in results)
    assert max(own["bytes"] for own in results) < (1 / len(results) + 0.3) * alone["bytes"]
    if device == "cpu" and job["load"]["activations"] == "16bit" and job["load"]["dtype"] == "float32":
        assert errors_of(first["logits"], alone["logits"]).max() <= 1e-5
        assert first["tokens"] == alone["tokens"] or "temperature" in job["generate"]
        return
    # Where one rank rounds a layer's result once, several round it three times. A router's near ties move a few tokens.
    exact = rank_driver.run(
        job["load"] | {"dtype": "float32", "lossless": None, "activations": "16bit"}, job["generate"], device="cpu"
    )
    ours, theirs = (errors_of(own["logits"], exact["logits"]) for own in (first, alone))
    assert ours.quantile(0.75) <= 3**0.5 * theirs.quantile(0.75)


def assert_a_lost_rank_is_an_error(results):
    for message, seconds in (outcome for own in results[:-1] for outcome in own["lost"]):
        assert "a rank died" in message and 2.5 < seconds < 15


@pytest.fixture(scope="module", params=[2, 4])
def on_cpus(request, jobs, tmp_path_factory):
    return on_ranks(request.param, "cpu", jobs, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", NAMES)
def test_cpus_give_one_ranks_logits(on_cpus, name):
    jobs, results = on_cpus
    assert_like_one_rank(jobs[name], [own[name] for own in results], "cpu")


def test_a_lost_cpu_is_an_error(on_cpus):
    assert_a_lost_rank_is_an_error(on_cpus[1])


def test_gpus_give_one_ranks_logits(gpu, jobs, tmp_path):
    jobs, results = on_ranks(2, "cuda", jobs, tmp_path)
    assert results[0]["unmapped"] is None
    for name in NAMES:
        print("Checking", name)
        with torch.device("cpu"):
            assert_like_one_rank(jobs[name], [own[name] for own in results], "cuda")
    assert_a_lost_rank_is_an_error(results)


def test_only_the_first_rank_prints(tmp_path, capsys):
    command = ["generate", str(write_tiny(tmp_path)), "Hello", "--max-new-tokens", "9", "--device", "cpu"]
    command += ["--dtype", "float32", "--temperature", "0"]
    done = torchrun(2, "-m", "wootz", *command, errors="replace")
    assert cli.main(command) == 0
    assert done.stdout == capsys.readouterr().out, done.stderr
    assert done.stderr.count("9 new on cpu and 1 more") == 1


def test_ranks_share_a_prompt_from_stdin(tmp_path, capsys):
    command = ["generate", str(write_tiny(tmp_path)), "--max-new-tokens", "9", "--device", "cpu", "--dtype", "float32"]
    done = torchrun(2, "-m", "wootz", *command, errors="replace", input="Hello\n")
    assert cli.main([*command, "Hello"]) == 0
    assert done.stdout == capsys.readouterr().out, done.stderr


def test_check_and_bench_take_real_ranks(gpu, records, tmp_path):
    done = torchrun(2, "-m", "wootz", "check")
    assert done.returncode == 0 and done.stdout.count("| passed ") in (1, 2), done.stdout + done.stderr
    done = torchrun(2, "-m", "wootz", "bench", "^all_reduce 2x1x", "--out", tmp_path / "out")
    assert done.returncode == 0 and done.stdout.count("\n") == 1, done.stdout + done.stderr
    assert set(json.loads((tmp_path / "out").read_text())["us"]) == {"wootz", "wootz_no_pdl", "nccl"}


@pytest.mark.parametrize(
    ("count", "write", "message"),
    [
        (8, None, "8 ranks cannot share 4 attention heads"),
        (2, write_block_fp8, "q_proj cannot be split among 2 ranks: .*block"),
    ],
)
def test_a_split_that_would_cut_a_head_or_a_block_is_refused(tmp_path, count, write, message):
    folder = write_tiny(tmp_path / "model")
    folder = write(folder, tmp_path / "stored", tmp_path / "plain")[0] if write else folder
    for own in wootz.Peers.in_process(count, device="cpu", max_bytes=0):
        with pytest.raises(CheckpointError, match=message):
            wootz.load(folder, peers=own)


def assert_tile(shares, whole):
    assert [share.start for share in shares] == [0] + [share.end for share in shares[:-1]]
    assert shares[-1].end == whole and all(share.size > 0 for share in shares)


@given(st.integers(1, 8), st.integers(8, 20_000) | st.just(1856))
def test_shares_of_columns_keep_whole_blocks(count, width):
    shares = [Split(rank, count).columns(width, "columns") for rank in range(count)]
    assert_tile(shares, width)
    for block in (16, 128):
        assert width < count * block or all(share.start % block == 0 for share in shares)


@given(st.integers(1, 8), st.integers(1, 9), st.integers(1, 8))
def test_a_rank_has_the_keys_of_its_queries(count, kv_heads, group):
    count = min(count, kv_heads * group)
    shares = [Split(rank, count).heads(kv_heads * group, kv_heads) for rank in range(count)]
    assert_tile([queries for queries, _ in shares], kv_heads * group)
    for queries, keys in shares:
        own = [keys.start + i // (queries.size // keys.size) for i in range(queries.size)]
        assert own == [head // group for head in range(queries.start, queries.end)]
