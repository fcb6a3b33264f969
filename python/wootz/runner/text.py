"""Between text and tokens."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from wootz.checkpoint.files import CheckpointError, one_line
from wootz.runner.messages import ROLES, Message, as_text, check_text

Stop = str | Sequence[str] | None

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja",
)  # fmt: skip
_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template")  # These work with any template.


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
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[str, int] = {own.content: token for token, own in added.items() if own.special}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._inner.chat_template)

    def _check_known(self, messages: Sequence[Message], options: dict[str, Any]) -> None:
        """A template passes over the roles and options that it does not name."""
        words = set(
            re.findall(r"\w+", self._inner.get_chat_template(options.get("chat_template"), options.get("tools")))
        )
        if odd := [own["role"] for own in messages if own["role"] not in {*ROLES, *words}]:
            raise ValueError(f"a message has the role {odd[0]!r}, expected one of {', '.join(ROLES)}")
        if odd := [name for name, value in options.items() if value is not None and name not in {*_OPTIONS, *words}]:
            raise ValueError(f"the model's chat template makes no use of {odd[0]}: leave it out")

    def encode_chat(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """`options` are for `apply_chat_template`. By default the tokens end with what opens the assistant's reply."""
        messages = as_text(messages)
        if not (self.has_chat_template or options.get("chat_template")):
            raise ValueError("the model has no chat template, so it can only continue a prompt")
        self._check_known(messages, options)
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        try:
            text: str = self._inner.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template failed: {one_line(error)}") from error
        # The template's file may begin with a byte-order mark.
        return list(self._inner.encode(text.removeprefix("\ufeff"), add_special_tokens=False))

    def encode(self, prompt: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the prompt becomes a user's message in the model's template."""
        check_text(prompt, "the prompt")
        return self.encode_chat([{"role": "user", "content": prompt}]) if chat else list(self._inner.encode(prompt))

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=not special))


class _Characters:
    """A `DecodeStream` that also gives out the bytes that never become a character, as U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], special: bool) -> None:
        self._tokenizer, self._special, self._held = tokenizer, special, list[int]()
        context = list(prompt)
        while tokenizer.decode(context).endswith("\ufffd"):  # The stream would hold that back, and repeat it all.
            context.pop()
        self._stream = DecodeStream(context, skip_special_tokens=not special)

    def push(self, token: int) -> str:
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token)
        except Exception:  # A stray byte has spoilt the run of bytes before it, whose text is out already.
            self._stream = DecodeStream([token], skip_special_tokens=not self._special)
            return self.finish()
        if text:
            self._held.clear()
        return text or ""

    def finish(self) -> str:
        text, self._held = self._tokenizer.decode(self._held, self._special), []
        return text


class TextStream:
    """The text of the tokens that follow a prompt, up to a stop string. With `special` it shows special tokens."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Stop = None, special: bool = False) -> None:
        self._stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
        if not (isinstance(self._stops, Sequence) and all(isinstance(own, str) and own for own in self._stops)):
            raise ValueError(f"stop is {stop!r}, expected a string that is not empty, or a list of such")
        self._stop_tokens = {tokenizer.special_tokens.get(own) for own in self._stops}  # These may have no text.
        self._characters, self._held, self.stopped = _Characters(tokenizer, prompt, special), "", False

    def _release(self, text: str, last: bool) -> str:
        text = self._held + text
        if found := [text.index(own) for own in self._stops if own in text]:
            self.stopped = True
            return text[: min(found)]
        begun = (size for own in self._stops for size in range(1, len(own)) if text.endswith(own[:size]))
        end = len(text) - (0 if last else max(begun, default=0))
        self._held = text[end:]
        return text[:end]

    def push(self, token: int) -> str:
        """The new text, less an incomplete character and what may be the start of a stop string."""
        if token not in self._stop_tokens:
            return self._release(self._characters.push(token), last=False)
        text, self.stopped = self.finish(), True
        return text

    def finish(self) -> str:
        """What was held back."""
        return "" if self.stopped else self._release(self._characters.finish(), last=True)
