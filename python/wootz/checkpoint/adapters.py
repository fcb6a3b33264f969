"""PEFT's LoRA adapters, stacked as `wootz.lora` takes them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.checkpoint.adapter_config import CONFIG, AdapterConfig
from wootz.checkpoint.files import CheckpointError, Repository, Source
from wootz.checkpoint.split import Pieces, Share
from wootz.checkpoint.tensors import SafetensorsFolder, TensorSource, same_values
from wootz.formats.format import FLOATS
from wootz.formats.spellings import canonical

MAX_RANK = 256
RANK_STEP = 8  # Ranks are padded to what the kernel loads at once.

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# PEFT saves the base's own weights of these beside an adapter of either.
_COPY = re.compile(r"base_model\.model\.(.*lm_head|.*\.embed_tokens)(\.base_layer)?\.weight")


class Lora(NamedTuple):
    a_slices: tuple[Tensor, ...]
    b_slices: tuple[Tensor, ...]


class Adapter:
    def __init__(self, source: Source) -> None:
        repository = Repository(source, first=CONFIG)
        self.folder, self._config = repository.folder, AdapterConfig(repository.file(CONFIG))
        self._tensors = SafetensorsFolder(repository, "adapter_model.safetensors")
        self.layers: dict[str, str] = {}  # With its own spelling of each.
        self._copies: dict[str, str] = {}
        for name in self._tensors:
            if match := _TENSOR.fullmatch(name):
                self.layers[canonical(match[1])] = match[1]
            elif match := _COPY.fullmatch(name):
                self._copies[canonical(match[1])] = name
            else:
                raise CheckpointError(
                    f"{self.folder} has the tensor {name}, expected only lora_A and lora_B of linear layers"
                )
        if not self.layers:
            raise CheckpointError(f"{self.folder} has no tensors of an adapter, expected lora_A and lora_B of a layer")

    def check_copy(self, layer: str, base: TensorSource, name: str) -> None:
        if layer in self._copies and not same_values(self._tensors.read(self._copies[layer]), base.read(name)):
            raise CheckpointError(f"{self.folder} has a {layer}.weight of its own, expected that of the base model")

    def rank(self, layer: str, n: int, k: int) -> int:
        """0 if it does not adapt this layer."""
        if layer not in self.layers:
            return 0
        a, b = map(self._tensors.peek, self._names(layer))
        rank = a.shape[0] if a.dim() else 0
        if (a.shape, b.shape) != ((rank, k), (n, rank)) or not {a.dtype, b.dtype} <= set(FLOATS):
            found = " and ".join(f"{t.dtype} {list(t.shape)}" for t in (a, b))
            raise CheckpointError(f"{self.folder} has {found} for {layer}, expected floats [rank, {k}] and [{n}, rank]")
        if rank > MAX_RANK:
            raise CheckpointError(f"{self.folder} has rank {rank} for {layer}, expected at most {MAX_RANK}")
        self._config.check_layer(self.layers[layer], rank)
        return rank

    def copy_to(self, a_stack: Tensor, b_stack: Tensor, layer: str, n: Share, k: Share) -> None:
        a, b = map(self._tensors.read, self._names(layer))
        a, b = k.cut(a, 1), n.cut(b)
        if rank := len(a):
            a_stack[:rank] = a
            b_stack[:, :rank] = b.float() * self._config.scaling(self.layers[layer], rank)

    def _names(self, layer: str) -> list[str]:
        return [f"base_model.model.{self.layers[layer]}.lora_{side}.weight" for side in "AB"]


class Adapters:
    """An adapter's id is its place among them. It notes which layers a model has asked about."""

    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self._adapters = adapters
        self._asked: set[str] = set()

    def __len__(self) -> int:
        return len(self._adapters)

    def ranks(self, rows: Pieces, k: Share) -> list[int]:
        """Of each layer's stack."""
        self._asked.update(layer for layer, _ in rows)
        largest = (max((own.rank(layer, n.whole, k.whole) for own in self._adapters), default=0) for layer, n in rows)
        return [-(-rank // RANK_STEP) * RANK_STEP for rank in largest]

    def read(self, rows: Pieces, k: Share, dtype: torch.dtype, device: torch.device) -> Lora:
        ranks = self.ranks(rows, k)
        a_slices = tuple(torch.zeros((len(self), rank, k.size), dtype=dtype, device=device) for rank in ranks)
        b_slices = tuple(a.new_zeros((len(self), n.size, a.shape[1])) for a, (_, n) in zip(a_slices, rows, strict=True))
        for (layer, n), a, b in zip(rows, a_slices, b_slices, strict=True):
            for index, adapter in enumerate(self._adapters):
                if layer in adapter.layers:
                    adapter.copy_to(a[index], b[index], layer, n, k)
        return Lora(a_slices, b_slices)

    def check_copies(self, layer: str, base: TensorSource, name: str) -> None:
        """Any copy of the layer's weight must be the base's tensor of this name."""
        for adapter in self._adapters:
            adapter.check_copy(layer, base, name)

    def check_all_are_used(self) -> None:
        for adapter in self._adapters:
            if others := adapter.layers.keys() - self._asked:
                raise CheckpointError(
                    f"{adapter.folder} adapts {min(others)}, expected only this model's LM head and its projections in "
                    "attention and dense MLPs, apart from kv_b_proj"
                )
