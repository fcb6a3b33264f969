"""The list of weight formats, and the step from a layer's tensors to one of them."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from wootz._tensors import is_readable
from wootz.formats.dense import Dense
from wootz.formats.format import ALL_NAMES, PRECISIONS, Format, Part, Stored, WeightSpec
from wootz.formats.fp8 import Fp8, Fp8Block
from wootz.formats.int4 import AWQ, Int4, with_zeros
from wootz.formats.lossless import LOSSLESS
from wootz.formats.mxfp4 import Mxfp4
from wootz.formats.nvfp4 import Nvfp4
from wootz.formats.quantize import FP8

UNQUANTIZED = Dense()
# In the order in which they are offered a layer.
_READERS = UNQUANTIZED, Fp8Block(), Fp8(), Mxfp4(), Nvfp4(), AWQ, Int4(), LOSSLESS
FORMATS: dict[int, Format] = {own.code: own for own in _READERS}
BY_NAME = dict(sorted((name, own) for own in FORMATS.values() for name in own.names))

Layer = Tensor | Mapping[str, Tensor]


def format_of(spec: WeightSpec) -> Format:
    format = FORMATS.get(spec.format or UNQUANTIZED.code)
    if format is None or (spec.activations and spec.activations != PRECISIONS.index(format.precision)):
        raise ValueError(f"the weight has {spec}, expected a format that `pack` gives, with activations 0 or its own")
    return format


def _check_scales(part: Part) -> None:
    if not is_readable(part.values):
        return
    for name, scales in (("weight_scale", part.scales), ("the global weight scale", part.global_scale)):
        if scales is not None and scales.numel():
            # NaN has the largest code of FP8 and of an exponent, and bytes are quicker to search than floats.
            nan = 0x7F if scales.dtype == FP8 else 0xFF
            finite = (scales.view(torch.uint8) & nan).max() < nan if scales.itemsize == 1 else scales.isfinite().all()
            if not finite:
                raise ValueError(f"pack: {name} holds NaN or infinity, expected finite numbers")


def read_part(given: Layer | Part) -> Part:
    if isinstance(given, Part):
        return given
    layer = Stored({"weight": given} if isinstance(given, Tensor) else given)
    if unknown := set(layer.named) - set(ALL_NAMES):
        raise ValueError(f"pack: the tensors {sorted(unknown)} belong to no supported format")
    name, values = layer.name("values"), layer.tensor("values")
    if values.dim() != 2:
        raise ValueError(f"pack: {name} has shape {list(values.shape)}, expected [N, K]")
    for format in _READERS:
        if values.dtype in format.dtypes and (part := format.read(layer, values)):
            _check_scales(part)
            unknown_roles = ("global_scale",) if format.free_groups else ("zeros", "order", "shape")
            if role := next(filter(layer.has, unknown_roles), None):
                raise ValueError(f"pack: {layer.name(role)} is given, expected none beside {name} of {values.dtype}")
            return part._replace(input_scale=layer.scalar("input_scale")) if layer.has("input_scale") else part
    fitting = {str(t): 0 for own in FORMATS.values() if own.quantized == (len(layer.named) > 1) for t in own.dtypes}
    raise ValueError(f"pack: {name} has dtype {values.dtype}, expected {' or '.join(fitting)}")


def made_alike(entries: Sequence[Sequence[Part]]) -> list[list[Part]]:
    """INT4 parts that are packed together take groups that are short enough for all, and zero points if any has."""
    group = math.gcd(*(part.group for parts in entries for part in parts))
    zeros = any(part.zeros is not None for parts in entries for part in parts)

    def alike(part: Part) -> Part:
        return (with_zeros(part) if zeros else part).regrouped(group) if part.format.free_groups else part

    return [[alike(part) for part in parts] for parts in entries]


def in_format(parts: Sequence[Part], name: str | None, device: torch.device) -> Sequence[Part]:
    """With floats quantised, if a format is named."""
    if name is None:
        return parts
    if name not in BY_NAME:
        raise ValueError(f"pack: format is {name!r}, expected None or one of {', '.join(BY_NAME)}")
    if any(part.format.quantized and part.format.code != BY_NAME[name].code for part in parts):
        raise ValueError(f"pack: format is {name!r}, expected None for a weight that is quantised otherwise")

    def quantized(values: Tensor) -> Part:
        if (
            name not in LOSSLESS.names
            and values.numel()
            and not all(bound.isfinite() for bound in torch.aminmax(values))
        ):
            raise ValueError("pack: weight holds NaN or infinity, which cannot be quantised")
        return BY_NAME[name].quantize(values, name)

    return [part if part.format.quantized else quantized(part.values.to(device)) for part in parts]
