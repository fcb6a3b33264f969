"""A checkpoint's tensors, under one set of names however they were saved."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from wootz.checkpoint.files import CheckpointError, Repository, one_line, read_json
from wootz.checkpoint.stacks import View, unstacked
from wootz.formats.format import FLOATS
from wootz.formats.spellings import canonical

WEIGHTS = "model.safetensors"

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "U8": torch.uint8}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "I32": torch.int32, "I64": torch.int64}


class TensorSource(Protocol):
    """Named tensors, read one at a time."""

    def __contains__(self, name: str) -> bool: ...

    def peek(self, name: str) -> Tensor:
        """Its shape and dtype, as a meta tensor. It then counts as used."""

    def read(self, name: str) -> Tensor: ...

    def skip(self, layers: Iterable[str]) -> None:
        """Counts their tensors as used, for another rank has them."""

    def unused(self) -> list[str]: ...


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether either is the other, perhaps rounded to another dtype."""
    floats = a.dtype in FLOATS and b.dtype in FLOATS
    return floats and (a.to(b.dtype).equal(b) or a.equal(b.to(a.dtype)))


class _Place(NamedTuple):
    shard: Any
    key: str
    part: View | None = None

    def shape(self) -> list[int]:
        """Of the stored tensor."""
        shape: list[int] = self.shard.get_slice(self.key).get_shape()
        return shape


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except FileNotFoundError:
        raise CheckpointError(f"the shard {path} is missing") from None
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"the shard {path} is cut off or damaged: {one_line(error)}") from error


def _beside(repository: Repository, name: Any, named_in: str, expected: bool = False) -> Path:
    if not isinstance(name, str) or Path(name).name != name or name in ("", "..") or "\0" in name:
        raise CheckpointError(f"{repository.folder / named_in} names the shard {name!r}, expected a file beside it")
    return repository.file(name, expected)


def _shards_by_key(repository: Repository, weights: str) -> dict[str, Any]:
    whole = weights.removesuffix(".index.json")
    if whole == weights and (single := _beside(repository, whole, "config.json")).exists():
        shard = _open(single)
        return dict.fromkeys(shard.keys(), shard)
    if not (index := _beside(repository, f"{whole}.index.json", "config.json")).exists():
        raise CheckpointError(f"neither {whole} nor {index.name} came from {repository.name}; pickles are never loaded")
    if not isinstance(files := read_json(index).get("weight_map"), dict):
        raise CheckpointError(f"{index} has no weight_map")

    found: dict[str, Any] = {}
    for file in {str(own): own for own in files.values()}.values():
        shard = _open(_beside(repository, file, index.name, expected=True))
        # Of a tensor's copies the index names the right one. What it leaves out is read too, as in transformers.
        found |= {key: shard for key in shard.keys() if key not in found or files.get(key) == file}  # noqa: SIM118
    return found


class SafetensorsFolder:
    """The tensors of a checkpoint, sharded or not. Opening it checks that every shard is there and whole."""

    def __init__(self, repository: Repository, weights: str = WEIGHTS, interleaved: bool = False) -> None:
        """`interleaved` is of its stacks of experts."""
        self._folder, shards = repository.folder, _shards_by_key(repository, weights)
        headless = "embed_tokens.weight" in shards  # Saved from the model within, whose names have no prefix.
        self._places: dict[str, _Place] = {}
        for key, shard in shards.items():
            name = canonical(f"model.{key}") if headless and not key.startswith("lm_head.") else canonical(key)
            parts = unstacked(name, _Place(shard, key).shape, interleaved)
            self._places |= {own: _Place(shard, key, part) for own, part in parts}
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def peek(self, name: str) -> Tensor:
        if name not in self._places:
            raise CheckpointError(f"{self._folder} has no tensor {name}")
        self._used.add(name)
        shard, key, part = self._places[name]
        header = shard.get_slice(key)
        if (dtype := header.get_dtype()) not in _DTYPES:
            raise CheckpointError(f"the tensor {name} has dtype {dtype}, expected one of {', '.join(_DTYPES)}")
        whole = torch.empty(header.get_shape(), dtype=_DTYPES[dtype], device="meta")
        return part(whole) if part else whole

    def read(self, name: str) -> Tensor:
        shard, key, part = self._places[name]
        whole: Tensor = shard.get_tensor(key)  # It maps the file.
        return part(whole) if part else whole

    def skip(self, layers: Iterable[str]) -> None:
        self._used.update(layers)

    def unused(self) -> list[str]:
        return [
            name
            for name, place in self._places.items()
            if self._used.isdisjoint((name, name.rpartition(".")[0])) and all(place.shape())
        ]


class HeldTensors:
    """Those that a stream has brought so far. What was used or skipped is remembered beyond `clear`."""

    def __init__(self, interleaved: bool = False) -> None:
        self._interleaved = interleaved
        self._tensors: dict[str, Tensor] = {}
        self._borrowed: set[str] = set()
        self._used: set[str] = set()
        self._skipped: set[str] = set()

    def add(self, name: str, tensor: Tensor) -> bool:
        """Gives whether a tensor of its name has been used before. A stream may reuse a GPU's buffer at once."""
        parts = {
            own: part for own, part in unstacked(name, tensor.size, self._interleaved) if not self._is_skipped(own)
        }
        whole = tensor.clone() if tensor.is_cuda and parts else tensor
        self._tensors |= {own: part(whole) if part else whole for own, part in parts.items()}
        self._borrowed.update(() if tensor.is_cuda else parts)
        return not self._used.isdisjoint(parts)

    def copy_borrowed(self) -> None:
        self._tensors |= {name: self._tensors[name].clone() for name in self._borrowed}
        self._borrowed.clear()

    def clear(self) -> None:
        self._tensors.clear()
        self._borrowed.clear()

    def _is_skipped(self, name: str) -> bool:
        return name.rpartition(".")[0] in self._skipped

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def peek(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise CheckpointError(f"the checkpoint has no tensor {name}")
        self._used.add(name)
        return self._tensors[name].to("meta")

    def read(self, name: str) -> Tensor:
        return self._tensors[name]

    def skip(self, layers: Iterable[str]) -> None:
        self._skipped.update(layers)

    def unused(self) -> list[str]:
        return [name for name in self._tensors if name not in self._used and not self._is_skipped(name)]
