"""`pack`, which checks and fuses a weight's parts and settles its precision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from wootz._library import call, native
from wootz.ops._tensors import dense
from wootz.ops.parts import FLOATS, FORMATS, NAMES, Layer, Part, quantize_part, read_part, unstack
from wootz.ops.quantize import FP8, FP8_BLOCK, NVFP4_GROUP
from wootz.ops.weights import DENSE, FP8_BLOCKS, FP8_ROWS, NVFP4, PRECISIONS, PackedWeight, WeightSpec
from wootz.runtime import DeviceLike, fence, has_feature, resolve_device

_NATIVE_PRECISION = {DENSE: "16bit", NVFP4: "nvfp4", FP8_ROWS: "fp8", FP8_BLOCKS: "fp8"}
_TENSOR_CORES = {"16bit": (), "fp8": ("fp8_mma",), "nvfp4": ("tcgen05", "block_scaled_mma")}


def _precision(activations: str, part: Part, device: torch.device) -> int:
    own = _NATIVE_PRECISION[part.format]
    if activations == "auto":
        # Four bits cost accuracy, so they are only for a layer that was calibrated for them.
        wanted = own != "nvfp4" or part.input_scale is not None
        activations = own if wanted and any(has_feature(device, name) for name in _TENSOR_CORES[own]) else "16bit"
    if activations not in ("16bit", own):
        expected = " or ".join(map(repr, dict.fromkeys(("auto", "16bit", own))))
        raise ValueError(f"pack: activations is {activations!r}, expected {expected} for this weight")
    return PRECISIONS.index(activations)


def _spec_of(
    parts: Sequence[Part], gated: bool, activations: str, power_of_two: bool, device: torch.device
) -> WeightSpec:
    if len({part.k for part in parts}) != 1:
        raise ValueError(f"pack: the parts have shapes {[[part.n, part.k] for part in parts]}, expected one K")
    if len({(part.format, part.values.dtype) for part in parts}) != 1:
        raise ValueError("pack: the parts have different formats or dtypes, expected one")
    *starts, n = accumulate((part.n for part in parts), initial=0)
    if gated and n % 2:
        raise ValueError(f"pack: the gated weight has {n} rows, expected an even number")
    format = parts[0].format
    precision = _precision(activations, parts[0], device)
    block_rows = math.gcd(FP8_BLOCK, *starts) if format == FP8_BLOCKS else FP8_BLOCK
    rounds = power_of_two and PRECISIONS[precision] == "fp8" and parts[0].input_scale is None
    return WeightSpec(format, n, parts[0].k, int(gated), precision, block_rows, int(rounds))


def _input_scale(parts: Sequence[Part], device: torch.device) -> Tensor | None:
    """Parts that share their input take the widest range."""
    scales = [part.input_scale.item() for part in parts if part.input_scale is not None]
    if not scales:
        return None
    if len(scales) != len(parts) or not all(0 < scale < math.inf for scale in scales):
        raise ValueError(
            f"pack: input_scale is {scales} for {len(parts)} parts, expected a positive one for each or for none"
        )
    return torch.tensor([[max(scales)]], dtype=torch.float32, device=device)


def _joined(pieces: Sequence[Tensor], device: torch.device, into: Tensor | None = None) -> Tensor:
    if into is None and len(pieces) == 1:
        return dense(pieces[0].to(device))
    sizes = [len(piece) for piece in pieces]
    into = pieces[0].new_empty((sum(sizes), *pieces[0].shape[1:]), device=device) if into is None else into
    for piece, rows in zip(pieces, into.split(sizes), strict=True):
        rows.copy_(piece)
    return into


def _fp8_scales(parts: Sequence[Part], spec: WeightSpec, device: torch.device) -> Tensor:
    pieces = [part.scales for part in parts if part.scales is not None]
    if spec.format == FP8_BLOCKS:
        repeats = FP8_BLOCK // spec.block_rows
        pieces = [
            s.repeat_interleave(repeats, 0)[: -(-part.n // spec.block_rows)]
            for s, part in zip(pieces, parts, strict=True)
        ]
    return torch.cat([piece.to(device) for piece in pieces])


def _pack_nvfp4(parts: Sequence[Part], spec: WeightSpec, device: torch.device, into: Tensor | None) -> Tensor:
    width = -(-spec.k // NVFP4_GROUP) * NVFP4_GROUP // 2
    codes = _joined(
        [
            torch.nn.functional.pad(p.values, (0, width - p.values.shape[1])) if p.values.shape[1] < width else p.values
            for p in parts
        ],
        device,
    )
    scales = _joined([p.scales.view(torch.uint8) for p in parts if p.scales is not None], device).view(FP8)
    row_scales = _joined([p.global_scale.reshape(1).expand(p.n) for p in parts if p.global_scale is not None], device)
    into = (
        torch.empty(call(native._packed_size, list(spec)), dtype=torch.uint8, device=device) if into is None else into
    )
    call(native.pack, into, list(spec), codes, scales, row_scales)
    return into


def _as_bytes(floats: Tensor) -> Tensor:
    return floats.new_empty(floats.shape).view(torch.uint8)


def in_format(parts: Sequence[Part], format: str | None, device: torch.device) -> Sequence[Part]:
    """With floats quantised, if a format is given."""
    if format is None:
        return parts
    if format not in FORMATS:
        raise ValueError(f"pack: format is {format!r}, expected None or one of {', '.join(FORMATS)}")
    parts = [quantize_part(part, format, device) if part.format == DENSE else part for part in parts]
    if any(part.format != FORMATS[format] for part in parts):
        raise ValueError(f"pack: format is {format!r}, expected None for a weight that is quantised otherwise")
    return parts


@dataclass(frozen=True)
class Packer:
    """The options of `pack`. It leaves the weights still to be `settle`d."""

    activations: str
    gated: bool
    power_of_two: bool
    device: torch.device

    def plan(self, parts: Sequence[Part]) -> tuple[WeightSpec, list[Tensor]]:
        """The spec, and the scales that are kept beside the values."""
        spec = _spec_of(parts, self.gated, self.activations, self.power_of_two, self.device)
        floats = [_fp8_scales(parts, spec, self.device)] if spec.format in (FP8_ROWS, FP8_BLOCKS) else []
        if spec.activations and (input_scale := _input_scale(parts, self.device)) is not None:
            floats.append(input_scale)
        return spec, floats

    def check_out(self, parts: Sequence[Part], out: PackedWeight, stack: Sequence[int] = ()) -> None:
        spec, floats = self.plan(parts)
        if (out.spec, len(out.tensors)) != (spec, 1 + len(floats)):
            raise ValueError(
                f"pack: out has {out.spec} and {len(out.tensors)} tensors, expected {spec} and {1 + len(floats)}"
            )
        if out.shape[:-2] != tuple(stack):
            raise ValueError(f"pack: out has shape {list(out.shape)}, expected {[*stack, spec.n, spec.k]}")

    def one(self, parts: Sequence[Part], out: PackedWeight | None = None) -> PackedWeight:
        spec, floats = self.plan(parts)
        into = None if out is None else out.tensors[0]
        if spec.format == NVFP4:
            values = _pack_nvfp4(parts, spec, self.device, into)
        else:
            pieces = [p.values if spec.format == DENSE else p.values.view(torch.uint8) for p in parts]
            values = _joined(pieces, self.device, into)
        out = out or PackedWeight((values, *map(_as_bytes, floats)), spec)
        for own, given in zip(out.tensors[1:], floats, strict=True):
            own.view(torch.float32).copy_(given)
        return out

    def check_stack(self, entries: Sequence[Sequence[Part]], out: PackedWeight | None) -> None:
        if not entries:
            raise ValueError("pack: the stack is empty, expected at least one weight")
        specs = [_spec_of(parts, self.gated, self.activations, self.power_of_two, self.device) for parts in entries]
        for index, (spec, parts) in enumerate(zip(specs, entries, strict=True)):
            if (spec, parts[0].values.dtype) != (specs[0], entries[0][0].values.dtype):
                raise ValueError(
                    f"pack: entry {index} has {spec} in {parts[0].values.dtype}, "
                    f"expected {specs[0]} in {entries[0][0].values.dtype} as the first has"
                )
        if out is not None:
            self.check_out(entries[0], out, [len(entries)])

    def stack(self, entries: Sequence[Sequence[Part]], out: PackedWeight | None = None) -> PackedWeight:
        if out is None:
            first = self.one(entries[0])
            out = PackedWeight(tuple(t.new_empty((len(entries), *t.shape)) for t in first.tensors), first.spec)
        for index, parts in enumerate(entries):
            self.one(parts, out[index])
        return out

    def settle(self) -> None:
        """Makes what was packed ready on every stream."""
        if self.device.type == "cuda":
            fence(self.device)
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(self.device).synchronize()


def _is_stack(weight: Layer | Sequence[Layer]) -> bool:
    if isinstance(weight, Mapping):
        return any(weight[name].dim() == 3 for name in NAMES["values"] if name in weight)
    return isinstance(weight, Tensor) and weight.dim() == 3


def aliased(stack: object, gated: bool, device: torch.device) -> PackedWeight | None:
    """A stack of floats as it is, if it needs no copy."""
    if isinstance(stack, Tensor) and stack.device == device and stack.dtype in FLOATS:
        return PackedWeight((dense(stack.detach()),), WeightSpec(DENSE, stack.shape[1], stack.shape[2], int(gated)))
    return None


def pack(
    weight: Layer | Sequence[Layer],
    format: str | None = None,
    *,
    activations: str = "auto",
    gated: bool = False,
    power_of_two: bool = False,
    device: DeviceLike = None,
    out: PackedWeight | None = None,
) -> PackedWeight:
    """Prepares a weight for `linear`. It is ready on every stream when this returns.

    Args:
        weight: An [N, K] tensor, a layer's tensors under their names in the checkpoint, or a list of those to fuse
            along N, where each keeps its own scales. One 16-bit or FP8 tensor is aliased rather than copied.
            [heads, N, K] gives a weight for each head, whose activations stay 16-bit.
        format: Quantises floats: "fp8" with a scale for each row, "fp8-tensor" with one for each part, "fp8-block"
            with one for each 128 by 128, or "nvfp4".
        activations: The precision that `x` is multiplied in: "16bit", or the weight's own, "fp8" or "nvfp4". "auto"
            takes the weight's own if the device has tensor cores for it, but NVFP4 only with an `input_scale`. FP8
            activations use that, or else get a scale for each token, or with block scales for each 128 of its values.
        gated: Whether the first N / 2 rows are a gate for the others, as `linear(activation=)` needs.
        power_of_two: Round the scales that are measured for FP8 activations up to powers of two.
        device: Where the result goes; by default, where `weight` is.
        out: A weight of the same spec to overwrite, so that captured graphs see the new values.
    """
    layers = [weight] if isinstance(weight, Tensor | Mapping) else weight
    per_head = _is_stack(weight)
    parts = [read_part(layer) for layer in (unstack("weight", layers[0]) if per_head else layers)]
    if not parts:
        raise ValueError("pack: weight is an empty list, expected at least one part")
    device = out.device if out is not None else resolve_device(device or parts[0].values.device)
    if per_head and activations not in ("auto", "16bit"):
        raise ValueError(f"pack: activations is {activations!r}, expected '16bit' for a weight per head")
    packer = Packer("16bit" if per_head else activations, gated, power_of_two, device)
    if per_head:
        heads = [[part] for part in in_format(parts, format, device)]
        packer.check_stack(heads, out)
        out = (out is None and format is None and aliased(weight, gated, device)) or packer.stack(heads, out)
    else:
        quantized = in_format(parts, format, device)
        if out is not None:
            packer.check_out(quantized, out)
        out = packer.one(quantized, out)
    packer.settle()
    return out
