"""Quantised activations, from `quantize` or from the ops that take `quantize=`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_rows, expect_shape, result, rows, writable_rows, write_back

FP8 = torch.float8_e4m3fn
FP8_RANGE, NVFP4_RANGE = 448, 6 * 448
FP8_BLOCK, NVFP4_GROUP = 128, 16
FORMATS = ("fp8", "fp8-tensor", "fp8-block", "nvfp4")

_STATIC, _TOKEN, _GROUP, _NVFP4 = range(1, 5)  # wootz::Quantization


@dataclass(frozen=True, eq=False)
class Quantizer:
    """A format and its options. A value is its code times its scale.

    Attributes:
        format: "fp8" has a scale for each token, "fp8-tensor" one for all, and "fp8-block" one for each `group` of a
            token's values. "nvfp4" has an FP8 scale for each 16, and a global one.
        scale: A float32 tensor that is used instead of measuring: the scale for all, or NVFP4's global one. For
            "fp8-block" it has one for each block of `group` by `group`.
        limit: A float32 tensor that caps the maximum from which an FP8 token's or group's scale is measured.
        power_of_two: Round measured FP8 scales of tokens or groups up to powers of two.
        swizzled: Lay NVFP4's scales out as Blackwell's tensor cores take them, padded to multiples of [128, 4].
    """

    format: str
    scale: Tensor | None = None
    group: int = FP8_BLOCK
    limit: Tensor | None = None
    power_of_two: bool = False
    swizzled: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"quantize: format is {self.format!r}, expected one of {', '.join(FORMATS)}")
        if self.group < 1:
            raise ValueError(f"quantize: group is {self.group}, expected 32, 64 or 128")
        if self.group != FP8_BLOCK and self.format != "fp8-block":
            raise ValueError(f"quantize: group is {self.group}, expected it only with 'fp8-block'")
        if self.limit is not None and (self.scale is not None or self.format not in ("fp8", "fp8-block")):
            raise ValueError("quantize: limit is given, expected it only for FP8 scales of tokens or groups")

    @property
    def spans_tokens(self) -> bool:
        """Whether it measures one scale over all the tokens."""
        return self.scale is None and self.format in ("fp8-tensor", "nvfp4")

    @property
    def is_fp8_by_rows(self) -> bool:
        """Whether its `data` and `scales` say all, and a token's depend on no other."""
        return self.format != "nvfp4" and not self.spans_tokens

    def empty(self, like: Tensor, shape: Sequence[int]) -> "Quantized":
        """For an op's `out`."""
        return _allocate(self, like, shape, _scalar("quantize", "scale", self.scale))


@dataclass(frozen=True, eq=False)
class Quantized:
    """Unpacks as `data, scales`.

    Attributes:
        data: float8_e4m3fn [..., width], or for NVFP4 uint8 [..., 8 * ceil(width / 16)], even values in the low half.
        scales: [tokens or 1, groups or 1]: float32, or for NVFP4 float8_e4m3fn. FP8 groups' lie token by token in
            memory, which `linear` reads fastest.
        global_scale: NVFP4's, float32.
        dtype: What the values were, and the default for the result of `linear`.
    """

    data: Tensor
    scales: Tensor
    global_scale: Tensor | None = None
    swizzled: bool = False
    dtype: torch.dtype = torch.bfloat16

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.data, self.scales))


def _scalar(op: str, name: str, tensor: Tensor | None) -> Tensor | None:
    if tensor is not None and not isinstance(tensor, Tensor):
        raise ValueError(f"{op}: {name} is {tensor!r}, expected a float32 tensor, which a captured graph reads anew")
    return tensor.reshape(1, 1) if tensor is not None and tensor.numel() == 1 and tensor.dim() < 2 else tensor


def as_quantizer(op: str, format: str | Quantizer, scale: Tensor | None) -> Quantizer:
    quantizer = Quantizer(format) if isinstance(format, str) else format
    return quantizer if scale is None else replace(quantizer, scale=_scalar(op, "scale", scale))


def new_fp8_scales(like: Tensor, tokens: int, groups: int) -> Tensor:
    """[tokens, groups], token by token in columns that TMA can move."""
    return like.new_empty_strided((tokens, groups), (1, -(-tokens // 4) * 4), dtype=torch.float32)


def _allocate(q: Quantizer, like: Tensor, shape: Sequence[int], scale: Tensor | None) -> Quantized:
    tokens, width = prod(shape[:-1]), shape[-1]
    if q.format == "nvfp4":
        groups = -(-width // NVFP4_GROUP)
        data = like.new_empty((*shape[:-1], groups * NVFP4_GROUP // 2), dtype=torch.uint8)
        extents = (-(-tokens // 128) * 128, -(-groups // 4) * 4) if q.swizzled else (tokens, groups)
        return Quantized(data, like.new_empty(extents, dtype=FP8), scale, q.swizzled, like.dtype)
    if scale is None:
        groups = -(-width // q.group) if q.format == "fp8-block" else 1
        scale = new_fp8_scales(like, tokens, groups)
    return Quantized(like.new_empty(shape, dtype=FP8), scale, dtype=like.dtype)


def emit(
    op: str,
    kernel: Callable[..., None],
    like: Tensor,
    shape: Sequence[int],
    format: str | Quantizer | None,
    scale: Tensor | None,
    out: Tensor | Quantized | None,
) -> Any:
    """Gives an op's result of `shape`, quantised if asked. `kernel(out, recipe, scales, scale)` writes its rows."""
    if out is not None and isinstance(out, Quantized) == (format is None):
        raise ValueError(
            f"{op}: out is a {type(out).__name__}, expected a {'Tensor' if format is None else 'Quantized'}"
        )
    if format is None:
        if scale is not None:
            raise ValueError(f"{op}: scale is given, expected it only with quantize=")
        plain = result(op, out if isinstance(out, Tensor) else None, like, shape)
        kernel(written := writable_rows(plain), [], None, None)
        return write_back(plain, written)

    q = as_quantizer(op, format, scale)
    scale, target = _scalar(op, "scale", q.scale), out if isinstance(out, Quantized) else None
    if q.spans_tokens:
        return quantize(emit(op, kernel, like, shape, None, None, None), q, out=target)
    own = _allocate(q, like, shape, scale) if target is None else target
    if target is not None:
        expect_shape(op, "out", own.data, (*shape[:-1], own.data.shape[-1] if own.data.dim() else 0))
    if q.format == "nvfp4":
        recipe, scales = [_NVFP4, 0, 0], own.scales
    elif scale is not None:
        group = q.group if q.format == "fp8-block" else 0
        recipe, scales = [_STATIC, group, group], None
    else:
        recipe, scales = [_GROUP, 0, q.group] if q.format == "fp8-block" else [_TOKEN, 0, 0], own.scales
    given = _scalar(op, "limit", q.limit) if scale is None else scale
    kernel(written := writable_rows(own.data), [*recipe, int(q.power_of_two), int(q.swizzled)], scales, given)
    write_back(own.data, written)
    if target is None:
        return own
    kept = own.global_scale if q.format == "nvfp4" else own.scales
    if scale is not None and kept is not None and kept is not scale and kept is not q.scale:
        kept.copy_(scale.reshape(kept.shape))
    return own


def quantize(
    x: Tensor, format: str | Quantizer, *, scale: Tensor | None = None, out: Quantized | None = None
) -> Quantized:
    """Quantises `x` [..., width] to a format that `Quantizer` describes. Codes round to nearest, and saturate."""
    expect_rows("quantize", x)
    q, x_rows = as_quantizer("quantize", format, scale), rows(x)
    if q.spans_tokens:
        q = replace(q, scale=x.new_empty((1, 1), dtype=torch.float32))
        call(native.tensor_scale, q.scale, x_rows, NVFP4_RANGE if q.format == "nvfp4" else FP8_RANGE)

    def kernel(codes: Tensor, *quantizer: Any) -> None:
        call(native.quantize, codes, x_rows, *quantizer)

    quantized: Quantized = emit("quantize", kernel, x, x.shape, q, None, out)
    return quantized


def fused_scale(op: str, format: str | Quantizer | None, out: Tensor | None) -> Tensor | None:
    """For an op whose kernels write FP8 by one given scale, and no other format: that scale, if it is what is asked."""
    if format is None:
        return None
    if out is not None:
        raise ValueError(f"{op}: out is given, expected none with quantize=")
    q = as_quantizer(op, format, None)
    return _scalar(op, "scale", q.scale) if q.format in ("fp8", "fp8-tensor") else None


def widen_nvfp4(x: Quantized, width: int, dtype: torch.dtype) -> Tensor:
    """Codes times their groups' scales, as [tokens, width]. That is exact in any dtype."""
    codes = rows(x.data)
    out = codes.new_empty((codes.shape[0], width), dtype=dtype)
    call(native.widen_nvfp4, out, codes, dense(x.scales), x.swizzled)
    return out


def _laid_out(scales: Tensor) -> Tensor:
    """Block scales as `quantize` writes them, which the fastest kernel needs."""
    if scales.dim() < 2:
        return scales.reshape(-1, 1)
    if scales.dim() > 2 or scales.dtype != torch.float32 or scales.shape[1] < 2:
        return scales
    if scales.stride(1) % 4 == 0 and (scales.shape[0] == 1 or scales.stride(0) == 1):
        return scales
    return new_fp8_scales(scales, *scales.shape).copy_(scales)


class Operand(NamedTuple):
    """`x` as kernels take it."""

    rows: Tensor
    scales: Tensor | None = None
    group_scales: Tensor | None = None
    swizzled: bool = False


def quantized_operand(op: str, x: Quantized, wanted: Quantizer | None) -> Operand:
    """For a weight whose activations go through `wanted`."""
    if wanted is None:
        raise ValueError(f"{op}: x is quantised, expected floats for a weight that was packed for 16-bit activations")
    if wanted.format != "nvfp4":
        return Operand(rows(x.data), _laid_out(x.scales))
    if x.data.dtype == FP8 or (scale := wanted.scale if x.global_scale is None else x.global_scale) is None:
        raise ValueError(f"{op}: x has no global scale, expected NVFP4 activations")
    return Operand(rows(x.data), scale.reshape(-1, 1), dense(x.scales), x.swizzled)
