"""One layer's weight before it is packed: from a checkpoint's tensors, whoever named them, or by quantising floats."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.ops._tensors import expect_dims, expect_shape
from wootz.ops.quantize import FP8, FP8_BLOCK, FP8_RANGE, NVFP4_GROUP, Quantizer, quantize
from wootz.ops.weights import DENSE, FP8_BLOCKS, FP8_ROWS, NVFP4

Layer = Tensor | Mapping[str, Tensor]

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FORMATS = {"fp8": FP8_ROWS, "fp8-tensor": FP8_ROWS, "fp8-block": FP8_BLOCKS, "nvfp4": NVFP4}

# By role, the names that ModelOpt, compressed-tensors and DeepSeek use. Those with "global" in them hold reciprocals.
NAMES = {
    "values": ("weight", "weight_packed"),
    "scales": ("weight_scale", "weight_scale_inv"),
    "global_scale": ("weight_scale_2", "weight_global_scale"),
    "input_scale": ("input_scale", "input_global_scale"),
}
ALL_NAMES = tuple(name for names in NAMES.values() for name in names)


class Part(NamedTuple):
    format: int
    k: int
    values: Tensor
    scales: Tensor | None = None  # FP8: float32 [N] or by blocks. NVFP4: float8 [N, groups].
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None

    @property
    def n(self) -> int:
        return self.values.shape[0]

    def cut(self, dim: int, start: int, end: int) -> "Part":
        """Some of its rows (`dim` 0) or columns (1), with their scales."""
        block = {FP8_BLOCKS: FP8_BLOCK, NVFP4: NVFP4_GROUP if dim else 1}.get(self.format, 1)
        if start % block or (end % block and end != (self.n, self.k)[dim]):
            raise ValueError(f"pack: a cut from {start} to {end} splits a block of {block} that shares a scale")
        per_value = 2 if self.format == NVFP4 and dim else 1
        values, scales = self.values.narrow(dim, start // per_value, -((start - end) // per_value)), self.scales
        if scales is not None and dim < scales.dim():
            scales = scales.narrow(dim, start // block, -((start - end) // block))
        return self._replace(k=end - start if dim else self.k, values=values, scales=scales)


def _expect_dtype(name: str, tensor: Tensor, *dtypes: torch.dtype) -> Tensor:
    if tensor.dtype not in dtypes:
        raise ValueError(f"pack: {name} has dtype {tensor.dtype}, expected {' or '.join(map(str, dtypes))}")
    return tensor


def _scalar(name: str, tensor: Tensor) -> Tensor:
    value = expect_shape("pack", name, _expect_dtype(name, tensor, *FLOATS).reshape(-1), (1,)).float()
    return 1 / value if "global" in name else value


def _fp8(values: Tensor, name: str, scales: Tensor) -> Part:
    n, k = values.shape
    blocks = (-(-n // FP8_BLOCK), -(-k // FP8_BLOCK))
    scales = _expect_dtype(name, scales, *FLOATS, torch.float8_e8m0fnu).float()
    if scales.shape == (blocks[0], 1, blocks[1], 1) or (
        scales.shape == blocks and (scales.numel() > 1 or "inv" in name)
    ):
        return Part(FP8_BLOCKS, k, values, scales.reshape(blocks))
    if scales.numel() == 1 or scales.shape in ((n,), (n, 1)):
        return Part(FP8_ROWS, k, values, scales.reshape(-1).expand(n))
    raise ValueError(f"pack: {name} has shape {list(scales.shape)}, expected [1], [{n}, 1] or {list(blocks)}")


def _check_scales(part: Part) -> Part:
    if part.values.is_meta or (part.values.is_cuda and torch.cuda.is_current_stream_capturing()):
        return part
    for name, scales in (("weight_scale", part.scales), ("the global weight scale", part.global_scale)):
        if scales is not None and scales.numel():
            # NaN has FP8's largest code, and bytes are quicker to search than floats.
            finite = (scales.view(torch.uint8) & 0x7F).max() < 0x7F if scales.dtype == FP8 else scales.isfinite().all()
            if not finite:
                raise ValueError(f"pack: {name} holds NaN or infinity, expected finite numbers")
    return part


def read_part(layer: Layer | Part) -> Part:
    if isinstance(layer, Part):
        return layer
    named = {"weight": layer} if isinstance(layer, Tensor) else layer
    if unknown := set(named) - set(ALL_NAMES):
        raise ValueError(f"pack: the tensors {sorted(unknown)} belong to no supported format")

    def find(role: str) -> tuple[str, Tensor]:
        found = [(name, named[name].detach()) for name in NAMES[role] if name in named]
        if len(found) != 1:
            raise ValueError(f"pack: the layer has {sorted(named)}, expected one of {' or '.join(NAMES[role])}")
        return found[0]

    name, values = find("values")
    if values.dim() != 2:
        raise ValueError(f"pack: {name} has shape {list(values.shape)}, expected [N, K]")
    if len(named) == 1 and values.dtype in FLOATS:
        return Part(DENSE, values.shape[1], values)
    if len(named) == 1 and values.dtype not in (FP8, torch.uint8):
        _expect_dtype(name, values, *FLOATS)
    if _expect_dtype(name, values, FP8, torch.uint8, torch.float4_e2m1fn_x2).dtype == FP8:
        part = _fp8(values, *find("scales"))
    else:
        (name, scales), k = find("scales"), 2 * values.shape[1]
        expect_shape("pack", name, _expect_dtype(name, scales, FP8), (values.shape[0], -(-k // NVFP4_GROUP)))
        part = Part(NVFP4, k, values.view(torch.uint8), scales, _scalar(*find("global_scale")))
    part = _check_scales(part)
    return part._replace(input_scale=_scalar(*find("input_scale"))) if set(named) & set(NAMES["input_scale"]) else part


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


def _block_scales(values: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % FP8_BLOCK, 0, -values.shape[0] % FP8_BLOCK)).abs_()
    blocks = padded.view(padded.shape[0] // FP8_BLOCK, FP8_BLOCK, padded.shape[1] // FP8_BLOCK, FP8_BLOCK)
    return (blocks.amax((1, 3)).double().clamp(min=1e-10) / FP8_RANGE).float()


def quantize_part(part: Part, format: str, device: torch.device) -> Part:
    values = part.values.to(device)
    if values.numel() and not all(bound.isfinite() for bound in torch.aminmax(values)):
        raise ValueError("pack: weight holds NaN or infinity, which cannot be quantised")
    quantized = quantize(values, Quantizer(format, _block_scales(values) if format == "fp8-block" else None))
    scales = quantized.scales.reshape(-1).expand(part.n) if FORMATS[format] == FP8_ROWS else quantized.scales
    return Part(FORMATS[format], part.k, quantized.data, scales, quantized.global_scale)
