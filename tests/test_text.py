"""Tokenizers as transformers reads them, and text as it streams."""

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

import wootz
from checkpoints import edit_json, write_tiny
from wootz.runner.text import TextStream


def write_byte_fallback(folder):
    """As Llama 2 and Mistral have: three words, and a token for each byte."""
    words = ["<end>", "\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("\u2581", "a")], byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    inner.decoder = decoders.Sequence(list(steps))
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>").save_pretrained(folder)
    return folder


def bytes_of(data):
    return [4 + byte for byte in data]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return wootz.load(write_tiny(tmp_path_factory.mktemp("tiny")), device="cpu").tokenizer


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    return wootz.load(write_byte_fallback(write_tiny(tmp_path_factory.mktemp("tiny"))), device="cpu").tokenizer


def streamed(tokenizer, prompt, tokens):
    stream = TextStream(tokenizer, tokenizer.encode(prompt))
    return [*map(stream.push, tokens), stream.finish()]


def test_incomplete_characters_are_held_back(byte_level):
    tokens = byte_level.encode("é €é")[:-1]
    assert streamed(byte_level, "日本語", tokens) == ["", "é", " ", "", "", "€", "", "\ufffd"]


@pytest.mark.parametrize("prompt", ["€한", "a", "a \ufffd", "\ufffd\ufffd"])
def test_new_text_does_not_depend_on_the_prompts_last_bytes(byte_level, byte_fallback, prompt):
    assert "".join(streamed(byte_fallback, prompt, bytes_of("é".encode()))) == "é"
    assert "".join(streamed(byte_fallback, prompt, byte_fallback.encode("a a"))) == " a a"
    assert "".join(streamed(byte_level, prompt, byte_level.encode(" é"))) == " é"


def test_a_stray_byte_spoils_only_itself(byte_fallback):
    tokens = [*bytes_of("€".encode() + b"\xff"), 3, 3, *bytes_of("é".encode())]
    assert "".join(streamed(byte_fallback, "한", tokens)) == "€\ufffd a aé"


@given(st.text("a é€\ufffd", min_size=1, max_size=4), st.lists(st.integers(0, 259), max_size=30))
def test_any_tokens_stream_as_they_decode(byte_level, byte_fallback, prompt, tokens):
    assert "".join(streamed(byte_level, prompt, tokens)) == byte_level.decode(tokens)
    words = [token % 8 if token % 3 else token for token in tokens]
    text = "".join(streamed(byte_fallback, prompt, words))
    assert sum(word in (2, 3) for word in words) <= text.count("a") <= len(words)


def test_other_files_beside_the_tokenizer_are_ignored(tmp_path, byte_level):
    (write_tiny(tmp_path) / "._tokenizer.json").write_bytes(b"\0\5\26\7\xff\xfe")
    (tmp_path / "old.model").mkdir()
    assert wootz.load(tmp_path, device="cpu").tokenizer.encode("Hé", chat=True) == byte_level.encode("Hé", chat=True)


@pytest.mark.parametrize("limit", [2, "4096", None])
def test_the_tokenizers_own_limit_has_no_effect(tmp_path, byte_level, limit):
    edit_json(write_tiny(tmp_path) / "tokenizer_config.json", model_max_length=limit)
    assert wootz.load(tmp_path, device="cpu").tokenizer.encode("Hello") == byte_level.encode("Hello")
