"""E2M1 codes, with an E4M3 scale for each 16 and a float32 one for all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wootz._tensors import expect_shape
from wootz.formats.format import Part, Private, Stored, joined
from wootz.formats.quantize import FP8, NVFP4_GROUP, Quantizer, quantize
from wootz.formats.schemes import Declared


class Nvfp4(Private):
    code, dtypes, bits, names = 2, (torch.uint8, torch.float4_e2m1fn_x2), 4.5, ("nvfp4",)
    precision, needs_calibration = "nvfp4", True  # Four bits cost accuracy.
    block, per_element = (1, NVFP4_GROUP), (1, 2)

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        scales, k = layer.tensor("scales", FP8), 2 * values.shape[1]
        expect_shape("pack", layer.name("scales"), scales, (len(values), -(-k // NVFP4_GROUP)))
        return Part(self, k, values.view(torch.uint8), scales, layer.scalar("global_scale"))

    def quantize(self, values: Tensor, name: str) -> Part:
        result = quantize(values, name)
        return Part(self, values.shape[1], result.data, result.scales, result.global_scale)

    def store(self, values: Tensor, declared: Declared) -> dict[str, Tensor]:
        part = self.quantize(values, self.names[0])
        assert part.scales is not None and part.global_scale is not None
        return {"weight": part.values, "weight_scale": part.scales, "weight_scale_2": part.global_scale.reshape(())}

    def quantizer(self, input_scale: Tensor | None, power_of_two: bool) -> Quantizer:
        return Quantizer("nvfp4", input_scale, swizzled=True)

    def operands(self, parts: Sequence[Part], to: torch.device) -> dict[str, Tensor]:
        width, each = -(-parts[0].k // NVFP4_GROUP) * NVFP4_GROUP // 2, [part.values for part in parts]
        codes = joined([torch.nn.functional.pad(v, (0, gap)) if (gap := width - v.shape[1]) else v for v in each], to)
        scales = joined([p.scales.view(torch.uint8) for p in parts if p.scales is not None], to).view(FP8)
        row_scales = joined([p.global_scale.reshape(1).expand(p.n) for p in parts if p.global_scale is not None], to)
        return {"codes": codes, "scales": scales, "row_scales": row_scales}
