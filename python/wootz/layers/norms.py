"""A model's RMS norms."""

from dataclasses import dataclass

from wootz.checkpoint.split import Extent
from wootz.checkpoint.weights import Pending, WeightReader
from wootz.ops.norm import Norm


@dataclass(frozen=True)
class NormConfig:
    eps: float
    offset: float = 0  # What its stored weights lack.

    def name(self, reader: WeightReader, module: str, width: Extent) -> Pending[Norm]:
        return reader.tensor(f"{module}.weight", width).then(lambda weight: Norm(weight, self.eps, self.offset))
