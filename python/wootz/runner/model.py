"""Prompts and conversations go in, and text comes out."""

import dataclasses
import itertools
import operator
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from wootz.checkpoint.weights import WeightReader
from wootz.layers.predictor import Predictor
from wootz.layers.transformer import Transformer
from wootz.ops.collective import all_reduce
from wootz.ranks.launch import START_S
from wootz.ranks.peers import Peers
from wootz.runner.generation import Generation
from wootz.runner.messages import Message
from wootz.runner.prompt_cache import PromptCache, common_length
from wootz.runner.request import Reply, Request
from wootz.runner.sampling import GenerationDefaults, Sampling
from wootz.runner.speculation import Speculation
from wootz.runner.text import Stop, TextStream, Tokenizer, has_tokenizer

MAX_REQUESTS = 256  # More prompts than this take turns.
MAX_DRAFTS = 15
MAX_LOGPROBS = 100
NEW_TOKENS, REPLY_TOKENS = 64, 2048  # Unless the caller or the checkpoint says. The latter is for `chat`.

AdapterChoice = str | Sequence[str | None] | None


@dataclasses.dataclass
class Drafts:
    """How draft tokens fared."""

    proposed: int = 0
    accepted: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / max(self.proposed, 1)


class Model:
    """What `load` returns.

    Attributes:
        adapters: The names of those that were loaded.
        drafts: Of the latest generation.
        progress: Whether a prompt that takes over a second shows a bar on stderr.
    """

    def __init__(
        self,
        network: Transformer,
        reader: Callable[[], WeightReader],
        folder: Path,
        max_context: int,
        defaults: GenerationDefaults,
        adapters: Sequence[str] = (),
        progress: bool = False,
    ) -> None:
        self.network, self._reader, self.folder, self.max_context = network, reader, folder, max_context
        self.config, self.device, self.dtype = network.config, network.device, network.dtype
        self.defaults, self.adapters, self.drafts, self.progress = defaults, tuple(adapters), Drafts(), progress

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder, self.config.original)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Those of the checkpoint's configs, and its tokenizer's."""
        own = self.tokenizer.end_token if has_tokenizer(self.folder) else None
        return self.defaults.end_tokens if own is None else self.defaults.end_tokens | {own}

    @cached_property
    def predictor(self) -> Predictor | None:
        """The checkpoint's layer for multi-token prediction, if it has one. It is read when first needed."""
        predictor = Predictor.read(self.network, self._reader()) if self.config.predictor else None
        meet(self.network.peers)
        return predictor

    def _checked(self, prompt: Sequence[int], room: int) -> list[int]:
        tokens = [operator.index(token) for token in prompt]
        if not tokens:
            raise ValueError("the prompt has no tokens")
        if len(tokens) + room > self.max_context:
            leaving = ", which must leave room for a new one" if room else ""
            raise ValueError(f"the prompt has {len(tokens):,} tokens and the context is {self.max_context:,}{leaving}")
        if outside := [token for token in tokens if not 0 <= token < self.config.vocabulary]:
            raise ValueError(f"the prompt has token {outside[0]}, expected 0 to {self.config.vocabulary - 1}")
        return tokens

    def _adapter_ids(self, adapter: AdapterChoice, prompts: int) -> list[int]:
        names = [adapter] * prompts if adapter is None or isinstance(adapter, str) else adapter
        if len(names) != prompts:
            raise ValueError(f"adapter has {len(names)} names, expected one, or one for each of the {prompts} prompts")
        if unknown := [name for name in names if name is not None and name not in self.adapters]:
            raise ValueError(f"adapter is {unknown[0]!r}, expected None or one that was loaded: {list(self.adapters)}")
        return [-1 if name is None else self.adapters.index(name) for name in names]

    def logits(self, token_ids: Sequence[int], *, adapter: str | None = None) -> Tensor:
        """float32 [tokens, vocabulary]."""
        tokens = self._checked(token_ids, room=0)
        state = Generation(self.network, [len(tokens)], 0, Sampling(), adapters=self._adapter_ids(adapter, 1))
        hidden, adapters = torch.cat([own for _, own in state.prefill([tokens])]), state.batch.adapters
        logits = self.network.logits(hidden, None if adapters is None else adapters.repeat(len(tokens)))
        self.network.wait()
        return logits

    def _not_finite(self, prompt: int) -> str:
        overflow = "its values overflow float16, in which case load it in bfloat16, or " * (self.dtype == torch.float16)
        return f"the logits of prompt {prompt} hold NaN or infinity: {overflow}the model's weights are damaged"

    def _random_seed(self) -> int:
        """The same on all ranks."""
        if not (peers := self.network.peers):
            return secrets.randbits(62)
        digits = torch.tensor([*secrets.token_bytes(7)], dtype=torch.float32, device=self.device)
        totals = all_reduce(digits, peers).nan_to_num().int() % 256
        return int.from_bytes(bytes(totals.tolist()), "little")

    def _serve(
        self,
        requests: Sequence[Request],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        seed: int | None = None,
        draft_tokens: int = 0,
        adapter: AdapterChoice = None,
    ) -> Iterator[tuple[int, int]]:
        """As `stream_tokens`. The caller may `stop` a request on the way."""
        adapters, end_tokens = self._adapter_ids(adapter, len(requests)), self.end_tokens
        if max_new_tokens is None:
            max_new_tokens = self.defaults.max_new_tokens or NEW_TOKENS
        if max_new_tokens < 0:
            raise ValueError(f"max_new_tokens is {max_new_tokens}, expected 0 or more")
        if not 0 <= draft_tokens <= MAX_DRAFTS:
            raise ValueError(f"draft_tokens is {draft_tokens}, expected 0 to {MAX_DRAFTS}")
        sampling = self.defaults.sampling(
            temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty, frequency_penalty=frequency_penalty,
            seed=self._random_seed() if seed is None else seed % 2**62,
        )  # fmt: skip
        self.drafts = Drafts()
        for index, own in enumerate(requests):
            own.index, own.adapter = index, adapters[index]
            own.left = min(max_new_tokens, self.max_context - own.prompt_length)
        # With LongRoPE, a text that outgrows its frequencies is read anew, as in transformers.
        while any(own.left for own in requests):
            for (left, _), run in itertools.groupby(requests, lambda own: (own.left > 0, self._short_room(own) > 0)):
                while left and (group := list(itertools.islice(run, MAX_REQUESTS))):
                    yield from self._continue(group, sampling, draft_tokens, end_tokens)

    def _short_room(self, request: Request) -> float:
        """The tokens that it can still get before its rope changes."""
        return self.config.rope_switch + 1 - len(request.tokens)

    def _start(self, group: list[Request], new_tokens: int, sampling: Sampling, drafts: int) -> Generation:
        """The requests are consecutive. One that has a cache or wants logprobs is alone."""
        first, ids = group[0], [own.adapter for own in group]
        sampling = dataclasses.replace(sampling, seed=sampling.seed + first.index, logprobs=first.alternatives)
        job = self.network, [len(own.tokens) for own in group], new_tokens, sampling
        state = Speculation(*job, drafts, self.predictor, ids) if drafts else Generation(*job, adapters=ids)
        state.prompt_lengths.copy_(torch.tensor([own.prompt_length for own in group], device="cpu"))
        if first.cache:
            kind = self.network, first.adapter, drafts, self._short_room(first) > 0
            first.cached = first.cache.resume(state, first.tokens, first.lasting, kind)
        return state

    def _continue(
        self, group: list[Request], sampling: Sampling, drafts: int, end_tokens: frozenset[int]
    ) -> Iterator[tuple[int, int]]:
        left = [int(min(own.left, room)) if (room := self._short_room(own)) > 0 else own.left for own in group]
        state = self._start(group, max(left), sampling, drafts)
        steps, unread = state.run([list(own.tokens) for own in group]), sum(state.lengths) - group[0].cached
        with tqdm(
            desc=f"Reading {unread:,} tokens", total=unread * len(self.config.layers), delay=1, leave=False,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}", miniters=1, disable=not self.progress,
        ) as bar:  # fmt: skip
            state.on_layer = bar.update
            first = next(steps)
        for step, runs in enumerate(itertools.chain([first], steps)):
            for place, (request, tokens) in enumerate(zip(group, runs, strict=True)):
                if step and left[place]:
                    self.drafts.proposed += drafts
                    self.drafts.accepted += len(tokens) - 1
                for token in tokens:
                    if not left[place]:
                        break
                    if token < 0:
                        raise RuntimeError(self._not_finite(request.index))
                    if token in end_tokens:
                        request.stop()
                    else:
                        request.add(token)
                        yield request.index, token
                    left[place] = min(left[place] - 1, request.left)
            if not any(left):
                break
        if state.logprobs:
            group[0].scores += state.logprobs.read(0, state.lengths[0], len(group[0].tokens))

    def _request(self, prompt: Sequence[int], **fields: Any) -> Request:
        return Request(self._checked(prompt, room=1), **fields)

    def stream_tokens(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **settings: Any,
    ) -> Iterator[tuple[int, int]]:
        """Gives (a prompt's index, its next token), until an end token, `max_new_tokens` or the context's end.

        A setting for sampling that is left out or None comes from the checkpoint's generation_config.json.

        Args:
            temperature, top_k, top_p, min_p: As for `wootz.sample`. Temperature 0 is greedy.
            repetition_penalty, presence_penalty, frequency_penalty: As for `wootz.penalize`.
            seed: Prompt i uses `seed + i`. By default it is random.
            draft_tokens: Each step also checks so many guesses: from the model's prediction layer, or else from
                n-grams of the text so far. That changes the speed, and not the tokens.
            adapter: The name of one of `load`'s for all the prompts, or a name or None for each.
        """
        return self._serve([self._request(prompt) for prompt in prompts], max_new_tokens, temperature, **settings)

    def _texts(
        self, requests: Sequence[Request], streams: Sequence[TextStream], *args: Any, **settings: Any
    ) -> Iterator[tuple[int, str]]:
        for index, token in self._serve(requests, *args, **settings):
            yield index, streams[index].push(token)
            if streams[index].stopped:
                requests[index].stop()
        yield from ((index, rest) for index, stream in enumerate(streams) if (rest := stream.finish()))

    def stream(
        self, prompts: str | Sequence[str], *args: Any, chat: bool = False, stop: Stop = None, **settings: Any
    ) -> Iterator[tuple[int, str]]:
        """As `generate`, but gives (a prompt's index, more of its text) as it comes."""
        encoded = [self.tokenizer.encode(p, chat=chat) for p in ([prompts] if isinstance(prompts, str) else prompts)]
        streams = [TextStream(self.tokenizer, tokens, stop) for tokens in encoded]
        return self._texts([self._request(tokens) for tokens in encoded], streams, *args, **settings)

    def generate(
        self,
        prompts: str | Sequence[str],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        chat: bool = False,
        stop: Stop = None,
        **settings: Any,
    ) -> list[str]:
        """The continuation of each prompt, with the `settings` of `stream_tokens`.

        Args:
            chat: Each prompt is a user's message in the model's chat template.
            stop: A string or several. The first to come ends the text, and is cut from it.
        """
        texts = [""] * (1 if isinstance(prompts, str) else len(prompts))
        for request, text in self.stream(prompts, max_new_tokens, temperature, chat=chat, stop=stop, **settings):
            texts[request] += text
        return texts

    def _reply(
        self, request: Request, stream: TextStream, on_text: Callable[[str], object] | None, *args: Any, **settings: Any
    ) -> Reply:
        most = min(MAX_LOGPROBS, self.config.vocabulary)
        if request.alternatives is not None and request.alternatives not in range(most + 1):
            raise ValueError(f"logprobs is {request.alternatives!r}, expected None, or 0 to {most} alternatives")
        if not isinstance(request.cache, PromptCache | None):
            raise ValueError(f"cache is {request.cache!r}, expected None or a wootz.PromptCache()")
        text = ""
        for _, piece in self._texts([request], [stream], *args, **settings):
            text += piece
            if on_text:
                on_text(piece)
        return request.reply(text, self.tokenizer)

    def complete(
        self,
        prompt: str,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        stop: Stop = None,
        logprobs: int | None = None,
        cache: PromptCache | None = None,
        on_text: Callable[[str], object] | None = None,
        **settings: Any,
    ) -> Reply:
        """The continuation of one prompt, with no chat template. The other arguments are as for `chat`."""
        tokens = self.tokenizer.encode(prompt)
        request = self._request(tokens, alternatives=logprobs, cache=cache, lasting=len(tokens))
        stream = TextStream(self.tokenizer, tokens, stop)
        return self._reply(request, stream, on_text, max_new_tokens, temperature, **settings)

    def chat(
        self,
        messages: Sequence[Message],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stop: Stop = None,
        logprobs: int | None = None,
        cache: PromptCache | None = None,
        on_text: Callable[[str], object] | None = None,
        **settings: Any,
    ) -> Reply:
        """The assistant's next message, with the `settings` of `stream_tokens`.

        Args:
            messages: The conversation so far, as in [{"role": "user", "content": "Hello"}].
            max_new_tokens: By default the checkpoint's, or else 2,048.
            tools: JSON schemas, or functions with type hints and docstrings. The reply's text has any call as the model
                wrote it, special tokens included.
            chat_template_kwargs: For transformers' `apply_chat_template`, as in {"enable_thinking": False}.
            stop: A string or several. The first to come ends the text, and is cut from it.
            logprobs: Report each new token's log probability, and those of so many of the likeliest tokens.
            cache: Pass the same one with each turn, so that only what is new has to be read.
            on_text: Is called after each token with the text that it adds, and then with any that was held back.
        """
        options = {"tools": tools or None, **(chat_template_kwargs or {})}
        tokens = self.tokenizer.encode_chat(messages, **options)
        request = self._request(tokens, alternatives=logprobs, cache=cache)
        if cache:  # What opens the reply need not be there when it comes back as a message.
            said = self.tokenizer.encode_chat(messages, **options | {"add_generation_prompt": False})
            request.lasting = common_length(tokens, said)
        before = tokens if options.get("continue_final_message") else []
        stream = TextStream(self.tokenizer, before, stop, special=bool(tools))
        if max_new_tokens is None:
            max_new_tokens = self.defaults.max_new_tokens or REPLY_TOKENS
        return self._reply(request, stream, on_text, max_new_tokens, temperature, **settings)


def meet(peers: Peers | None) -> None:
    """After reading weights, which takes some ranks longer than an all-reduce would wait."""
    if peers and peers.group:
        peers.group.meet(START_S)
