"""From tokens to hidden states and back to logits. Each rank has the rows of some tokens."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from wootz.checkpoint.adapters import Lora
from wootz.checkpoint.split import Share
from wootz.checkpoint.tensors import same_values
from wootz.checkpoint.weights import Pending, WeightReader, assemble
from wootz.formats.lossless import LOSSLESS
from wootz.layers.hidden import Hidden
from wootz.layers.projection import Projection
from wootz.ops.collective import all_reduce
from wootz.ops.norm import Norm
from wootz.ops.packing import pack
from wootz.ops.weights import PackedWeight
from wootz.ranks.peers import Peers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Scales(NamedTuple):
    """What a model multiplies by on the way in and out."""

    embedding: float = 1  # It belongs to the table, and is rounded as that is.
    entering: float = 1  # Of the states that enter the first layer.
    unit: float = 1  # What makes transformers' hidden states of these.
    logits: float = 1
    cap: float | None = None  # Logits become cap * tanh(logit / cap).


@functools.cache
def _rounded(factor: float, dtype: torch.dtype) -> float:
    return torch.tensor(factor, device="cpu").to(dtype).item()


def scaled(rows: Tensor, factor: float) -> Tensor:
    """In place."""
    return rows if factor == 1 else rows.mul_(_rounded(factor, rows.dtype))


def _stored_names(reader: WeightReader, tied: bool) -> tuple[str, str]:
    """Of the embedding and the head. As in transformers, a file that has two different ones unties them."""
    source = reader.source
    if tied and HEAD not in source:
        return EMBEDDING, EMBEDDING
    if tied and EMBEDDING not in source:
        return HEAD, HEAD
    alike = source.peek(EMBEDDING).shape == source.peek(HEAD).shape
    if tied and alike and same_values(source.read(EMBEDDING), source.read(HEAD)):
        return EMBEDDING, EMBEDDING
    return EMBEDDING, HEAD


@dataclass(frozen=True)
class Vocabulary:
    own: Share
    peers: Peers | None
    scales: Scales
    embedding: Tensor | PackedWeight  # The latter is the head's, if that is lossless.
    head: Projection
    rows: Tensor | None = None  # Each token's, in the embedding. Other ranks' tokens have one more, of zeros.

    @staticmethod
    def name(
        reader: WeightReader, tokens: int, hidden: int, tied: bool, scales: Scales, peers: Peers | None
    ) -> "Pending[Vocabulary]":
        own = reader.split.columns(tokens, "tokens")
        embedding, head = _stored_names(reader, tied)
        reader.adapters.check_copies("model.embed_tokens", reader.source, embedding)
        reader.adapters.check_copies("lm_head", reader.source, head)
        shared, table = embedding == head, reader.tensor(embedding, own, hidden)
        format = reader.format_for(embedding, own.size * hidden, quantize=False) if shared else None

        def build(embedding: Tensor, head: Projection | None = None, lora: Lora | None = None) -> Vocabulary:
            rows = None
            if peers:
                embedding = torch.nn.functional.pad(embedding, (0, 0, 0, 1))
                rows = torch.full((own.whole,), own.size, device=embedding.device)
                own.cut(rows).copy_(torch.arange(own.size))
            if head:
                return Vocabulary(own, peers, scales, embedding, head, rows)
            w = pack(embedding[: own.size], format, copy=False)
            return Vocabulary(own, peers, scales, embedding if w.is_plain else w, Projection((w,), lora=lora), rows)

        return assemble(
            build,
            embedding=Pending(int(table.nbytes * LOSSLESS.bits / 16), table.read) if format else table,
            head=None if shared else Projection.name(reader, {"lm_head": own}, hidden, quantize=False),
            lora=reader.lora([("lm_head", own)], Share.of(hidden)) if shared else None,
        )

    def embed(self, tokens: Tensor) -> Hidden:
        table, rows = self.embedding, tokens if self.rows is None else self.rows[tokens]
        part = table[rows] if isinstance(table, Tensor) else table.dequantize(rows=rows, dtype=torch.bfloat16)
        part = scaled(part, self.scales.embedding)
        part = part if self.scales.entering == 1 else part.mul_(self.scales.entering)
        if self.rows is None:
            return Hidden(part, None)
        hidden = Hidden(torch.zeros_like(part), self.peers)
        hidden.add(lambda reduce: all_reduce(part, **reduce._asdict()))
        return hidden

    def logits(self, states: Tensor, norm: Norm | None = None, adapters: Tensor | None = None) -> Tensor:
        logits, own = self.head(states, norm, torch.float32, adapters=adapters), self.own
        if self.peers:
            logits = torch.nn.functional.pad(logits, (own.start, own.whole - own.end))
            all_reduce(logits, self.peers, out=logits)
        if cap := self.scales.cap:
            return logits.mul_(self.scales.logits / cap).tanh_().mul_(cap)
        return logits if self.scales.logits == 1 else logits.mul_(self.scales.logits)
