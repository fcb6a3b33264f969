"""What `patch` mixes into transformers' modules. Each leaves to the original `forward` what it cannot do itself."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

import wootz
from wootz.integrations.transformers.attention import NAME, attend, is_ranges, takes
from wootz.integrations.transformers.fusion import project
from wootz.integrations.transformers.packed import Columns
from wootz.models import FAMILIES
from wootz.ops.weights import prefetchable

if TYPE_CHECKING:
    Original: Any
else:
    Original = nn.Module


def _suits(x: Tensor, weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype == x.dtype and takes(x.dtype, x.device)


def _is_untouched(module: Any) -> bool:
    """Whether nobody has hooked it, or wrapped its `forward` as accelerate does."""
    hooks = module._forward_hooks or module._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
    return not hooks and "forward" not in module.__dict__


def _can_bypass(module: Any, kind: type, x: Tensor) -> bool:
    return isinstance(module, kind) and _is_untouched(module) and _suits(x, module.weight)  # type: ignore[attr-defined]


def _can_bypass_silu(module: Any) -> bool:
    return type(module).__name__ in ("SiLU", "SiLUActivation") and _is_untouched(module)


class Norm(Original):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor) -> Any:
        if not _suits(hidden_states, weight := self.weight):
            return super().forward(hidden_states)
        return wootz.rms_norm(hidden_states, weight, self.variance_epsilon)


class Linear(Original):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Any:
        if not _suits(input, weight := self.weight):
            return super().forward(input)
        return wootz.linear(input, prefetchable(weight), bias=self.bias)


class Fusing(Original):  # type: ignore[misc]
    """A module with linear layers that share an input. If they are quantised, it has them as `packed`."""

    fused: ClassVar[tuple[str, ...]]

    def project(self, x: Tensor, gated: bool = False) -> Any:
        layers = [self._modules[name] for name in self.fused]
        if all(type(layer) is Columns and _is_untouched(layer) for layer in layers):
            return self.packed(x, gated)
        if all(_can_bypass(layer, Linear, x) for layer in layers) and len({own.bias is None for own in layers}) == 1:
            return project(x, layers, gated)
        y = torch.cat([layer(x) for layer in layers], -1)
        return wootz.silu_and_mul(y) if gated else y


class Mlp(Fusing):
    fused = ("gate_proj", "up_proj")

    def forward(self, x: Tensor) -> Any:
        if not takes(x.dtype, x.device) or not _can_bypass_silu(self.act_fn):
            return super().forward(x)
        return self.down_proj(self.project(x, gated=True))


class Experts(Original):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if not _suits(hidden_states, self.gate_up_proj) or not _can_bypass_silu(self.act_fn):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        gate_up, down = prefetchable(self.gate_up_proj, gated=True), prefetchable(self.down_proj)
        experts = wootz.PackedExperts(gate_up.tensors + down.tensors, wootz.ExpertsSpec(gate_up.spec, down.spec))
        return wootz.moe(hidden_states, experts, top_k_weights.float(), top_k_index)


class Rotary(Original):  # type: ignore[misc]
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """After the cosines and sines, the `positions` and `cos_sin` that `wootz.rope` takes."""
        cos, sin = super().forward(x, position_ids)
        if not _is_untouched(self):
            return cos, sin
        half = cos.shape[-1] // 2
        table = torch.cat([cos[..., :half], sin[..., :half]], -1).flatten(0, 1)
        return cos, sin, torch.arange(x.shape[0] * x.shape[1], device=x.device) % table.shape[0], table


class Attention(Fusing):
    """Grouped-query attention."""

    fused = ("q_proj", "k_proj", "v_proj")

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, ...],
        attention_mask: Any,
        *others: Any,
        **given: Any,
    ) -> Any:
        x, c, norms = hidden_states, self.config, [self.q_norm, self.k_norm] if "q_norm" in self._modules else []
        usual = is_ranges(attention_mask) and len(position_embeddings) == 4 and not others
        fusable = all(_can_bypass(own, Norm, x) and own.variance_epsilon == c.rms_norm_eps for own in norms)
        if not usual or not fusable or given.get("output_attentions"):
            return super().forward(x, position_embeddings[:2], attention_mask, *others, **given)

        heads = [c.num_attention_heads, c.num_key_value_heads, c.num_key_value_heads]
        q, k, v = self.project(x).view(*x.shape[:2], -1, self.head_dim).split(heads, 2)
        normed = {"q_weight": norms[0].weight, "k_weight": norms[1].weight, "eps": c.rms_norm_eps} if norms else {}
        wootz.rope(position_embeddings[2], q.flatten(0, 1), k.flatten(0, 1), position_embeddings[3], **normed)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if (cache := given.get("cache", given.get("past_key_values"))) is not None:
            k, v = cache.update(k, v, self.layer_idx)
        window = c.sliding_window if FAMILIES[c.model_type].window_in_config else self.__dict__.get("sliding_window")
        return self.o_proj(attend(q, k, v, attention_mask, self.scaling, window).flatten(2)), None


class Generating(Original):  # type: ignore[misc]
    """A whole model."""

    def init_continuous_batching(self, *args: Any, **given: Any) -> Any:
        """That takes only transformers' own attention, which serves until the manager stops."""
        if self.config._attn_implementation != NAME:
            return super().init_continuous_batching(*args, **given)
        self.set_attn_implementation("sdpa")
        manager = super().init_continuous_batching(*args, **given)
        manager._original_attn_impl = NAME
        return manager
