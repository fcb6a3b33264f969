"""Draft tokens, from a prediction layer and from n-grams."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wootz
from checkpoints import DEEPSEEK, FEW_TOKENS, edit_json, reference, write_nvfp4, write_predicting, write_tiny
from prediction import PredictionLayer
from support import continuations
from wootz import cli
from wootz.runner import generation
from wootz.runner.cache import Batch, PagedStep, Span
from wootz.runner.drafters import NgramDrafter, Verdict
from wootz.runner.sampling import Sampling
from wootz.runner.speculation import Speculation

pytestmark = pytest.mark.graphs

PROMPTS = [[1, 2, 3, 1, 2, 3, 1], [5], [(7 * i * i + 3) % 6 for i in range(50)]]


@pytest.fixture(scope="module")
def predicting(tmp_path_factory):
    return write_predicting(tmp_path_factory.mktemp("predicting"), **FEW_TOKENS)


@pytest.fixture(scope="module")
def folders(predicting, tmp_path_factory):
    every_expert = {"topk_group": 4, "num_experts_per_tok": 16}  # So that no rounding decides a tie in the router.
    plain = {"llama": {"sliding_window": 12, "model_type": "mistral"}, "deepseek": DEEPSEEK | every_expert}
    written = {kind: write_tiny(tmp_path_factory.mktemp(kind), **config | FEW_TOKENS) for kind, config in plain.items()}
    root = tmp_path_factory.mktemp("nvfp4")
    nvfp4, _ = write_nvfp4(predicting, root / "stored", root / "plain", ["self_attn", "layers.2"])
    return written | {"predicting": predicting, "predicting nvfp4": nvfp4}


def load(folder, device):
    return wootz.load(folder, device=device, dtype=torch.float32 if device.type == "cpu" else torch.float16)


def test_the_prediction_layer_is_the_published_one(device, predicting):
    model, tokens = load(predicting, device), torch.tensor(PROMPTS[2])
    states = reference(predicting).model(tokens[None, :-1]).last_hidden_state[0]
    exact = PredictionLayer(predicting)(states, tokens[1:])[0]
    state = Speculation(model.network, [len(states)], 0, Sampling(), 1, model.predictor)
    step = PagedStep(state.cache, state.cache.prefill([Span(0, 0, len(states))]), state.cos_sin)
    errors = (model.predictor(states.to(model.dtype), tokens[1:], step) - exact).norm(dim=1)
    # About 16 roundings add up at random. In 16 bits they also decide a few near ties in the router.
    share = 1 if model.dtype == torch.float32 else 0.9
    assert (errors / exact.norm(dim=1)).quantile(share) <= max(4 * torch.finfo(model.dtype).eps, 1e-5)


def test_every_draft_is_the_prediction_layers_choice(predicting, monkeypatch):
    """After accepted and rejected drafts alike, so both caches are rolled back."""
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 20)
    model, trunk, layer = (
        load(predicting, torch.device("cpu")),
        reference(predicting).model,
        PredictionLayer(predicting),
    )
    state = Speculation(model.network, list(map(len, PROMPTS)), 40, Sampling(temperature=1), 3, model.predictor)
    texts, gains = [list(prompt) for prompt in PROMPTS], set()
    for _, runs in zip(range(10), state.run(PROMPTS), strict=False):
        for text, run, drafts in zip(texts, runs, state.tokens[:, 1:].tolist(), strict=True):
            text += run
            gains.add(len(run))
            states, tokens = trunk(torch.tensor([text[:-1]])).last_hidden_state[0], text[1:]
            for draft in drafts:
                further, logits = layer(states, torch.tensor(tokens))
                assert draft == logits[-1].argmax()
                states, tokens = torch.cat([states, further[-1:]]), [*tokens, draft]
    assert {1, 2} <= gains


@pytest.mark.parametrize("kind", ["llama", "deepseek", "predicting", "predicting nvfp4"])
@pytest.mark.parametrize("drafts", [1, 4])
def test_drafts_do_not_change_the_tokens(device, folders, kind, drafts):
    model = load(folders[kind], device)
    assert (model.predictor is not None) == ("predicting" in kind)
    greedy = continuations(model, PROMPTS, 30, draft_tokens=drafts)
    assert list(map(len, greedy)) == [30] * 3
    assert 0 < model.drafts.accepted < model.drafts.proposed
    for prompt, tokens in zip(PROMPTS, greedy, strict=True):
        logits = model.logits(prompt + tokens)[len(prompt) - 1 : -1]
        shortfall = (logits.amax(1) - logits[torch.arange(30), tokens]) / logits.abs().max()
        assert shortfall.quantile(0.95) <= 8 * torch.finfo(model.dtype).eps
    if model.dtype == torch.float32:
        assert greedy == continuations(model, PROMPTS, 30)
        sampled = [continuations(model, PROMPTS, 30, 1.3, top_k=4, seed=8, draft_tokens=count) for count in (0, drafts)]
        assert sampled[0] == sampled[1]


@pytest.mark.parametrize("kind", ["llama", "predicting"])
def test_sampling_keeps_its_distribution(device, folders, kind):
    """Pearson's test on three tokens, of which the last two may have been drafts."""
    model, prompt, count = load(folders[kind], device), PROMPTS[0], 1536
    paths = torch.cartesian_prod(*[torch.arange(6)] * 3)
    logits = reference(folders[kind])(torch.cat([torch.tensor(prompt).expand(len(paths), -1), paths], 1)).logits
    expected = count * logits[:, -4:-1].softmax(2).gather(2, paths[..., None]).prod(1)[:, 0]

    drawn = torch.tensor(continuations(model, [prompt] * count, 3, 1.0, seed=1, draft_tokens=2))
    observed, rare = (drawn[:, None] == paths).all(2).sum(0), expected < 5
    observed, expected = (torch.cat([values[~rare], values[rare].sum()[None]]) for values in (observed, expected))
    statistic, freedom = ((observed - expected) ** 2 / expected).sum(), torch.tensor(len(expected) - 1)
    assert freedom > 20
    assert model.drafts.accepted > count // 10
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 0.001


def test_ngrams_continue_the_longest_match_and_of_equals_the_latest(device):
    for text, drafts in (
        ([1, 2, 3, 9, 7, 3, 8, 2, 3], [9, 7, 3]),
        ([4, 5, 4, 6, 7, 4], [6, 7, 4]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([3, 8], [8, 8, 8]),
    ):
        drafter, last, out = NgramDrafter(1, 12, device), torch.tensor([len(text) - 2]), torch.zeros(1, 3).long()
        batch = Batch(positions=last, slots=last, page_table=last, kv_lens=last)
        drafter.absorb([text], [Span(0, 0, len(text) - 1)], batch, last)
        drafter.propose(Verdict(batch, last, torch.tensor([text[-1:]]), last), last + 1, out)
        assert out.tolist() == [drafts]


def test_stops_at_an_end_token_and_at_the_contexts_end(device, tmp_path):
    write_tiny(tmp_path, **FEW_TOKENS)
    model = load(tmp_path, device)
    [tokens] = continuations(model, PROMPTS[:1], 12, 1.0, seed=2, draft_tokens=3)
    model.max_context = 12
    assert continuations(model, PROMPTS[:2], 12, 1.0, seed=2, draft_tokens=3)[0] == tokens[:5]
    edit_json(tmp_path / "generation_config.json", eos_token_id=tokens[6])
    ended = continuations(load(tmp_path, device), PROMPTS[:1], 12, 1.0, seed=2, draft_tokens=3)
    assert ended == [tokens[: tokens.index(tokens[6])]]
    with pytest.raises(ValueError, match="draft_tokens is -1, expected 0 to 15"):
        continuations(model, PROMPTS[:1], draft_tokens=-1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    subprocess.run([sys.executable, Path(__file__).parents[1] / "scripts" / "train_mtp.py", folder], check=True)
    return folder


@pytest.mark.slow
def test_a_trained_prediction_layer_has_its_drafts_accepted(trained, capsys):
    def generate(drafts):
        options = ["--raw", "--device", "cpu", "--dtype", "fp32", "--max-new-tokens", "70", "--draft-tokens", drafts]
        assert cli.main(["generate", str(trained), "This License ", *options]) == 0
        return capsys.readouterr()

    plain, drafted = generate("0"), generate("1")
    assert plain.out == drafted.out == generate("3").out
    assert int(re.search(r"drafts from the prediction layer accepted \((\d+)%\)", drafted.err)[1]) >= 50
