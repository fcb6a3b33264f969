"""bfloat16 in 12.25 bits, with every bit kept. No checkpoint has it, and a weight with many outliers does not fit."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from wootz.formats.format import Part, Private, WeightSpec, joined, pack_natively


class Lossless(Private):
    code, dtypes, bits, names = 7, (), 12.25, ("lossless",)

    def quantize(self, values: Tensor, name: str) -> Part:
        if values.dtype != torch.bfloat16:
            raise ValueError(f"pack: weight has dtype {values.dtype}, expected torch.bfloat16 for {name!r}")
        return Part(self, values.shape[1], values)

    def operands(self, parts: Sequence[Part], to: torch.device) -> dict[str, Tensor]:
        misfit = torch.zeros(1, dtype=torch.int32, device=to)
        return {"codes": joined([part.values for part in parts], to), "misfit": misfit}

    def fits(self, weights: Iterable[tuple[Sequence[Part], WeightSpec]], on: torch.device) -> bool:
        misfit = torch.zeros(1, dtype=torch.int32, device=on)
        for parts, spec in weights:
            pack_natively(None, spec, joined([part.values for part in parts], on), misfit=misfit)
        return not misfit.item()


LOSSLESS = Lossless()
