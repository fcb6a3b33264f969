"""From a checkpoint's name to a `Model`."""

import dataclasses
import logging
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch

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
from wootz.layers.transformer import ModelConfig, Transformer
from wootz.models import read_config
from wootz.ops.packing import lossless_gains_from
from wootz.ranks.peers import Peers
from wootz.record import suggest_check
from wootz.runner.model import Model, meet
from wootz.runner.sampling import GenerationDefaults
from wootz.runner.text import TOKENIZER_FILES
from wootz.runtime import DeviceLike, resolve_device

KV_CACHES = ("auto", "fp8")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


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
    progress: bool | None = None,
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
        progress: Show a bar on stderr while weights and long prompts are read. By default only if that is a terminal.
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

    if progress is None:
        progress = split.rank == 0 and sys.stderr.isatty()
    network = Transformer(config, dataclasses.replace(reader(), adapters=opened), progress, peers)
    meet(peers)
    context = max_context or config.max_context
    return Model(network, reader, repository.folder, context, defaults, list(adapters), progress)
