"""A layer for multi-token prediction (MTP). It shares the model's embedding and head."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.layers.block import Layer
from wootz.layers.hidden import Hidden
from wootz.layers.projection import Projection
from wootz.layers.step import Step
from wootz.layers.transformer import ModelConfig, Transformer
from wootz.memory import require_memory
from wootz.ops.norm import Norm, rms_norm


@dataclass(frozen=True)
class Predictor:
    model: Transformer
    token_norm: Norm
    state_norm: Norm
    join: Projection
    layer: Layer
    norm: Norm

    @staticmethod
    def parts(c: ModelConfig, reader: WeightReader) -> dict[str, Pending[Any]]:
        own = c.predictor
        assert own
        return {
            "token_norm": c.norm.name(reader, own.prefix + own.token_norm, c.hidden),
            "state_norm": c.norm.name(reader, own.prefix + own.state_norm, c.hidden),
            "join": Projection.name(
                reader, {own.prefix + own.join: c.hidden}, 2 * c.hidden, quantize=False, adapt=False
            ),
            "layer": own.layer.name(reader, (own.prefix + own.within).removesuffix(".")),
            "norm": c.norm.name(reader, own.prefix + own.norm, c.hidden),
        }

    @staticmethod
    def read(model: Transformer, reader: WeightReader) -> "Predictor | None":
        """None if the checkpoint has no such layer. transformers drops it when saving, but keeps it in the config."""
        own = model.config.predictor
        if not own or not any(
            f"{own.prefix}{name}.weight" in reader.source for name in (own.token_norm, own.state_norm)
        ):
            return None
        pending = assemble(functools.partial(Predictor, model), **Predictor.parts(model.config, reader))
        require_memory("the prediction layer", pending.nbytes, model.device)
        return pending.read()

    def __call__(self, states: Tensor, tokens: Tensor, step: Step) -> Tensor:
        """From each position's state and the token after it, the state that predicts the one after that.

        A state is what the head takes: the model's or this layer's last hidden state, normalised.
        """
        c = self.model.config
        both = torch.empty((len(tokens), 2, c.hidden), dtype=states.dtype, device=states.device)
        rms_norm(self.model.vocabulary.embed(tokens).settled(), *self.token_norm, out=both[:, 0])
        rms_norm(states, *self.state_norm, out=both[:, 1])
        self.layer.add_to(hidden := Hidden(self.join(both.flatten(1)), self.model.peers), step, len(c.layers))
        return hidden.normalized(self.norm)
