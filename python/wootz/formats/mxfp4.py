"""E2M1 codes, with a power of two for each 32, which is stored as its biased exponent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wootz._tensors import expect_shape
from wootz.formats.format import Part, Private, Stored, in_groups, joined, two_to_a_byte
from wootz.formats.schemes import Declared

GROUP, BIAS, LARGEST = 32, 127, 6


class Mxfp4(Private):
    code, dtypes, bits, names = 6, (torch.uint8, torch.float4_e2m1fn_x2), 4.25, ("mxfp4",)
    block, per_element = (1, GROUP), (1, 2)

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        scales, k = layer.tensor("scales"), 2 * values.shape[1]
        if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu) or layer.has("global_scale"):
            return None
        expect_shape("pack", layer.name("scales"), scales, (len(values), -(-k // GROUP)))
        return Part(self, k, values.view(torch.uint8), scales.view(torch.uint8))

    def quantize(self, values: Tensor, name: str) -> Part:
        """With the least scale by which no value saturates, as ModelOpt chooses it."""
        groups, k = in_groups(values, GROUP), values.shape[1]
        largest = groups.abs().amax(2)
        mantissas, exponents = largest.frexp()
        scales = (exponents - 3 + (mantissas > LARGEST / 8) + BIAS).where(largest > 0, 1).clamp_(min=1)
        sizes = groups.abs() / (scales << 23).view(torch.float32)[..., None]
        # Codes are 0.5 apart up to 2, then 1 apart up to 4, and then 2.
        codes = (2 * sizes).round_().minimum(sizes.round() + 2).minimum((sizes / 2).round_() + 4).byte()
        codes = (codes | groups.signbit().byte() << 3).flatten(1)
        return Part(self, k, two_to_a_byte(codes)[:, : -(-k // 2)], scales.byte())

    def store(self, values: Tensor, declared: Declared) -> dict[str, Tensor]:
        part = self.quantize(values, self.names[0])
        assert part.scales is not None
        return {"weight_packed" if declared.layout else "weight": part.values, "weight_scale": part.scales}

    def operands(self, parts: Sequence[Part], to: torch.device) -> dict[str, Tensor]:
        scales = joined([part.scales for part in parts if part.scales is not None], to)
        return {"codes": joined([part.values for part in parts], to), "scales": scales}
