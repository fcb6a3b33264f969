"""From a checkpoint's tensors to a model's weights.

A model names its weights first, which checks their shapes and counts their bytes. Only then are they read, one by one.
Where an extent is a `Share`, only that part of the file is read.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from wootz.checkpoint.adapters import Adapters, Lora
from wootz.checkpoint.files import CheckpointError
from wootz.checkpoint.split import UNITS, Extent, Pieces, Share, Split
from wootz.checkpoint.tensors import TensorSource
from wootz.formats import BY_NAME, UNQUANTIZED, read_part
from wootz.formats.format import FLOATS, NAMES, Format, Part
from wootz.formats.int4 import without_zeros
from wootz.formats.lossless import LOSSLESS
from wootz.formats.schemes import DYNAMIC, Activations, Declared, Scheme, undeclared
from wootz.ops.experts import PackedExperts, pack_experts
from wootz.ops.packing import pack
from wootz.ops.weights import PackedWeight

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A weight that has been checked but not read."""

    nbytes: int
    read: Callable[[], T]

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        return Pending(self.nbytes, lambda: function(self.read()))


def concatenated(parts: Sequence[Pending[Tensor]]) -> Pending[Tensor]:
    return Pending(sum(own.nbytes for own in parts), lambda: torch.cat([own.read() for own in parts]))


def assemble(build: Callable[..., T], **parts: Pending[Any] | None) -> Pending[T]:
    """What `build` makes of the parts, once they are read. Those that are None are left out."""
    named = {name: part for name, part in parts.items() if part is not None}
    nbytes = sum(part.nbytes for part in named.values())
    return Pending(nbytes, lambda: build(**{name: part.read() for name, part in named.items()}))


class _Layer(NamedTuple):
    name: str
    tensors: dict[str, str]  # By the names that `pack` knows.
    n: Share
    k: Share
    stored: Format  # In the file.
    activations: Activations
    symmetric: bool = False

    @property
    def kind(self) -> tuple[Format, Activations]:
        return self.stored, self.activations

    def share_of(self, whole: Part) -> Part:
        return whole.cut(0, self.n.start, self.n.end).cut(1, self.k.start, self.k.end)


def _values(layers: Sequence[_Layer]) -> int:
    return sum(layer.n.size * layer.k.size for layer in layers)


def _final_format(layer: _Layer, format: str | None) -> Format:
    return BY_NAME[format] if format and not layer.stored.quantized else layer.stored


@contextlib.contextmanager
def _blaming(*layers: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"{', '.join(layers)}: {re.sub('^pack(_experts)?: ', '', str(error))}") from error


@dataclass(frozen=True)
class WeightReader:
    source: TensorSource
    device: torch.device
    dtype: torch.dtype
    quantize: str | None = None  # For the layers that are stored as floats.
    scheme: Scheme = undeclared
    activations: str = "auto"  # Or "16bit", or "quantized" for the scheme's precision on any device.
    fp8_cache: bool = False
    batch_invariant: bool = False
    adapters: Adapters = field(default_factory=Adapters)
    split: Split = field(default_factory=Split)
    partial: bool = False  # Whether more tensors may come, so that none counts as left out on purpose.
    lossless_from: float = math.inf  # Weights that stay in bfloat16 become lossless if they have so many values.
    misfits: set[str] = field(
        default_factory=set
    )  # Those that did not fit then. If they are read again they stay plain.

    def _check_floats(self, name: str, *shape: int) -> None:
        found = self.source.peek(name)
        if found.shape != shape:
            raise CheckpointError(f"the tensor {name} has shape {list(found.shape)}, expected {list(shape)}")
        if found.dtype not in FLOATS:
            raise CheckpointError(f"the tensor {name} has dtype {found.dtype}, expected bfloat16, float16 or float32")

    def tensor(self, name: str, first: Extent, *others: int, dtype: torch.dtype | None = None) -> Pending[Tensor]:
        own, dtype = Share.of(first), dtype or self.dtype
        self._check_floats(name, own.whole, *others)
        nbytes = torch.Size((own.size, *others)).numel() * dtype.itemsize
        # Always a copy, so that nothing depends on the file once the model is loaded.
        return Pending(nbytes, lambda: own.cut(self.source.read(name)).to(self.device, dtype, copy=True))

    def constant(self, values: Sequence[float], dtype: torch.dtype | None = None) -> Pending[Tensor]:
        dtype = dtype or self.dtype
        return Pending(len(values) * dtype.itemsize, lambda: torch.tensor(values, dtype=dtype, device=self.device))

    def cache_scale(self, attention: str, side: str, kv_heads: Extent) -> Pending[Tensor | None]:
        """Of the cached keys ("k") or values ("v"). None stands for 1."""
        names = (f"{side}_proj.{side}_scale", f"{side}_scale", f"attn.{side}_scale", "kv_scale")
        name = next((full for name in names if (full := f"{attention}.{name}") in self.source), None)
        if name is None or not self.fp8_cache:
            return Pending(0, lambda: None)
        shape, own = self.source.peek(name).shape, Share.of(kv_heads)
        if shape.numel() not in (1, own.whole):
            raise CheckpointError(f"the tensor {name} has shape {list(shape)}, expected 1 value or {own.whole}")
        self._check_floats(name, *shape)

        def read() -> Tensor:
            scale = self.source.read(name).float().flatten()
            if not (scale.isfinite() & (scale > 0)).all():
                raise CheckpointError(f"the tensor {name} is {scale.tolist()}, expected positive numbers")
            return (scale if len(scale) == 1 else own.cut(scale)).to(self.device, copy=True)

        return Pending(4 * shape.numel(), read)

    def _names_of(self, layer: str, declared: Declared) -> dict[str, str]:
        """Of the tensors that make up a weight. Those that would change it are awaited, and never taken for absent."""

        def present(*roles: str) -> list[str]:
            return [name for role in roles for name in NAMES[role] if f"{layer}.{name}" in self.source]

        if f"{layer}.pre_quant_scale" in self.source:
            raise CheckpointError(f"{layer} has a pre_quant_scale, and ModelOpt's AWQ checkpoints are not supported")
        names = present("values", "scales", "global_scale", "order")
        is_gptq = "qweight" in names and declared.layout.startswith("gptq")
        if "qweight" in names or ("weight_packed" in names and declared.zeros):
            names += (zeros := present("zeros"))
            if not zeros and (declared.zeros or (is_gptq and self.partial)):
                raise CheckpointError(f"{layer} has no zero points, and the scheme needs them")
        if is_gptq and self.partial and "g_idx" not in names:
            raise CheckpointError(f"the tensor {layer}.g_idx is missing")
        if is_gptq and (bias := f"{layer}.bias") in self.source and not self.source.read(bias).any():
            self.source.peek(bias)  # AutoGPTQ gave every layer one.
        return {"qzeros_v2" if (name, declared.layout) == ("qzeros", "gptq_v2") else name: name for name in names}

    def _check_layer(self, layer: str, rows: Extent, columns: Extent) -> _Layer:
        n, k = Share.of(rows), Share.of(columns)
        names = self._names_of(layer, declared := self.scheme(layer))
        if set(names) <= {"weight"}:
            self._check_floats(f"{layer}.weight", n.whole, k.whole)
            return _Layer(layer, {"weight": "weight"}, n, k, UNQUANTIZED, DYNAMIC)

        with _blaming(layer):
            part = read_part({own: self.source.peek(f"{layer}.{name}") for own, name in names.items()})
        if (part.n, part.k) != (n.whole, k.whole):
            raise CheckpointError(
                f"the tensor {layer}.{next(iter(names))} holds {[part.n, part.k]} values, expected {[n.whole, k.whole]}"
            )
        activations = declared.activations
        if activations.static and self.activations != "16bit":
            inputs = [name for name in NAMES["input_scale"] if f"{layer}.{name}" in self.source]
            if not inputs and (self.partial or not part.format.needs_calibration):
                raise CheckpointError(
                    f"the tensor {layer}.input_scale is missing, and the scheme's activations need it"
                )
            names |= {name: name for name in inputs}
        checked = _Layer(layer, names, n, k, part.format, activations, bool(declared.layout) and not declared.zeros)
        with _blaming(f"{layer} cannot be split among {self.split.ranks} ranks"):
            checked.share_of(part)
        return checked

    def _read(self, layer: _Layer, format: str | None) -> Any:
        with _blaming(layer.name):
            tensors = {own: self.source.read(f"{layer.name}.{name}") for own, name in layer.tensors.items()}
            part = layer.share_of(without_zeros(read_part(tensors)) if layer.symmetric else read_part(tensors))
        if format in LOSSLESS.names and not layer.stored.quantized:
            return part._replace(values=part.values.to(self.device, self.dtype, copy=True))
        dtype = part.values.dtype if layer.stored.quantized or format else self.dtype
        # Packing copies the scales, but it would keep values that are on the device already, such as in a mapped file.
        copy = part.values.device.type == self.device.type
        order = torch.preserve_format if layer.stored.free_groups else torch.contiguous_format
        return part._replace(values=part.values.to(dtype, copy=copy, memory_format=order))

    def format_for(self, name: str, values: int, quantize: bool = True) -> str | None:
        """What `pack` is to make of a weight that is stored as floats."""
        if quantize and self.quantize:
            return self.quantize
        return LOSSLESS.names[0] if values >= self.lossless_from and name not in self.misfits else None

    def _note_misfit(self, name: str, format: str | None, packed: PackedWeight) -> None:
        if format in LOSSLESS.names and packed.is_plain:
            self.misfits.add(name)

    def _options(self, layer: _Layer, format: str | None) -> dict[str, Any]:
        """Of `pack`."""
        final, activations = _final_format(layer, format), layer.activations
        precision = self.activations if activations.quantized and final.quantized else "16bit"
        if precision == "quantized":
            precision = final.precision
        own = {"format": None if layer.stored.quantized else format, "activations": precision}
        return own | {"power_of_two": activations.power_of_two, "device": self.device, "copy": False}

    def _nbytes(self, layer: _Layer, format: str | None) -> int:
        final = _final_format(layer, format)
        return int(layer.n.size * layer.k.size * (final.bits / 8 if final.quantized else self.dtype.itemsize))

    def _pack(self, layers: Sequence[_Layer], format: str | None, gated: bool) -> PackedWeight:
        parts = [self._read(layer, format) for layer in layers]
        with _blaming(*(layer.name for layer in layers)):
            w = pack(parts, gated=gated, **self._options(layers[0], format))
            self._note_misfit(layers[0].name, format, w)
            if self.batch_invariant and w.quantizer and w.quantizer.spans_tokens:
                name = w.quantizer.format.upper()
                raise ValueError(
                    f"{name} activations without an input_scale share one scale, and so cannot be batch-invariant"
                )
        return w

    def lora(self, rows: Pieces, k: Share) -> Pending[Lora | None]:
        """The adapters of layers that share an input."""
        ranks = self.adapters.ranks(rows, k)
        values = len(self.adapters) * sum(r * (n.size + k.size) for r, (_, n) in zip(ranks, rows, strict=True))
        return Pending(
            values * self.dtype.itemsize,
            lambda: self.adapters.read(rows, k, self.dtype, self.device) if values else None,
        )

    def packed(
        self, rows: Pieces, k: Share, gated: bool, quantize: bool, lossless: bool
    ) -> Pending[tuple[PackedWeight, ...]]:
        """The layers that `rows` names, as one weight if they are quantised alike."""
        layers = [self._check_layer(name, n, k) for name, n in rows]
        alike = len({layer.kind for layer in layers}) == 1
        groups = [layers] if alike else [[layer] for layer in layers]
        jobs = [
            (group, self.format_for(group[0].name, _values(group) if lossless else -1, quantize)) for group in groups
        ]
        nbytes = sum(self._nbytes(layer, format) for group, format in jobs for layer in group)
        return Pending(nbytes, lambda: tuple(self._pack(group, format, gated and alike) for group, format in jobs))

    def floats(self, name: str, n: Share, k: int) -> Pending[Tensor]:
        """A layer's weight in the model's dtype, however it is stored."""
        layer = self._check_layer(name, n, k)
        return Pending(
            n.size * k * self.dtype.itemsize, lambda: self._pack([layer], None, False).dequantize().to(self.dtype)
        )

    def _check_expert(self, name: str, hidden: int, width: Extent) -> list[_Layer]:
        shapes: dict[str, tuple[Extent, Extent]] = {
            "gate": (width, hidden),
            "up": (width, hidden),
            "down": (hidden, width),
        }
        return [self._check_layer(f"{name}.{role}_proj", *shape) for role, shape in shapes.items()]

    def can_join(self, shared: str, shared_width: int, routed: str, hidden: int, width: int) -> bool:
        """Whether a shared expert can be packed with the routed ones."""
        layers = self._check_expert(shared, hidden, shared_width) + self._check_expert(f"{routed}.0", hidden, width)
        whole_blocks = shared_width == width or not layers[0].stored.quantized or width % UNITS[0] == 0
        return len({layer.kind for layer in layers}) == 1 and whole_blocks and shared_width % width == 0

    def experts(
        self,
        routed: str,
        count: Extent,
        hidden: int,
        width: Extent,
        shared: tuple[str, Extent] | None = None,
        biased: bool = False,
    ) -> Pending[PackedExperts]:
        """`routed`.0 and on, and any shared expert by its name and width. Of the ranks that share those, the first adds
        the bias of `down`.
        """
        whole, start, end = Share.of(count)
        others = [*range(start), *range(end, whole)]
        self.source.skip(f"{routed}.{index}.{role}_proj" for index in others for role in ("gate", "up", "down"))
        experts = [self._check_expert(f"{routed}.{index}", hidden, width) for index in range(start, end)]
        experts += [self._check_expert(shared[0], hidden, shared[1])] if shared else []
        layers = [layer for expert in experts for layer in expert]
        if other := next((layer for layer in layers if layer.kind != layers[0].kind), None):
            raise CheckpointError(f"{other.name} is not quantised as {layers[0].name} is, and experts must be alike")

        format, own_width = self.format_for(routed, _values(layers)), Share.of(width)
        biases = [
            [self.tensor(f"{layer.name}.bias", layer.n) for layer in expert]
            for expert in experts[: end - start]
            if biased
        ]

        def read_biases() -> tuple[Tensor, Tensor]:
            gates, ups, downs = (torch.stack([own.read() for own in role]) for role in zip(*biases, strict=True))
            return torch.cat([gates, ups], 1), downs if own_width.start == 0 else downs.zero_()

        def read() -> PackedExperts:
            tensors = [[self._read(layer, format) for layer in expert] for expert in experts]
            gate_ups, downs = [own[:2] for own in tensors], [own[2] for own in tensors]
            options = self._options(layers[0], format)
            last = (gate_ups.pop(), downs.pop()) if shared else None
            with _blaming(routed):
                packed = pack_experts(gate_ups, downs, shared=last, biases=read_biases() if biased else None, **options)
            self._note_misfit(routed, format, packed.down)
            return packed

        nbytes = sum(self._nbytes(layer, format) for layer in layers)
        return Pending(nbytes + sum(own.nbytes for expert in biases for own in expert), read)
