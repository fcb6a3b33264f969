"""Row-major E4M3 codes, with a float32 scale for each row or for each block."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from wootz.formats.format import FLOATS, Format, Part, Stored, WeightSpec
from wootz.formats.quantize import FP8, FP8_BLOCK, FP8_RANGE, Quantizer, quantize
from wootz.formats.schemes import Declared


def _scales(layer: Stored) -> Tensor:
    return layer.tensor("scales", *FLOATS, torch.float8_e8m0fnu).float()


def _blocks(values: Tensor) -> tuple[int, int]:
    return -(-values.shape[0] // FP8_BLOCK), -(-values.shape[1] // FP8_BLOCK)


class Fp8(Format):
    code, dtypes, bits, precision, scales_apart = 3, (FP8,), 8, "fp8", True
    names: tuple[str, ...] = ("fp8", "fp8-tensor")

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        scales, (n, k) = _scales(layer), values.shape
        if scales.numel() != 1 and scales.shape not in ((n,), (n, 1)):
            expected = f"[1], [{n}, 1] or {list(_blocks(values))}"
            raise ValueError(f"pack: {layer.name('scales')} has shape {list(scales.shape)}, expected {expected}")
        return Part(self, k, values, scales.reshape(-1).expand(n))

    def quantize(self, values: Tensor, name: str) -> Part:
        codes, scales = quantize(values, name)
        return Part(self, values.shape[1], codes, scales.reshape(-1).expand(len(values)))

    def store(self, values: Tensor, declared: Declared) -> dict[str, Tensor]:
        codes, scales = quantize(values, name := str(declared.format))
        return {"weight": codes, "weight_scale": scales.reshape(()) if name == "fp8-tensor" else scales}

    def quantizer(self, input_scale: Tensor | None, power_of_two: bool) -> Quantizer:
        return Quantizer(self.names[0] if input_scale is None else "fp8-tensor", input_scale, power_of_two=power_of_two)


class Fp8Block(Fp8):
    code, names, block = 4, ("fp8-block",), (FP8_BLOCK, FP8_BLOCK)

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        scales, (rows, columns) = _scales(layer), _blocks(values)
        is_grid = scales.shape == (rows, columns) and (scales.numel() > 1 or "inv" in layer.name("scales"))
        if not is_grid and scales.shape != (rows, 1, columns, 1):
            return None
        return Part(self, values.shape[1], values, scales.reshape(rows, columns))

    def quantize(self, values: Tensor, name: str) -> Part:
        (n, k), (rows, columns) = values.shape, _blocks(values)
        sizes = torch.nn.functional.pad(values, (0, -k % FP8_BLOCK, 0, -n % FP8_BLOCK)).abs_()
        largest = sizes.view(rows, FP8_BLOCK, columns, FP8_BLOCK).amax((1, 3)).double().clamp(min=1e-10)
        return Part(self, k, *quantize(values, name, scale=(largest / FP8_RANGE).float()))

    def store(self, values: Tensor, declared: Declared) -> dict[str, Tensor]:
        part = self.quantize(values, self.names[0])
        assert part.scales is not None
        return {"weight": part.values, "weight_scale_inv": part.scales}

    def block_rows(self, starts: Sequence[int]) -> int:
        return math.gcd(FP8_BLOCK, *starts)

    def pack_scales(self, parts: Sequence[Part], spec: WeightSpec, to: torch.device) -> Tensor:
        repeats, each = FP8_BLOCK // spec.block_rows, [(p.n, p.scales) for p in parts if p.scales is not None]
        return torch.cat([own.repeat_interleave(repeats, 0)[: -(-n // spec.block_rows)].to(to) for n, own in each])
