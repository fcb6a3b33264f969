"""`pack_experts`, which stacks the weights of a MoE layer's experts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from wootz._tensors import expect_shape
from wootz.formats import Layer, in_format, made_alike, read_part
from wootz.formats.format import FLOATS, NAMES, Part, WeightSpec
from wootz.formats.quantize import Quantizer
from wootz.ops.packing import Packer, as_plain, refuse_packed, unstack
from wootz.ops.weights import PackedWeight
from wootz.runtime import DeviceLike, resolve_device

GateUp = Layer | Sequence[Layer]


class ExpertsSpec(NamedTuple):
    """Describes the experts. It does not depend on the values."""

    gate_up: WeightSpec
    down: WeightSpec
    shared: int = 0  # So many at the end of the stack take every token.
    biased: int = 0


@dataclass(frozen=True, eq=False)
class PackedExperts:
    """`PackedExperts(w.tensors, w.spec)` rebuilds `w` without a copy. Every tensor has the experts outermost.

    Attributes:
        tensors: Those of `gate_up`, then as many of `down`, and then any biases.
        gate_up: A stack, [experts, 2 * width, hidden].
        down: A stack, [experts, hidden, width].
        biases: [experts, 2 * width] and [experts, hidden], or None for both.
    """

    tensors: tuple[Tensor, ...]
    spec: ExpertsSpec
    gate_up: PackedWeight = field(init=False, repr=False)
    down: PackedWeight = field(init=False, repr=False)
    biases: tuple[Tensor | None, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        tensors, spec = tuple(self.tensors), ExpertsSpec(*self.spec)
        half = len(tensors) // 2 - spec.biased
        gate_up, down = PackedWeight(tensors[:half], spec.gate_up), PackedWeight(tensors[half : 2 * half], spec.down)
        spec, biases = spec._replace(gate_up=gate_up.spec, down=down.spec), tensors[2 * half :] or (None, None)
        for name, value in {
            "tensors": tensors,
            "spec": spec,
            "gate_up": gate_up,
            "down": down,
            "biases": biases,
        }.items():
            object.__setattr__(self, name, value)

    @property
    def quantizer(self) -> Quantizer | None:
        """What `x` goes through, or None if it stays 16-bit."""
        return self.gate_up.quantizer

    @property
    def device(self) -> torch.device:
        return self.down.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def dequantize(self) -> tuple[Tensor, Tensor]:
        """The values that `moe` multiplies by, as float32 `gate_up` and `down`."""
        return self.gate_up.dequantize(), self.down.dequantize()


def _halves(layer: Layer) -> list[Layer]:
    """Parts a fused layer that has one scale for its gate and one for its values."""
    if isinstance(layer, Tensor):
        return [layer]
    paired = {
        name for name, tensor in layer.items() if tensor.shape == (2,) and name not in NAMES["values"] + NAMES["shape"]
    }
    if not paired:
        return [layer]
    return [{name: t.chunk(2)[half] if t.numel() > 1 else t for name, t in layer.items()} for half in range(2)]


def _read_gate_up(layer: GateUp, format: str | None, device: torch.device) -> Sequence[Part]:
    parts = [read_part(own) for own in (_halves(layer) if isinstance(layer, Tensor | Mapping) else layer)]
    if len(parts) == 1 and not parts[0].format.quantized and parts[0].n % 2 == 0:  # Each half gets its own scales.
        parts = [parts[0].cut(0, start, start + parts[0].n // 2) for start in (0, parts[0].n // 2)]
    if len(parts) not in (1, 2) or parts[0].n != parts[-1].n:
        raise ValueError(f"pack_experts: a gate_up has parts of {[p.n for p in parts]} rows, expected two equal halves")
    return in_format(parts, format, device)


def _narrowed(gate_up: Sequence[Part], down: Part, width: int) -> list[tuple[Sequence[Part], Part]]:
    """A wide expert as several of `width`, whose results add up to its own."""
    if down.k == width:
        return [(gate_up, down)]
    if width == 0 or down.k % width or sum(part.n for part in gate_up) != 2 * down.k:
        raise ValueError(
            f"pack_experts: the shared expert has width {down.k} and {sum(part.n for part in gate_up)} gated rows, "
            f"expected a multiple of {width} and twice that; pass the result of any other to moe as `residual`"
        )
    gate, up = gate_up if len(gate_up) == 2 else (gate_up[0].cut(0, i, i + down.k) for i in (0, down.k))
    return [
        ([gate.cut(0, i, i + width), up.cut(0, i, i + width)], down.cut(1, i, i + width))
        for i in range(0, down.k, width)
    ]


def _check_input_scales(gate_ups: Sequence[Sequence[Part]], downs: Sequence[Part], routed: int) -> None:
    if all(part.input_scale is None for parts in (*gate_ups, downs) for part in parts):
        return
    for index, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
        for name, part in (*(("gate_up", part) for part in gate_up), ("down", down)):
            scale = None if part.input_scale is None else part.input_scale.item()
            if scale is None or not 0 < scale < math.inf:
                expert = f"expert {index}" if index < routed else "the shared expert"
                raise ValueError(
                    f"pack_experts: input_scale is {scale} in {name} of {expert}, expected a positive one for each "
                    "or for none; activations='16bit' needs none"
                )


def _check_biases(biases: Sequence[Tensor], shapes: Sequence[Sequence[int]], out: PackedExperts | None) -> None:
    for name, bias, shape in zip(("gate_up", "down"), biases, shapes, strict=False):
        expect_shape("pack_experts", f"the bias of {name}", bias, shape)
    given, held = [own.dtype for own in biases], [own.dtype for own in out.biases if own is not None] if out else None
    if given not in ([], *([dtype] * 2 for dtype in FLOATS)) or held not in (None, given):
        expected = "two of one floating-point dtype" if held is None else f"{held}, as out has"
        raise ValueError(f"pack_experts: biases has {given}, expected {expected}")


def pack_experts(
    gate_up: Layer | Sequence[GateUp],
    down: Layer | Sequence[Layer],
    format: str | None = None,
    *,
    shared: tuple[GateUp, Layer] | None = None,
    biases: tuple[Tensor, Tensor] | None = None,
    activations: str = "auto",
    power_of_two: bool = False,
    device: DeviceLike = None,
    out: PackedExperts | None = None,
    copy: bool = True,
) -> PackedExperts:
    """Prepares experts for `moe`. They are ready on every stream when this returns. Other arguments are as for `pack`.

    Args:
        gate_up: [experts, 2 * width, hidden] with the gate's rows first, or a layer's tensors by name, each with that
            first dimension. Or a list with an entry for each expert: a layer as `pack` takes it, or [gate, up]. Each
            expert and each half keeps its own scales. All share `x`, so they take the widest `input_scale`.
        down: [experts, hidden, width], in the same forms.
        shared: The `gate_up` and `down` of an expert that takes every token with weight 1. It has the others' format,
            and a multiple of their width.
        biases: [experts, 2 * width] for `gate_up` and [experts, hidden] for `down`, in the dtype of the activations. A
            shared expert has none.
    """
    refuse_packed("pack_experts", (gate_up, down, shared))
    gate_layers = unstack("gate_up", gate_up) if isinstance(gate_up, Tensor | Mapping) else gate_up
    downs = [read_part(layer) for layer in (unstack("down", down) if isinstance(down, Tensor | Mapping) else down)]
    routed = len(downs)
    if len(gate_layers) != routed or not routed:
        raise ValueError(f"pack_experts: gate_up has {len(gate_layers)} experts and down {routed}, expected as many")
    device = out.device if out is not None else resolve_device(device or downs[0].values.device)
    gate_ups = [_read_gate_up(layer, format, device) for layer in gate_layers]
    downs = list(in_format(downs, format, device))
    if shared is not None:
        for first, second in _narrowed(_read_gate_up(shared[0], None, device), read_part(shared[1]), downs[0].k):
            gate_ups.append(in_format(first, format, device))
            downs += in_format([second], format, device)

    model, (hidden, width) = gate_ups[0][0], (downs[0].n, downs[0].k)
    if (shape := [sum(part.n for part in gate_ups[0]), model.k]) != [2 * width, hidden]:
        raise ValueError(f"pack_experts: gate_up is {shape} for each expert, expected {[2 * width, hidden]}")
    if (model.format, model.values.dtype) != (downs[0].format, downs[0].values.dtype):
        raise ValueError("pack_experts: gate_up and down have different formats or dtypes, expected one")
    if activations != "16bit":
        _check_input_scales(gate_ups, downs, routed)
    if scales := [part.input_scale for parts in gate_ups for part in parts if part.input_scale is not None]:
        widest = max(scales, key=float)
        gate_ups = [[part._replace(input_scale=widest) for part in parts] for parts in gate_ups]
    if out is not None and out.spec.shared != len(downs) - routed:
        raise ValueError(f"pack_experts: out has {out.spec.shared} shared experts, expected {len(downs) - routed}")

    _check_biases(biases or (), [(routed, 2 * width), (routed, hidden)], out)

    plain, count = Packer(activations, False, power_of_two, device, copy, "moe"), len(downs)
    entries = made_alike([*gate_ups, *([part] for part in downs)])
    jobs = (
        (replace(plain, gated=True), gate_up, slice(count), out.gate_up if out else None),
        (plain, down, slice(count, None), out.down if out else None),
    )
    if any(packer.stays_plain(entries[own], into) for packer, _, own, into in jobs):
        entries, format = as_plain(entries), None
    for packer, _, own, into in jobs:
        packer.check_stack(entries[own], into)
    as_given = out is None and format is None and shared is None
    one, other = (
        (as_given and packer.borrowed(given)) or packer.stack(entries[own], into) for packer, given, own, into in jobs
    )
    addends = [torch.nn.functional.pad(own.detach().to(device), (0, 0, 0, count - routed)) for own in biases or ()]
    for held, addend in zip(out.biases if out else (), addends, strict=False):
        assert held is not None
        held.copy_(addend)
    plain.settle()
    spec = ExpertsSpec(one.spec, other.spec, count - routed, int(bool(addends)))
    return out or PackedExperts((*one.tensors, *other.tensors, *addends), spec)
