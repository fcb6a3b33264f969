"""Between text and tokens."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from wootz.checkpoint.files import CheckpointError, one_line

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja",
)  # fmt: skip


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


class Tokenizer:
    def __init__(self, folder: Path, config: Any) -> None:
        """`config` is transformers' own, which chooses the tokenizer's class."""
        if not has_tokenizer(folder):  # transformers would make one that knows no words.
            raise CheckpointError(f"{folder} has no tokenizer.json")
        try:
            self._inner = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, mistral_format=False, model_max_length=sys.maxsize
            )
            self.backend = self._inner.backend_tokenizer
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise CheckpointError(f"the tokenizer in {folder} cannot be read: {one_line(error)}") from error
        self.end_token: int | None = self._inner.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self._inner.chat_template)

    def _as_message(self, prompt: str) -> str:
        if not self.has_chat_template:
            raise ValueError("the model has no chat template")
        try:
            messages = [{"role": "user", "content": prompt}]
            text: str = self._inner.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template failed: {one_line(error)}") from error
        return text.removeprefix("\ufeff")  # The template's file may begin with a byte-order mark.

    def encode(self, prompt: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the prompt becomes a user's message in the model's template."""
        if not isinstance(prompt, str):
            raise ValueError(f"the prompt is a {type(prompt).__name__}, expected text")
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid UTF-8, at character {error.start + 1}") from None
        text = self._as_message(prompt) if chat else prompt
        return list(self._inner.encode(text, add_special_tokens=not chat))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=True))


class TextStream:
    """A `DecodeStream` that also gives out the bytes that never become a character, as U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._held = tokenizer, list[int]()
        context = list(prompt)
        while tokenizer.decode(context).endswith("\ufffd"):  # The stream would hold that back, and repeat it all.
            context.pop()
        self._stream = DecodeStream(context, skip_special_tokens=True)

    def push(self, token: int) -> str:
        """The new text, which is empty while a character is incomplete."""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # A stray byte has spoilt the run of bytes before it, whose text is out already.
            self._stream = DecodeStream([token], skip_special_tokens=True)
            return self.finish()
        if text:
            self._held.clear()
        return text or ""

    def finish(self) -> str:
        text, self._held = self._tokenizer.decode(self._held), []
        return text
