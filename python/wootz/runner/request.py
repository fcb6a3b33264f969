"""One prompt on its way through a model, and the reply that comes of it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from wootz.runner.logprobs import Scores
from wootz.runner.prompt_cache import PromptCache
from wootz.runner.text import Tokenizer


class Logprob(NamedTuple):
    """A token's log probability as the model gives it, before the temperature, filters and penalties."""

    token: int
    text: str
    logprob: float
    top: tuple["Logprob", ...] = ()  # The likeliest tokens in its place, from the first down.


@dataclass(frozen=True)
class Reply:
    """What `Model.chat` and `Model.complete` return.

    Attributes:
        finish_reason: "stop" after an end token or a stop string. "length" at `max_new_tokens` or the context's end.
        cached_tokens: Those of the prompt that came from a `PromptCache`.
        tokens: The new ones. They include those of a stop string, but no end token.
        logprobs: One for each of `tokens`, if they were asked for.
    """

    text: str
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    tokens: list[int] = field(repr=False)
    logprobs: list[Logprob] | None = field(repr=False)

    @property
    def message(self) -> dict[str, str]:
        """To append to the conversation."""
        return {"role": "assistant", "content": self.text}


@dataclass
class Request:
    tokens: list[int]  # The prompt, and then the new ones.
    alternatives: int | None = None  # For each token's logprobs, if it wants those.
    cache: PromptCache | None = None
    lasting: int = 0  # How many of its tokens the next prompt is expected to start with.
    index: int = 0
    adapter: int = -1
    left: int = 0  # The most that it is still to get.
    cached: int = 0
    stopped: bool = False
    scores: list[Scores] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.left -= 1

    def stop(self) -> None:
        self.left, self.stopped = 0, True

    def reply(self, text: str, tokenizer: Tokenizer) -> Reply:
        def logprob(scores: Scores) -> Logprob:
            drawn, *top = (Logprob(token, tokenizer.decode([token], special=True), own) for token, own in scores)
            return drawn._replace(top=tuple(top))

        new = self.tokens[self.prompt_length :]
        logprobs = None if self.alternatives is None else [logprob(own) for own in self.scores]
        return Reply(
            text, "stop" if self.stopped else "length", self.prompt_length, self.cached, len(new), new, logprobs
        )
