"""Weights in the form that `linear` reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from wootz._library import call, native
from wootz.ops._tensors import dense, expect_shape, result
from wootz.runtime import DeviceLike, fence, resolve_device

PLAIN, DENSE, NVFP4 = range(3)  # wootz::WeightFormat

NVFP4_GROUP = 16
NVFP4_RANGE = 6 * 448  # The largest code times the largest group scale.
FLOATS = (torch.bfloat16, torch.float16, torch.float32)

Part = Tensor | Mapping[str, Tensor]


class WeightSpec(NamedTuple):
    """Describes an [n, k] weight. It does not depend on the values."""

    format: int
    n: int
    k: int
    gated: int


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """`PackedWeight(w.tensors, w.spec)` rebuilds `w` without a copy. The layout is private: never store it."""

    tensors: tuple[Tensor, ...]
    spec: WeightSpec

    def __post_init__(self) -> None:
        object.__setattr__(self, "tensors", tuple(self.tensors))
        object.__setattr__(self, "spec", WeightSpec(*self.spec))

    @property
    def shape(self) -> tuple[int, int]:
        return self.spec.n, self.spec.k

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def dequantize(self, *, out: Tensor | None = None) -> Tensor:
        """The values that `linear` multiplies by, as float32 [N, K]."""
        out = result("dequantize", out, self.tensors[0], self.shape, torch.float32)
        if self.spec.format == DENSE:
            return out.copy_(self.tensors[0])
        call(native.dequantize, out, self.tensors[0], list(self.spec))
        return out


class _Source(NamedTuple):
    """A part of a weight, checked. It has scales if it is already quantised."""

    values: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1] * (1 if self.scales is None else 2)


def _expect_dtype(name: str, tensor: Tensor, *dtypes: torch.dtype) -> Tensor:
    if tensor.dtype not in dtypes:
        raise ValueError(f"pack: {name} has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")
    return tensor


def _read(part: Part) -> _Source:
    named = {"weight": part} if isinstance(part, Tensor) else part
    if unknown := set(named) - {"weight", "weight_scale", "weight_scale_2", "input_scale"}:
        raise ValueError(f"pack: the tensors {sorted(unknown)} belong to no supported format")
    needed = ["weight"] if set(named) <= {"weight"} else ["weight", "weight_scale", "weight_scale_2"]
    if missing := [name for name in needed if name not in named]:
        raise ValueError(f"pack: {missing[0]} is missing")
    weight = named["weight"].detach()
    if weight.dim() != 2:
        raise ValueError(f"pack: weight has shape {list(weight.shape)}, expected [N, K]")
    if "weight_scale" not in named:
        return _Source(_expect_dtype("weight", weight, *FLOATS))

    codes = _expect_dtype("weight", weight, torch.uint8, torch.float4_e2m1fn_x2).view(torch.uint8)
    scales = _expect_dtype("weight_scale", named["weight_scale"], torch.float8_e4m3fn)
    expect_shape("pack", "weight_scale", scales, (codes.shape[0], -(-2 * codes.shape[1] // NVFP4_GROUP)))
    global_scale = _expect_dtype("weight_scale_2", named["weight_scale_2"], *FLOATS)
    return _Source(codes, scales, expect_shape("pack", "weight_scale_2", global_scale.reshape(-1), (1,)))


def _global_scale(values: Tensor) -> Tensor:
    if values.numel() == 0:
        return values.new_zeros(1, dtype=torch.float32)
    low, high = torch.aminmax(values)
    largest = torch.maximum(-low, high).item()
    if not largest < float("inf"):
        raise ValueError(f"pack: weight holds {largest}, which cannot be quantised")
    return torch.tensor([largest / NVFP4_RANGE], dtype=torch.float32, device=values.device)


def _pack_nvfp4(sources: Sequence[_Source], out: PackedWeight) -> None:
    n, groups = out.spec.n, -(-out.spec.k // NVFP4_GROUP)
    codes = torch.empty((n, groups * NVFP4_GROUP // 2), dtype=torch.uint8, device=out.device)
    scales = torch.empty((n, groups), dtype=torch.float8_e4m3fn, device=out.device)
    row_scales = torch.empty(n, dtype=torch.float32, device=out.device)
    sizes = [source.shape[0] for source in sources]
    pieces = zip(sources, codes.split(sizes), scales.split(sizes), row_scales.split(sizes), strict=True)
    for (values, given_scales, global_scale), own_codes, own_scales, own_row_scales in pieces:
        if given_scales is None or global_scale is None:
            values = dense(values.to(out.device))
            call(native.quantize_nvfp4, own_codes, own_scales, values, global_scale := _global_scale(values))
        else:
            own_codes[:, : values.shape[1]].copy_(values)
            own_scales.copy_(given_scales)
        own_row_scales.copy_(global_scale)
    call(native.pack, out.tensors[0], list(out.spec), codes, scales, row_scales)


def _spec_of(sources: Sequence[_Source], format: str | None, gated: bool) -> WeightSpec:
    if format not in (None, "nvfp4"):
        raise ValueError(f"pack: format is {format!r}, expected None or 'nvfp4'")
    if len({source.shape[1] for source in sources}) != 1:
        raise ValueError(f"pack: the parts have shapes {[list(s.shape) for s in sources]}, expected one K")
    if format is None and len({source.values.dtype for source in sources}) != 1:
        raise ValueError(f"pack: the parts have dtypes {[s.values.dtype for s in sources]}, expected one")
    n = sum(source.shape[0] for source in sources)
    if gated and n % 2:
        raise ValueError(f"pack: the gated weight has {n} rows, expected an even number")
    quantized = format is not None or sources[0].scales is not None
    return WeightSpec(NVFP4 if quantized else DENSE, n, sources[0].shape[1], int(gated))


def pack(
    weight: Part | Sequence[Part],
    format: str | None = None,
    *,
    activations: str = "auto",
    gated: bool = False,
    device: DeviceLike = None,
    out: PackedWeight | None = None,
) -> PackedWeight:
    """Prepares a weight for `linear`. It is ready on every stream when this returns.

    Args:
        weight: An [N, K] tensor, a layer's tensors under their names in the checkpoint, or a list of those to fuse
            along N, where each keeps its own scales.
        format: "nvfp4" quantises floats. By default they are kept, and one tensor is aliased rather than copied.
        activations: The precision that `x` is multiplied in: "16bit", or "auto".
        gated: Whether the first N / 2 rows are a gate for the others, as `linear(activation=)` needs.
        device: Where the result goes; by default, where `weight` is.
        out: A weight of the same spec to overwrite, so that captured graphs see the new values.
    """
    if activations not in ("auto", "16bit"):
        raise ValueError(f"pack: activations is {activations!r}, expected 'auto' or '16bit'")
    sources = [_read(part) for part in ([weight] if isinstance(weight, Tensor | Mapping) else weight)]
    spec, first = _spec_of(sources, format, gated), sources[0].values
    device = out.device if out is not None else resolve_device(device or first.device)
    if out is not None and out.spec != spec:
        raise ValueError(f"pack: out has spec {out.spec}, expected {spec}")

    if spec.format == NVFP4:
        size = call(native._packed_size, list(spec))
        out = out or PackedWeight((torch.empty(size, dtype=torch.uint8, device=device),), spec)
        _pack_nvfp4(sources, out)
    elif out is None and len(sources) == 1:
        out = PackedWeight((dense(first.to(device)),), spec)
    else:
        out = out or PackedWeight((first.new_empty((spec.n, spec.k), device=device),), spec)
        for source, own_rows in zip(sources, out.tensors[0].split([s.shape[0] for s in sources]), strict=True):
            own_rows.copy_(source.values)

    if device.type == "cuda":
        fence(device)
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()
    return out
