"""The messages of a conversation, as users give them."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

ROLES = ("system", "user", "assistant", "tool")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise ValueError(f"{what} is a {type(text).__name__}, expected text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} is not valid UTF-8, at character {error.start + 1}") from None


def _joined(parts: Sequence[Any], what: str) -> str:
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError(f'{what} has a part that is not text, expected only {{"type": "text", "text": ...}}')
    return "".join(part["text"] for part in parts)


def _plain(message: object, index: int) -> Message:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise ValueError(f"message {index} is {message!r:.80}, expected a role and a content, as in {_EXAMPLE}")
    content, what = message.get("content"), f"the content of message {index}"
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        content = _joined(content, what)
    check_text(content, what)
    return {**message, "content": content}


def as_text(messages: Sequence[Message]) -> list[Message]:
    """With one string as each one's content, which all templates take."""
    if not (isinstance(messages, list | tuple) and messages):
        raise ValueError(f"messages is {messages!r:.80}, expected a list such as [{_EXAMPLE}]")
    return [_plain(message, index) for index, message in enumerate(messages)]
