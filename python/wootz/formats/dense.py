"""Row-major floats, in the dtype of the activations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from wootz.formats.format import FLOATS, Format, Part, Stored, WeightSpec, joined


class Dense(Format):
    code, dtypes, bits = 1, FLOATS, 16

    def read(self, layer: Stored, values: Tensor) -> Part | None:
        return Part(self, values.shape[1], values) if len(layer.named) == 1 else None

    def pack(self, parts: Sequence[Part], spec: WeightSpec, to: torch.device, out: Tensor | None, copy: bool) -> Tensor:
        return joined([part.values for part in parts], to, out, copy)

    def dequantize(
        self, out: Tensor, values: Tensor, spec: WeightSpec, scales: Tensor | None, rows: Tensor | None
    ) -> None:
        if rows is None:
            out.copy_(values)
        else:
            out.copy_(values[own := rows.clamp(0, spec.n - 1)]).masked_fill_((own != rows)[:, None], 0)


def spec_of_floats(weight: Tensor, gated: bool, prefetchable: bool) -> WeightSpec:
    return WeightSpec(Dense.code if prefetchable else 0, weight.shape[-2], weight.shape[-1], int(gated))
