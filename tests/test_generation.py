"""The settings of a generation, from the caller and from generation_config.json."""

import functools
import shutil

import pytest
import torch

import wootz
from checkpoints import edit_json, edit_tensors, reference, write_tiny
from wootz import cli
from wootz.check import oracles

pytestmark = pytest.mark.graphs

PROMPTS = [[1, 2, 3, 1, 2, 3, 1], [5], [(7 * i * i + 3) % 20 for i in range(50)]]
SAMPLED = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.1}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"), vocab_size=20, eos_token_id=None)


@pytest.fixture
def asking(tiny, tmp_path):
    """Gives the model with these settings in its file."""

    def load(**settings):
        edit_json(shutil.copytree(tiny, tmp_path, dirs_exist_ok=True) / "generation_config.json", **settings)
        return wootz.load(tmp_path, device="cpu")

    return load


def continuations(model, count=20, **settings):
    new = [[] for _ in PROMPTS]
    for request, token in model.stream_tokens(PROMPTS, count, **{"seed": 3} | settings):
        new[request].append(token)
    return new


@pytest.mark.parametrize("name", [*SAMPLED, *PENALTIES])
def test_each_setting_comes_from_the_file_unless_it_is_given(asking, name):
    value = (SAMPLED | PENALTIES)[name]
    plain = functools.partial(continuations, asking(), temperature=1.0)
    expected, neutral = plain(**{name: value}), plain()
    model = asking(do_sample=True, **{name: value})
    assert continuations(model) == expected != neutral
    off = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}.get(name, 0)
    assert continuations(model, **{name: off}) == neutral


def test_what_is_greedy(asking):
    greedy = continuations(asking())
    assert continuations(asking(), top_k=0, top_p=1.0) == continuations(asking(do_sample=False, **SAMPLED)) == greedy
    model = asking(do_sample=True, **SAMPLED)
    assert continuations(model, temperature=0) == greedy != continuations(model)


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_a_filter_alone_samples(asking, name):
    model, given = asking(), {name: SAMPLED[name]}
    assert continuations(model, **given) == continuations(model, temperature=1.0, **given) != continuations(model)


def test_a_repetition_penalty_gives_transformers_tokens(asking):
    plain, model = continuations(asking()), asking(repetition_penalty=1.5)
    oracle = reference(model.folder)
    expected = [oracle.generate(torch.tensor([own]), max_new_tokens=20)[0, len(own) :].tolist() for own in PROMPTS]
    assert continuations(model) == continuations(model, temperature=0) == expected != plain


@pytest.mark.parametrize("drafts", [0, 3])
def test_penalties_see_each_token_so_far(device, tiny, drafts):
    model = wootz.load(tiny, device=device, batch_invariant=True)
    for prompt, new in zip(PROMPTS, continuations(model, 60, draft_tokens=drafts, **PENALTIES), strict=True):
        rows, tokens = model.logits(prompt + new)[len(prompt) - 1 : -1], torch.tensor(new)
        for i, row in enumerate(rows):
            assert oracles.penalized(row, torch.tensor(prompt), tokens[:i], *PENALTIES.values()).argmax() == new[i]
    assert not drafts or 0 < model.drafts.accepted < model.drafts.proposed


def test_without_the_file_the_config_has_the_settings(asking):
    expected = continuations(model := asking(do_sample=True, temperature=1.5))
    (model.folder / "generation_config.json").unlink()
    edit_json(model.folder / "config.json", do_sample=True, temperature=1.5)
    assert continuations(wootz.load(model.folder, device="cpu")) == expected


def test_the_file_may_say_how_many_tokens(asking):
    assert [len(continuations(model, None)[0]) for model in (asking(), asking(max_new_tokens=70))] == [64, 70]


@pytest.mark.parametrize("settings", [{"no_repeat_ngram_size": 2}, {"suppress_tokens": [3]}, {"num_beams": 4}], ids=str)
def test_a_setting_that_is_not_supported_is_named(asking, caplog, settings):
    greedy, model, [name] = continuations(asking()), asking(**settings), settings
    with pytest.raises(ValueError, match=f"generation_config.json sets {name}, which Wootz does not support"):
        continuations(model)
    assert continuations(model, temperature=0) == greedy and name in caplog.text


def test_settings_that_change_nothing_are_no_obstacle(asking):
    neutral = {"num_beams": 1, "typical_p": 1.0, "suppress_tokens": [], "max_length": 4096, "chat_format": "chatml"}
    assert continuations(asking()) == continuations(asking(**neutral, output_scores=True, top_p=7))


def test_a_bad_value_in_the_file_is_named(asking):
    with pytest.raises(ValueError, match=r"generation_config\.json: temperature is 'hot', expected 0 or more"):
        continuations(asking(do_sample=True, temperature="hot"))


def test_the_command_takes_the_file_and_its_flags(tmp_path, capsys):
    def run(*flags):
        assert cli.main(["generate", str(tmp_path), "Hi", "--raw", "--device", "cpu", "--seed", "3", *flags]) == 0
        return capsys.readouterr().out[:-1]

    model, settings = wootz.load(write_tiny(tmp_path), device="cpu"), SAMPLED | PENALTIES
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    [expected] = model.generate("Hi", 9, seed=3, **settings)
    assert run("--max-new-tokens=9", *flags) == expected != model.generate("Hi", 9)[0]
    edit_json(tmp_path / "generation_config.json", do_sample=True, max_new_tokens=9, **settings)
    assert run() == expected


def test_the_tokenizers_end_token_ends_the_text_too(tmp_path):
    def tokens():
        return [token for _, token in wootz.load(tmp_path, device="cpu").stream_tokens(PROMPTS[:1], 10)]

    write_tiny(tmp_path)
    before, tokenizer = tokens(), wootz.load(tmp_path, device="cpu").tokenizer._inner
    edit_json(tmp_path / "tokenizer_config.json", eos_token=tokenizer.convert_ids_to_tokens(before[4]))
    assert tokens() == before[: before.index(before[4])]


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0}, {"draft_tokens": 2, **PENALTIES}], ids=len)
def test_an_overflow_of_float16_is_refused(device, tmp_path, settings):
    def enlarge(tensors):
        for role in ("gate", "up"):
            tensors[f"model.layers.0.mlp.{role}_proj.weight"] *= 1000

    edit_tensors(write_tiny(tmp_path), enlarge)
    assert wootz.load(tmp_path, device=device, dtype="bfloat16").generate("Hi", 4, **settings)
    with pytest.raises(RuntimeError, match=r"logits of prompt 0 hold NaN.*load it in bfloat16"):
        wootz.load(tmp_path, device=device, dtype="float16").generate("Hi", 4, **settings)
