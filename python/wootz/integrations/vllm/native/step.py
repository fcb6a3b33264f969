"""vLLM's side of `Step`: its positions, its metadata and its piecewise graphs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from wootz.checkpoint.rope import Rope
from wootz.integrations.vllm.backend import Backend
from wootz.integrations.vllm.native.slots import StateBackend
from wootz.layers.step import Attend, Cache, Recur, Tokens


class RopeTable(nn.Module):
    """With images, a token has a position on each of three axes. A step then gets a table with a row for each token."""

    table: Tensor
    frequencies: Tensor
    axes: Tensor

    def __init__(self, rope: Rope, about: Any, device: torch.device) -> None:
        super().__init__()
        self.rope, context = rope, about.max_model_len
        buffers = {"table": rope.table(0 if about.uses_mrope else context, device, length=context)}
        if about.uses_mrope:
            buffers |= {"frequencies": rope.frequencies.to(device), "axes": torch.tensor(rope.axes(), device=device)}
        for name, own in buffers.items():
            self.register_buffer(name, own, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return self.table if positions.dim() == 1 else self.rope.rows(positions.T[:, self.axes] * self.frequencies)


# These two run again in each replay of a piecewise graph, so they look up all that belongs to a step.


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _attend(owner: Any, window: int | None, kernel: Attend, q: Tensor, out: Tensor) -> None:
    metadata = get_forward_context().attn_metadata[owner.layer_name]
    metadata.attend(kernel, window, q, owner.attn_backend.views(owner.kv_cache), out)


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _recur(owner: Any, kernel: Recur, *tensors: Tensor) -> None:
    get_forward_context().attn_metadata[owner.layer_name].recur(kernel, owner.kv_cache, *tensors)


def are_all_ours(owners: Iterable[Any]) -> bool:
    """Whether vLLM attends in none of these layers."""
    return all(issubclass(own.attn_backend, (Backend, StateBackend)) for own in owners)


class VllmStep:
    """While vLLM measures memory, there is no cache and there are no requests."""

    def __init__(
        self, owners: Mapping[int, Any], specs: Sequence[Any], ropes: nn.ModuleList, positions: Tensor, about: Any
    ) -> None:
        context, count = get_forward_context(), positions.shape[-1]
        self._owners, self._specs, self._about = owners, specs, about
        self._tables: dict[Any, Tensor] = {own.rope: own(positions) for own in ropes}
        self._positions = positions if positions.dim() == 1 else torch.arange(count, device=positions.device)
        self._slots = context.slot_mapping if context.attn_metadata else None
        self._padding = get_moe_padding_mask(count)

    @property
    def is_unbroken(self) -> bool:
        piecewise = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
        return bool(self._slots) and not piecewise and are_all_ours(self._owners.values())

    def cos_sin(self, rope: Rope) -> Tensor:
        return self._tables[rope]

    def tokens(self, layer: int) -> Tokens:
        slots = self._slots[self._owners[layer].layer_name] if self._slots else torch.full_like(self._positions, -1)
        return Tokens(positions=self._positions, slots=slots, padding=self._padding)

    def cache(self, layer: int) -> Cache:
        if not self._slots:
            shapes = self._specs[layer].shapes
            return tuple(self._positions.new_empty((1, 1, *own), dtype=self._about.dtype) for own in shapes)
        cache: Cache = self._owners[layer].attn_backend.views(self._owners[layer].kv_cache)
        return cache

    def attend(self, layer: int, kernel: Attend, q: Tensor, out: Tensor) -> None:
        owner = self._owners[layer]
        if self._slots:
            _attend(owner, self._specs[layer].window, kernel, q, out)
        else:
            owner.attn_backend.reserve(q, owner.head_size, self._about.max_model_len)
            out.zero_()

    def recur(self, layer: int, kernel: Recur, *tensors: Tensor) -> None:
        if self._slots:
            _recur(self._owners[layer], kernel, *tensors)
        else:
            self._owners[layer].rehearse(kernel, *tensors)

    def own_attention(self, layer: int) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        owner = self._owners[layer]
        if issubclass(owner.attn_backend, Backend):
            return None
        return lambda q, k, v: owner(q.flatten(1), *((k, v) if k.shape[1] else (None, None)))
