"""Real trained weights against transformers."""

import time

import pytest
import torch
import transformers

import wootz
from checkpoints import assert_logits_match, reference, trained_folder, write_nvfp4
from wootz import cli

pytestmark = [pytest.mark.hub, pytest.mark.slow]

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a small village by the sea,"]


@pytest.fixture(scope="module")
def folder():
    return trained_folder()


@pytest.fixture(scope="module")
def nvfp4(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    return write_nvfp4(folder, root / "nvfp4", root / "plain")


def greedy(folder, prompts, count):
    tokenizer, oracle = transformers.AutoTokenizer.from_pretrained(folder), reference(folder)
    for prompt in prompts:
        ids = torch.tensor([tokenizer.encode(prompt)])
        new = oracle.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        yield tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True)


def test_float32_gives_transformers_greedy_text(folder):
    model = wootz.load(folder, device="cpu", dtype=torch.float32)
    assert model.generate(PROMPTS, 24) == list(greedy(folder, PROMPTS, 24))


def test_nvfp4_logits_match(folder, nvfp4):
    model = wootz.load(folder, device="cpu", dtype=torch.float32, quantize="nvfp4")
    assert_logits_match(model, nvfp4[1], model.tokenizer.encode(" ".join(PROMPTS)))


@pytest.mark.timed
def test_cpu_decode_is_no_slower_than_transformers(folder):
    model, oracle, ids = wootz.load(folder, device="cpu", dtype=torch.float32), reference(folder), [100, 200, 300]

    def seconds(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def ours():
        assert len(list(model.stream_tokens([ids], 16))) == 16

    def theirs():
        oracle.generate(torch.tensor([ids]), max_new_tokens=16, min_new_tokens=16, do_sample=False)

    best = [min(times) for times in zip(*((seconds(ours), seconds(theirs)) for _ in range(3)), strict=True)]
    print(f"tokens/s: Wootz {16 / best[0]:.1f}, transformers {16 / best[1]:.1f}")
    assert best[0] <= best[1]


def test_the_command_runs_nvfp4_on_the_gpu(gpu, folder, nvfp4, capsys):
    for prompt, expected in zip(PROMPTS, list(greedy(nvfp4[1], PROMPTS, 24)), strict=True):
        capsys.readouterr()
        assert (
            cli.main(["generate", str(nvfp4[0]), prompt, "--raw", "--dtype", "float16", "--max-new-tokens", "24"]) == 0
        )
        assert capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gpu_logits_match(gpu, folder, nvfp4, dtype):
    for ours, theirs in ((folder, folder), nvfp4):
        model = wootz.load(ours, dtype=dtype)
        for text in (PROMPTS[0], " ".join(PROMPTS * 4)):
            assert_logits_match(model, theirs, model.tokenizer.encode(text))


def test_ngram_drafts_are_accepted_and_leave_the_text_as_it_is(folder):
    model = wootz.load(folder, device="cpu", dtype=torch.float32)
    prompts = ["def add(a, b):\n    return a + b\n\n\ndef subtract(a, b):\n", PROMPTS[0]]
    assert model.generate(prompts, 24) == model.generate(prompts, 24, draft_tokens=3)
    assert model.drafts.accepted > 0
    print(model.drafts)
