"""Conversations, stop strings and logprobs against transformers, and the commands that take them."""

import fcntl
import io
import os
import pty
import pydoc
import struct
import sys
import termios
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import wootz
from checkpoints import DEEPSEEK, edit_json, reference, tiny_by_kind, write_predicting, write_tiny
from families import CONFIGS
from wootz import cli
from wootz.runner import generation
from wootz.runner import model as runner
from wootz.runner.text import TextStream

pytestmark = pytest.mark.graphs

# As a reasoning model's, it opens a reply with words that it leaves out of the history.
TEMPLATE = (
    "{% for tool in tools or [] %}<{{ tool.function.name }}>{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if think is not false %}hmm {% endif %}{% endif %}"
)
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
LETTERS = {"vocab_size": 70, "eos_token_id": None}  # Few enough to guess, and each is a whole character.
KINDS = {
    "llama": {},
    "window": CONFIGS["gemma4_text, shared"],
    "state": CONFIGS["qwen3_5_text"],
    "mla": DEEPSEEK,
    "longrope": {"rope_parameters": LONG_ROPE | {"factor": 4.0, "original_max_position_embeddings": 128}},
}


def user(content):
    return {"role": "user", "content": content}


MESSAGES = [{"role": "system", "content": "Be brief."}, user("Hé?")]


def with_template(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder_of = tiny_by_kind(tmp_path_factory, KINDS.get)
    return lambda kind: with_template(folder_of(kind))


@pytest.fixture(scope="module")
def model(written):
    return wootz.load(written("llama"), device="cpu")


def prompt_of(model, messages, **options):
    options.setdefault("add_generation_prompt", True)
    return transformers.AutoTokenizer.from_pretrained(model.folder).apply_chat_template(messages, **options).input_ids


def assert_scores_match(reply, oracle, prompt):
    """Token by token, which is how LongRoPE changes its frequencies."""
    assert reply.prompt_tokens == len(prompt) and [own.token for own in reply.logprobs] == reply.tokens != []
    for index, own in enumerate(reply.logprobs):
        expected = oracle(torch.tensor([prompt + reply.tokens[:index]])).logits[0, -1].log_softmax(0)
        assert own.logprob == pytest.approx(float(expected[own.token]), abs=1e-4)
        assert [top.token for top in own.top] == expected.topk(len(own.top)).indices.tolist()
        assert [top.logprob for top in own.top] == pytest.approx(expected.topk(len(own.top)).values.tolist(), abs=1e-4)


def weather(city: str):
    """Looks up the weather.

    Args:
        city: Where.
    """


CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "weather", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("messages", "tools", "options"),
    [
        (MESSAGES, None, {}),
        (MESSAGES, None, {"think": False}),
        ([*MESSAGES, CALL, {"role": "tool", "content": "Rain"}], [weather], {}),
        ([*MESSAGES, {"role": "assistant", "content": "Well"}], None, {"continue_final_message": True}),
    ],
)
def test_a_reply_is_transformers(model, messages, tools, options):
    opens = "continue_final_message" not in options
    prompt = prompt_of(model, messages, tools=tools, add_generation_prompt=opens, **options)
    new = reference(model.folder).generate(torch.tensor([prompt]), max_new_tokens=12)[0, len(prompt) :].tolist()
    reply = model.chat(messages, 12, tools=tools, chat_template_kwargs=options)
    text = transformers.AutoTokenizer.from_pretrained(model.folder).decode(new)
    assert reply == wootz.Reply(text, "length", len(prompt), 0, 12, new, None)


def test_content_may_come_in_parts(model):
    parts = [{"type": "text", "text": own} for own in "Hé"]
    assert model.chat([user(parts)], 5) == model.chat([user("Hé")], 5)


def test_why_a_reply_ends(tmp_path):
    def reply(**options):
        return wootz.load(tmp_path, device="cpu", **options).chat(MESSAGES, 9)

    write_tiny(tmp_path)
    whole = reply()
    cut = reply(max_context=whole.prompt_tokens + 3)
    assert (cut.finish_reason, cut.tokens) == ("length", whole.tokens[:3])
    edit_json(tmp_path / "generation_config.json", eos_token_id=whole.tokens[8])
    assert (reply().finish_reason, reply().tokens) == ("stop", whole.tokens[: whole.tokens.index(whole.tokens[8])])


@pytest.mark.parametrize("settings", [{}, {"temperature": 2.0, "repetition_penalty": 1.5, "draft_tokens": 3}], ids=len)
def test_logprobs_are_the_models_own(model, settings):
    reply = model.chat(MESSAGES, 12, logprobs=3, seed=1, **settings)
    assert_scores_match(reply, reference(model.folder), prompt_of(model, MESSAGES))
    assert reply.tokens == model.chat(MESSAGES, 12, seed=1, **settings).tokens
    assert {len(own.top) for own in reply.logprobs} == {3}


def test_logprobs_are_those_of_accepted_drafts(device, tmp_path):
    model = wootz.load(write_tiny(tmp_path, **LETTERS), device=device, dtype="bfloat16", batch_invariant=True)
    plain, drafted = (model.complete("ABAB", 60, logprobs=0, draft_tokens=drafts) for drafts in (0, 3))
    assert plain == drafted and 0 < model.drafts.accepted < model.drafts.proposed
    expected = model.logits(model.tokenizer.encode("ABAB") + plain.tokens)[3:-1].log_softmax(1)[range(60), plain.tokens]
    assert [own.logprob for own in plain.logprobs] == pytest.approx(expected.tolist(), abs=1e-5)


@given(st.text("abé€", max_size=12), st.lists(st.text("abé€", min_size=1, max_size=3), max_size=3))
def test_no_part_of_a_stop_string_is_streamed(model, text, stops):
    """Each byte is a token."""
    stream, got = TextStream(model.tokenizer, [], stops), ""
    for token in model.tokenizer.encode(text):
        got += "" if stream.stopped else stream.push(token)
    ends = sorted((text.index(own) + len(own), text.index(own)) for own in stops if own in text)
    assert got + stream.finish() == (text[: ends[0][1]] if ends else text) and stream.stopped == bool(ends)


def test_a_stop_string_may_lie_within_a_token_or_be_a_special_one(model):
    words, end = [257, 258, 259], 256

    def streamed(tokens, *args, **options):
        stream = TextStream(model.tokenizer, [], *args, **options)
        return [*map(stream.push, tokens), stream.finish()]

    assert streamed(words, ["59", "w259", "7 x"]) == [" w25", "7 w258", " ", ""]
    assert streamed([257, end], ["<end>", "7!"]) == [" w25", "7", ""]
    assert streamed([end], special=True) == ["<end>", ""] and streamed([end]) == ["", ""]


@pytest.mark.parametrize("drafts", [0, 3])
def test_each_prompt_stops_by_itself(model, drafts):
    prompts = ["one", "two", "three"]
    whole = model.generate(prompts, 30)
    stops = [whole[0][5:8], whole[1][10:12]]
    expected = [text[: min((text.index(own) for own in stops if own in text), default=None)] for text in whole]
    assert model.generate(prompts, 30, stop=stops, draft_tokens=drafts) == expected and expected[2] == whole[2]

    pieces = []
    reply = model.complete("one", 30, stop=stops[0], on_text=pieces.append, logprobs=0, draft_tokens=drafts)
    assert ("".join(pieces), reply.text, reply.finish_reason) == (expected[0], expected[0], "stop")
    assert len(reply.logprobs) == reply.completion_tokens < 30


def converse(model, check, **settings):
    """With turns that go on, repeat and rewrite. Gives the tokens that were reused in each."""
    cache, messages, cached = wootz.PromptCache(), [MESSAGES[0]], []

    def turn(messages):
        reply = model.chat(messages, 4, cache=cache, logprobs=2, **settings)
        check(reply, messages)
        cached.append(reply.cached_tokens)
        return reply.message

    for question in ("x" * 60, "Why?", "The quick brown fox " * 4):
        messages += [user(question)]
        messages += [turn(messages)]
    turn(messages[:-1])
    turn([*messages[:-2], user("The quick brown dog")])
    turn([user("Hi")])
    return cached


@pytest.mark.parametrize("kind", KINDS)
def test_a_kept_cache_gives_transformers_logprobs(written, kind, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 24)
    model, oracle = wootz.load(written(kind), device="cpu"), reference(written(kind))
    cached = converse(model, lambda reply, messages: assert_scores_match(reply, oracle, prompt_of(model, messages)))
    assert cached[0] == cached[5] == 0 and cached[3] > 200
    assert cached[1] == 0 if kind == "longrope" else 80 < cached[1] < cached[2] < cached[3]
    assert cached[4] == 0 if kind in ("window", "state") else cached[2] < cached[4] < cached[3]


@pytest.mark.parametrize(
    ("kind", "kv_cache", "drafts"),
    [("llama", "fp8", 0), ("window", "fp8", 2), ("state", "auto", 0), ("state", "auto", 2), ("mla", "auto", 2)],
)
def test_a_kept_cache_gives_a_fresh_runs_bits(device, written, tmp_path, kind, kv_cache, drafts, monkeypatch):
    def check(reply, messages):
        counts = model.drafts
        assert reply.logprobs == model.chat(messages, 4, logprobs=2, **settings).logprobs and counts == model.drafts

    monkeypatch.setattr(generation, "PREFILL_TOKENS", 24)
    monkeypatch.setattr(torch, "empty", partial(poisoned, torch.empty))
    folder = with_template(write_predicting(tmp_path)) if kind == "mla" else written(kind)
    model = wootz.load(folder, device=device, dtype="bfloat16", kv_cache=kv_cache, batch_invariant=True)
    assert all(converse(model, check, **(settings := {"draft_tokens": drafts, "presence_penalty": 0.5}))[1:4])


def poisoned(empty, *args, **options):
    tensor = empty(*args, **options)
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor


@pytest.mark.parametrize("drafts", [0, 3])
def test_a_reply_is_not_read_again(tmp_path, drafts):
    model = wootz.load(write_tiny(tmp_path, "mistral", sliding_window=40, **LETTERS), device="cpu")
    complete = partial(model.complete, cache=wootz.PromptCache(), draft_tokens=drafts)
    second = complete(prompt := f"ABAB{complete('ABAB', 40).text}!", 4, logprobs=1)
    assert (second.prompt_tokens, second.cached_tokens) == (45, 43)
    assert_scores_match(second, reference(tmp_path), model.tokenizer.encode(prompt))


def test_going_back_to_keys_that_a_resumed_window_never_had(tmp_path):
    model, cache = wootz.load(write_tiny(tmp_path, "mistral", sliding_window=20), device="cpu"), wootz.PromptCache()
    for prompt in ("a" * 40, "a" * 41, "aaaab"):
        reply = model.complete(prompt, 2, cache=cache, logprobs=1)
        assert_scores_match(reply, reference(tmp_path), model.tokenizer.encode(prompt))


def test_a_cache_serves_only_the_model_and_drafts_that_filled_it(model, written):
    cache, other = wootz.PromptCache(), wootz.load(written("state"), device="cpu")
    turns = (model, 0), (other, 0), (other, 2), (other, 2)
    reused = [own.chat(MESSAGES, 2, cache=cache, draft_tokens=drafts).cached_tokens > 0 for own, drafts in turns]
    assert reused == [False, False, False, True]


def test_a_cache_outlasts_an_interruption(written, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, cache = wootz.load(written("state"), device="cpu"), wootz.PromptCache()
    later = [*MESSAGES, {"role": "assistant", "content": "Yes"}, user("And?")]
    with pytest.raises(KeyboardInterrupt):
        model.chat(MESSAGES, 5, cache=cache, on_text=interrupt)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner.tqdm, "update", interrupt)
        model.chat(later, 5, cache=cache)
    reply = model.chat(later, 3, cache=cache, logprobs=1)
    assert_scores_match(reply, reference(model.folder), prompt_of(model, later))
    assert reply.cached_tokens == len(prompt_of(model, MESSAGES, add_generation_prompt=False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"messages": "Hi"}, "messages is 'Hi', expected a list such as"),
        ({"messages": []}, r"messages is \[\], expected a list"),
        ({"messages": [user("a"), "b"]}, "message 1 is 'b', expected a role and a content"),
        ({"messages": [{"role": "user"}]}, "the content of message 0 is a NoneType"),
        ({"messages": [{"role": "User", "content": "a"}]}, "the role 'User', expected one of system, user"),
        ({"messages": [user([{"type": "image", "url": "a.png"}])]}, "has a part that is not text"),
        ({"messages": [user("x" * 600)]}, "the context is 512"),
        ({"chat_template_kwargs": {"thonk": False}}, "chat template makes no use of thonk"),
        ({"tools": [weather], "chat_template_kwargs": {"chat_template": "a"}}, "makes no use of tools"),
        ({"tools": ["weather"]}, "chat template failed"),
        ({"stop": ["a", ""]}, "expected a string that is not empty"),
        ({"stop": 3}, "stop is 3"),
        ({"logprobs": -1}, "logprobs is -1, expected None, or 0 to 100"),
        ({"cache": True}, "cache is True, expected None or a wootz.PromptCache"),
    ],
)
def test_bad_arguments_are_named(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.chat(**{"messages": MESSAGES} | arguments)


@pytest.fixture
def command(model, monkeypatch, capsys):
    def run(name, *flags, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "ascii", newline="\n"))
        capsys.readouterr()
        assert cli.main([name, str(model.folder), "--device", "cpu", "--max-new-tokens", "6", *flags]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("stdin", ["Hé\nyou", "Hé\nyou\n", "\ufeffHé\r\nyou\r\n"], ids=ascii)
def test_generate_reads_stdin(model, command, stdin):
    out, err = command("generate", "--raw", stdin=stdin.encode())
    assert out == model.generate("Hé\nyou", 6)[0] + "\n" == command("generate", "--raw", "Hé\nyou").out
    assert err.startswith("7 prompt tokens and 6 new") and err.endswith("cut off by --max-new-tokens\n")


def test_generate_takes_a_system_prompt_options_and_stop_strings(model, command):
    text = model.chat(MESSAGES, 6, chat_template_kwargs={"think": False}).text
    flags = "--system", "Be brief.", "--chat-template-kwargs", '{"think": false}', "--stop", text[-1], "--stop", "never"
    assert command("generate", "-", *flags, stdin="Hé?".encode()).out == text[: text.index(text[-1])] + "\n"


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        (["generate"], b"\n", "there is no prompt"),
        (["generate"], "Hi".encode("utf-16"), "the prompt is not valid UTF-8"),
        (["generate", "Hi", "--raw", "--system", "a"], b"", "which --raw turns off"),
        (["chat"], b"caf\xe9\n", "not valid UTF-8, at character 4"),
        (["chat", "--top-p", "2"], b"", "top_p is 2"),
        (["chat"], b"x" * 600, "the context is 512"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_a_commands_bad_input_is_named(command, words, stdin, message):
    out, err = command(*words, stdin=stdin, status=1)
    assert not out and message in err and err.count("\n") == 1


def test_chat_takes_a_message_from_each_line(model, command):
    first = model.chat(MESSAGES, 6)
    second = model.chat([*MESSAGES, first.message, user("More")], 6)
    stdin = "\ufeffHé?\r\n\r\nMore\r\n/clear\r\nHé?\r\n/exit\r\nUnread\r\n".encode()
    out, err = command("chat", "--system", "Be brief.", stdin=stdin)
    assert out == f"{first.text}\n{second.text}\n{first.text}\n"
    assert ["cached" in line for line in err.splitlines()] == [False, True, True]


@pytest.fixture
def terminal():
    """Both of its ends."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with os.fdopen(ours, "r+b", 0) as screen, os.fdopen(theirs, "w") as stream:
        yield screen, stream


def test_progress_shows_only_in_a_terminal(model, terminal, monkeypatch, capsys):
    def run():
        wootz.load(model.folder, device="cpu").generate("x" * 40, 1)

    screen, stream = terminal
    bar = runner.tqdm
    monkeypatch.setattr(runner, "tqdm", lambda **options: bar(**options | {"delay": 0, "mininterval": 0}))
    capsys.readouterr()
    run()
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", stream)
    run()
    print("end", file=stream, flush=True)
    shown = screen.readline().decode()
    assert all(own in shown for own in ("Loading", "Reading 40 tokens:  50%", "Reading 40 tokens: 100%"))


def test_help_shows_how_to_run_a_model():
    text = pydoc.render_doc(wootz, renderer=pydoc.plaintext)
    assert "load(name_or_folder" in text and "patch(model" in text
