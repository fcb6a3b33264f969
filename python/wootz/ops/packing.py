"""`pack`, which checks and fuses a weight's parts and settles its precision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from wootz._tensors import dense, expect_dims
from wootz.formats import UNQUANTIZED, Layer, in_format, made_alike, read_part
from wootz.formats.format import FLOATS, NAMES, PRECISIONS, Part, WeightSpec
from wootz.formats.lossless import LOSSLESS
from wootz.ops.weights import PackedWeight, prefetchable
from wootz.runtime import DeviceLike, fence, has_blackwell_kernel, info, is_batch_invariant, resolve_device


def _gainful_precisions(op: str, device: torch.device) -> list[str]:
    """The activations that some kernel of the op that is on multiplies faster than 16-bit ones."""
    about = info(device)
    gainful = [own for own in PRECISIONS if has_blackwell_kernel(about, op, own) and not is_batch_invariant()]
    # Beside `tcgen05`, the portable kernels' FP8 instruction goes through float16.
    return gainful + ["fp8"] * ("fp8_mma" in about["features"] and "tcgen05" not in about["features"])


def lossless_gains_from(device: torch.device, dtype: torch.dtype) -> float:
    """The values that a weight must have to be faster in the lossless format.

    A small one is bound by latency. Without `wgmma`, prompts would lose to cuBLAS.
    """
    about = info(device)
    gains = dtype == torch.bfloat16 and "wgmma" in about["features"] and "sm90a_linear" not in about["off"]
    return 8e6 if gains else math.inf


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


def refuse_packed(op: str, given: object) -> None:
    """At any depth of lists."""
    if isinstance(given, PackedWeight):
        raise TypeError(
            f"{op}: a weight is packed already, expected a tensor or a layer's tensors by name. To fuse weights, pass "
            "the originals in one list, as in pack([q, k, v], format). `w.dequantize()` gives a packed one's values"
        )
    for own in given if isinstance(given, list | tuple) else ():
        refuse_packed(op, own)


def unstack(name: str, stack: Layer) -> list[Layer]:
    """The layers along the first dimension of a tensor, or of all of a layer's tensors."""
    if isinstance(stack, Tensor):
        expect_dims("pack", name, stack, "count", "N", "K")
        return list(stack)
    counts = {tensor.shape[:1] for tensor in stack.values()}
    if len(counts) != 1 or () in counts:
        shapes = {own: list(tensor.shape) for own, tensor in stack.items()}
        raise ValueError(f"pack: {name} has shapes {shapes}, expected one first dimension")
    return [dict(zip(stack, tensors, strict=True)) for tensors in zip(*stack.values(), strict=True)]


@dataclass(frozen=True)
class Packer:
    """The options of `pack`. It leaves the weights still to be `settle`d."""

    activations: str
    gated: bool
    power_of_two: bool
    device: torch.device
    copy: bool
    op: str = "linear"  # That takes the weights.

    @cached_property
    def _gainful(self) -> list[str]:
        return _gainful_precisions(self.op, self.device)

    def _precision(self, part: Part) -> str:
        own = part.format.precision
        if self.activations == "auto":
            wanted = part.input_scale is not None or not part.format.needs_calibration
            return own if wanted and own in self._gainful else "16bit"
        if self.activations not in ("16bit", own):
            expected = " or ".join(map(repr, dict.fromkeys(("auto", "16bit", own))))
            raise ValueError(f"pack: activations is {self.activations!r}, expected {expected} for this weight")
        return self.activations

    def _spec_of(self, parts: Sequence[Part]) -> WeightSpec:
        if len({part.k for part in parts}) != 1:
            raise ValueError(f"pack: the parts have shapes {[[part.n, part.k] for part in parts]}, expected one K")
        if len({(part.format, part.values.dtype) for part in parts}) != 1:
            raise ValueError("pack: the parts have different formats or dtypes, expected one")
        *starts, n = accumulate((part.n for part in parts), initial=0)
        if self.gated and n % 2:
            raise ValueError(f"pack: the gated weight has {n} rows, expected an even number")
        format, precision = parts[0].format, self._precision(parts[0])
        rounds = self.power_of_two and precision == "fp8" and parts[0].input_scale is None
        options = int(self.gated), PRECISIONS.index(precision), format.block_rows(starts), int(rounds)
        return WeightSpec(format.code, n, parts[0].k, *options, parts[0].group, int(parts[0].zeros is not None))

    def stays_plain(self, entries: Sequence[Sequence[Part]], out: PackedWeight | None) -> bool:
        """Whether weights that were to be lossless do not fit, or are to overwrite some that did not."""
        if entries[0][0].format is not LOSSLESS:
            return False
        if out is not None and out.is_plain:
            return True
        fits = LOSSLESS.fits([(parts, self._spec_of(parts)) for parts in entries], self.device)
        if out is not None and not fits:
            raise ValueError(
                "pack: the weight has too many outliers to be lossless, as the one that it is to replace is"
            )
        return not fits

    def plan(self, parts: Sequence[Part]) -> tuple[WeightSpec, list[Tensor]]:
        """The spec, and the scales that are kept beside the values."""
        spec, format = self._spec_of(parts), parts[0].format
        floats = [format.pack_scales(parts, spec, self.device)] if format.scales_apart else []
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
        values = parts[0].format.pack(parts, spec, self.device, None if out is None else out.tensors[0], self.copy)
        out = out or PackedWeight((values, *(own.new_empty(own.shape).view(torch.uint8) for own in floats)), spec)
        for own, given in zip(out.tensors[1:], floats, strict=True):
            own.view(torch.float32).copy_(given)
        return out

    def check_stack(self, entries: Sequence[Sequence[Part]], out: PackedWeight | None) -> None:
        if not entries:
            raise ValueError("pack: the stack is empty, expected at least one weight")
        specs = [self._spec_of(parts) for parts in entries]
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

    def borrowed(self, stack: object) -> PackedWeight | None:
        """A stack of floats as it is, if no copy is wanted or needed."""
        if self.copy or not (isinstance(stack, Tensor) and stack.device == self.device and stack.dtype in FLOATS):
            return None
        return prefetchable(dense(stack.detach()), self.gated)

    def settle(self) -> None:
        """Makes what was packed ready on every stream."""
        if self.device.type == "cuda":
            fence(self.device)
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(self.device).synchronize()


def as_plain(entries: Sequence[Sequence[Part]]) -> list[list[Part]]:
    return [[part._replace(format=UNQUANTIZED) for part in parts] for parts in entries]


def _is_stack(weight: Layer | Sequence[Layer]) -> bool:
    if isinstance(weight, Mapping):
        return any(weight[name].dim() == 3 for name in NAMES["values"] if name in weight)
    return isinstance(weight, Tensor) and weight.dim() == 3


def pack(
    weight: Layer | Sequence[Layer],
    format: str | None = None,
    *,
    activations: str = "auto",
    gated: bool = False,
    power_of_two: bool = False,
    device: DeviceLike = None,
    out: PackedWeight | None = None,
    copy: bool = True,
) -> PackedWeight:
    """Prepares a weight for `linear`. It is ready on every stream when this returns.

    Args:
        weight: An [N, K] tensor, a layer's tensors under their names in the checkpoint, or a list of those to fuse
            along N, where each keeps its own scales.
            [heads, N, K] gives a weight for each head, whose activations stay 16-bit.
        format: Quantises floats: "fp8" with a scale for each row, "fp8-tensor" with one for each part, "fp8-block"
            with one for each 128 by 128, "nvfp4", "mxfp4", or "int4" with a zero point and a scale for each 128 of a
            row. "lossless" keeps every bit of bfloat16 in about 12, and a weight that does not fit stays plain.
        activations: The precision that `x` is multiplied in: "16bit", or the weight's own, "fp8" or "nvfp4". "auto"
            takes the weight's own if a kernel that is on gains from it, but NVFP4 only with an `input_scale`. FP8
            activations use that, or else get a scale for each token, or with block scales for each 128 of its values.
        gated: Whether the first N / 2 rows are a gate for the others, as `linear(activation=)` needs.
        power_of_two: Round the scales that are measured for FP8 activations up to powers of two.
        device: Where the result goes; by default, where `weight` is.
        out: A weight of the same spec to overwrite, so that captured graphs see the new values.
        copy: Without it, one 16-bit or FP8 tensor on the device is used where it lies, and `out=` writes there.
    """
    refuse_packed("pack", weight)
    layers = [weight] if isinstance(weight, Tensor | Mapping) else weight
    per_head = _is_stack(weight)
    parts = [read_part(layer) for layer in (unstack("weight", layers[0]) if per_head else layers)]
    if not parts:
        raise ValueError("pack: weight is an empty list, expected at least one part")
    device = out.device if out is not None else resolve_device(device or parts[0].values.device)
    if per_head and activations not in ("auto", "16bit"):
        raise ValueError(f"pack: activations is {activations!r}, expected '16bit' for a weight per head")
    packer = Packer("16bit" if per_head else activations, gated, power_of_two, device, copy)
    converted = in_format(parts, format, device)
    entries = made_alike([[part] for part in converted] if per_head else [converted])
    if packer.stays_plain(entries, out):
        entries, format = as_plain(entries), None
    if per_head:
        packer.check_stack(entries, out)
        out = (out is None and format is None and packer.borrowed(weight)) or packer.stack(entries, out)
    else:
        if out is not None:
            packer.check_out(entries[0], out)
        out = packer.one(entries[0], out)
    packer.settle()
    return out
