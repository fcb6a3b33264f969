"""A checkpoint goes in, and text comes out."""

import dataclasses
import itertools
import logging
import math
import operator
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wootz.checkpoint.adapter_config import CONFIG as ADAPTER_CONFIG
from wootz.checkpoint.adapters import Adapter, Adapters
from wootz.checkpoint.config import read_quantization
from wootz.checkpoint.files import Repository, Source
from wootz.checkpoint.split import Split
from wootz.checkpoint.tensors import SafetensorsFolder
from wootz.checkpoint.weights import WeightReader
from wootz.formats import BY_NAME
from wootz.formats.lossless import LOSSLESS
from wootz.formats.schemes import ACTIVATIONS, check_cache_scheme, read_scheme
from wootz.layers.predictor import Predictor
from wootz.layers.transformer import ModelConfig, Transformer
from wootz.models import read_config
from wootz.ops.collective import all_reduce
from wootz.ops.packing import lossless_gains_from
from wootz.ranks.launch import START_S
from wootz.ranks.peers import Peers
from wootz.record import suggest_check
from wootz.runner.generation import Generation
from wootz.runner.sampling import GenerationDefaults, Sampling
from wootz.runner.speculation import Speculation
from wootz.runner.text import TOKENIZER_FILES, TextStream, Tokenizer, has_tokenizer
from wootz.runtime import DeviceLike, resolve_device

KV_CACHES = ("auto", "fp8")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

MAX_REQUESTS = 256  # More prompts than this take turns.
MAX_DRAFTS = 15
NEW_TOKENS = 64  # Unless the caller or the checkpoint says.

AdapterChoice = str | Sequence[str | None] | None


@dataclasses.dataclass
class Drafts:
    """How draft tokens fared."""

    proposed: int = 0
    accepted: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / max(self.proposed, 1)


@dataclasses.dataclass
class _Request:
    index: int
    tokens: list[int]
    prompt_length: int
    left: int  # The most that it is still to get.
    adapter: int


class Model:
    """What `load` returns.

    Attributes:
        adapters: The names of those that were loaded.
        drafts: Of the latest generation.
    """

    def __init__(
        self,
        network: Transformer,
        reader: Callable[[], WeightReader],
        folder: Path,
        max_context: int,
        defaults: GenerationDefaults,
        adapters: Sequence[str] = (),
    ) -> None:
        self.network, self._reader, self.folder, self.max_context = network, reader, folder, max_context
        self.config, self.device, self.dtype = network.config, network.device, network.dtype
        self.defaults, self.adapters, self.drafts = defaults, tuple(adapters), Drafts()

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
        _meet(self.network.peers)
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

    def stream_tokens(
        self,
        prompts: Sequence[Sequence[int]],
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
        """Gives (a prompt's index, its next token), until an end token, `max_new_tokens` or the context's end.

        The settings are those of `wootz.sample` and `wootz.penalize`. Any that is None comes from the checkpoint's
        generation_config.json. Temperature 0 is greedy. Prompt i uses `seed + i`, and the default seed is random.
        With `draft_tokens`, each step also checks so many guesses: from the model's prediction layer, or else from
        n-grams of the text so far. That changes the speed, and not the tokens.
        `adapter` names one of `load`'s for all the prompts, or one or None for each.
        """
        prompts = [self._checked(prompt, room=1) for prompt in prompts]
        adapters, end_tokens = self._adapter_ids(adapter, len(prompts)), self.end_tokens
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
        requests = [
            _Request(index, list(prompt), len(prompt), min(max_new_tokens, self.max_context - len(prompt)), adapter)
            for index, (prompt, adapter) in enumerate(zip(prompts, adapters, strict=True))
        ]
        # With LongRoPE, a text that outgrows its frequencies is read anew, as in transformers.
        while any(own.left for own in requests):
            for (left, _), run in itertools.groupby(requests, lambda own: (own.left > 0, self._short_room(own) > 0)):
                while left and (group := list(itertools.islice(run, MAX_REQUESTS))):
                    yield from self._continue(group, sampling, draft_tokens, end_tokens)

    def _short_room(self, request: _Request) -> float:
        """The tokens that it can still get before its rope changes."""
        return self.config.rope_switch + 1 - len(request.tokens)

    def _continue(
        self, group: list[_Request], sampling: Sampling, drafts: int, end_tokens: frozenset[int]
    ) -> Iterator[tuple[int, int]]:
        """The requests are consecutive."""
        prompts, ids = [list(own.tokens) for own in group], [own.adapter for own in group]
        left = [int(min(own.left, room)) if (room := self._short_room(own)) > 0 else own.left for own in group]
        sampling = dataclasses.replace(sampling, seed=sampling.seed + group[0].index)
        job = self.network, [len(own) for own in prompts], max(left), sampling
        state = Speculation(*job, drafts, self.predictor, ids) if drafts else Generation(*job, adapters=ids)
        state.prompt_lengths.copy_(torch.tensor([own.prompt_length for own in group], device="cpu"))
        for step, runs in enumerate(state.run(prompts)):
            for place, (request, tokens) in enumerate(zip(group, runs, strict=True)):
                if step and left[place]:
                    self.drafts.proposed += drafts
                    self.drafts.accepted += len(tokens) - 1
                for token in tokens[: left[place]]:
                    if token < 0:
                        raise RuntimeError(self._not_finite(request.index))
                    if token in end_tokens:
                        left[place] = request.left = 0
                        break
                    left[place], request.left = left[place] - 1, request.left - 1
                    request.tokens.append(token)
                    yield request.index, token
            if not any(left):
                break

    def stream(
        self, prompts: str | Sequence[str], *args: Any, chat: bool = False, **settings: Any
    ) -> Iterator[tuple[int, str]]:
        """As `generate`, but gives (a prompt's index, more of its text) as it comes."""
        encoded = [self.tokenizer.encode(p, chat=chat) for p in ([prompts] if isinstance(prompts, str) else prompts)]
        streams = [TextStream(self.tokenizer, tokens) for tokens in encoded]
        for request, token in self.stream_tokens(encoded, *args, **settings):
            yield request, streams[request].push(token)
        yield from ((request, rest) for request, stream in enumerate(streams) if (rest := stream.finish()))

    def generate(
        self,
        prompts: str | Sequence[str],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        chat: bool = False,
        **settings: Any,
    ) -> list[str]:
        """The continuation of each prompt, with the `settings` of `stream_tokens`.

        With `chat`, a prompt is a user's message in the model's chat template.
        """
        texts = [""] * (1 if isinstance(prompts, str) else len(prompts))
        for request, text in self.stream(prompts, max_new_tokens, temperature, chat=chat, **settings):
            texts[request] += text
        return texts


def _meet(peers: Peers | None) -> None:
    """After reading weights, which takes some ranks longer than an all-reduce would wait."""
    if peers and peers.group:
        peers.group.meet(START_S)


def _end_token(config: Any) -> Any:
    own = getattr(config, "eos_token_id", None)
    return config.get_text_config().eos_token_id if own is None else own


def _named_dtype(dtype: torch.dtype | str, device: torch.device) -> torch.dtype:
    chosen = DTYPES.get(dtype.lower()) if isinstance(dtype, str) else dtype
    if chosen is None or chosen not in DTYPES.values() or (device.type == "cuda" and chosen == torch.float32):
        raise ValueError(f"dtype is {dtype}, expected bfloat16, float16 or, on the CPU, float32")
    return chosen


def _stored_dtype(config: ModelConfig, tensors: SafetensorsFolder, device: torch.device) -> torch.dtype:
    stored = config.dtype or tensors.peek("model.norm.weight").dtype
    return stored if stored == torch.float16 or (stored == torch.float32 and device.type == "cpu") else torch.bfloat16


def load(
    name_or_folder: Source,
    *,
    revision: str | None = None,
    device: DeviceLike = None,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    lossless: bool | None = None,
    activations: str = "auto",
    kv_cache: str = "auto",
    max_context: int | None = None,
    batch_invariant: bool = False,
    adapters: Mapping[str, Source] | None = None,
    progress: bool = False,
    peers: Peers | None = None,
    expert_parallel: bool = False,
) -> Model:
    """Loads a model from a folder or from the Hugging Face hub.

    Args:
        revision: A branch, tag or commit on the hub.
        device: By default the GPU, if there is one.
        dtype: Of activations, the cache and unquantised weights. By default the checkpoint's.
        quantize: A format of `wootz.pack`, for the layers' 16-bit weights as they are read.
        lossless: Keep the weights that stay in bfloat16 in about 12 bits, which changes none. By default that is done
            where it is faster: on Hopper, for all but small weights.
        activations: "auto" quantises them where the checkpoint does and a kernel that is on gains from it, "quantized"
            wherever the checkpoint does, and "16bit" nowhere.
        kv_cache: "fp8" halves the cache, with the checkpoint's scales or else 1. With "auto" it is in `dtype`.
        max_context: A limit below the model's own on the tokens of a prompt and its continuation.
        batch_invariant: A request's logits have the same bits whatever else is in the batch, with or without drafts.
        adapters: PEFT's LoRA adapters, under the names by which `generate` is to know them.
        progress: Show a progress bar on stderr.
        peers: These ranks share the model, and each reads only its part. All must then make the same calls.
        expert_parallel: Each of them has some whole experts, rather than a part of every one.
    """
    if quantize is not None and quantize not in BY_NAME:
        raise ValueError(f"quantize is {quantize!r}, expected one of {', '.join(BY_NAME)}")
    if quantize in LOSSLESS.names:
        if lossless is False:
            raise ValueError(f"quantize is {quantize!r} and lossless is False, expected only one of them")
        quantize, lossless = None, True
    if activations not in ACTIVATIONS:
        raise ValueError(f"activations is {activations!r}, expected one of {', '.join(ACTIVATIONS)}")
    if kv_cache not in KV_CACHES:
        raise ValueError(f"kv_cache is {kv_cache!r}, expected one of {', '.join(KV_CACHES)}")
    device = resolve_device(peers.device if peers and device is None else device)
    if peers and device != peers.device:
        raise ValueError(f"device is {device}, expected the peers' {peers.device}")
    peers = peers if peers and peers.ranks > 1 else None
    split = Split(peers.rank, peers.ranks, expert_parallel) if peers else Split()
    named_dtype = None if dtype is None else _named_dtype(dtype, device)
    if not isinstance(adapters := adapters or {}, Mapping):
        raise ValueError(f"adapters is {adapters!r}, expected a dict from names to folders")

    # All that can be refused without the weights comes before their download.
    repository = Repository(name_or_folder, revision)
    config, scheme = read_config(repository), read_quantization(repository, read_scheme)
    defaults = GenerationDefaults(repository, _end_token(config.original))
    if max_context is not None and not 0 < max_context <= config.max_context:
        raise ValueError(f"max_context is {max_context}, expected 1 to the model's {config.max_context:,}")
    if kv_cache == "fp8":
        read_quantization(repository, check_cache_scheme)
    opened = Adapters([Adapter(source) for source in adapters.values()])
    for name in TOKENIZER_FILES:
        repository.file(name)
    if split.rank == 0:
        suggest_check(device, multicast=bool(peers and peers.multicast))
        if not adapters and repository.file(ADAPTER_CONFIG).exists():  # transformers would apply it.
            logging.getLogger("wootz").warning(
                "wootz: %s also has an adapter, which needs `adapters=`", repository.name
            )

    def reader() -> WeightReader:
        tensors = SafetensorsFolder(repository, config.weights, config.interleaved)
        own_dtype = named_dtype or _stored_dtype(config, tensors, device)
        if lossless and own_dtype != torch.bfloat16:
            raise ValueError(f"lossless is set for a model in {own_dtype}, expected it only with bfloat16")
        return WeightReader(
            tensors, device, own_dtype, quantize, scheme, activations, kv_cache == "fp8", batch_invariant, split=split,
            lossless_from=lossless_gains_from(device, own_dtype) if lossless is None else 0 if lossless else math.inf,
        )  # fmt: skip

    network = Transformer(config, dataclasses.replace(reader(), adapters=opened), progress, peers)
    _meet(peers)
    return Model(network, reader, repository.folder, max_context or config.max_context, defaults, list(adapters))
