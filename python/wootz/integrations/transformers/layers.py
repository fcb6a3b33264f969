"""What `patch` mixes into transformers' modules. Each leaves to the original `forward` what it cannot do itself."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

import wootz
from wootz.integrations.transformers.attention import IMPLEMENTATIONS, attention, is_ranges, takes
from wootz.integrations.transformers.fusion import GATES, project
from wootz.integrations.transformers.packed import Columns
from wootz.ops.weights import prefetchable

if TYPE_CHECKING:
    Original: Any
else:
    Original = nn.Module

# From the classes of transformers and torch to the names of `linear` and `moe`.
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("GELUTanh", "PytorchGELUTanh", "NewGELUActivation"), "gelu_tanh")


class Mixin(Original):  # type: ignore[misc]
    """Its class variables are set for each module when that is recognised."""


def _suits(x: Tensor, weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype == x.dtype and takes(x.dtype, x.device)


def has_hooks(module: Any) -> bool:
    """Or a wrapper around its `forward`, as accelerate makes."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def _is_untouched(module: Any) -> bool:
    return not (has_hooks(module) or _global_forward_hooks or _global_forward_pre_hooks)


def _can_bypass(module: Any, kind: type, x: Tensor) -> bool:
    return isinstance(module, kind) and _is_untouched(module) and _suits(x, getattr(module, "weight", x))


def activation_of(module: Any) -> str | None:
    kind = type(module)
    return _ACTIVATIONS.get(kind.__name__) if kind.__module__.startswith(("torch.", "transformers.")) else None


def _bypassed_activation(module: Any) -> str | None:
    name = activation_of(module)
    return name if name and _is_untouched(module) else None


class Norm(Mixin):
    epsilon_name: ClassVar[str]
    weight_offset: ClassVar[float]

    def normalize(self, x: Tensor) -> Any:
        return wootz.rms_norm(x, self._parameters.get("weight"), getattr(self, self.epsilon_name), self.weight_offset)

    def forward(self, *args: Any, **given: Any) -> Any:
        if len(args) == 1 and not given:
            x, weight = args[0], getattr(self, "weight", None)
            if takes(x.dtype, x.device) if weight is None else _suits(x, weight) and weight.shape == x.shape[-1:]:
                return self.normalize(x)
        return super().forward(*args, **given)


class Linear(Mixin):
    def forward(self, input: Tensor) -> Any:
        if not _suits(input, weight := self.weight):
            return super().forward(input)
        return wootz.linear(input, prefetchable(weight), bias=self.bias)


class Fusing(Mixin):
    """A module with linear layers that share an input. If they are quantised, it has them as `packed`."""

    fused: ClassVar[tuple[str, ...]]

    def project(self, x: Tensor, activation: str | None = None) -> Any:
        layers = [self._modules[name] for name in self.fused]
        if all(type(layer) is Columns and _is_untouched(layer) for layer in layers):
            return self.packed(x, activation)
        if all(_can_bypass(layer, Linear, x) for layer in layers) and len({own.bias is None for own in layers}) == 1:
            return project(x, layers, activation)
        y = torch.cat([layer(x) for layer in layers], -1)
        return GATES[activation](y) if activation else y


class Mlp(Fusing):
    activation_name: ClassVar[str]
    down_name: ClassVar[str]

    def gated(self, x: Tensor, activation: str) -> Any:
        return self._modules[self.down_name](self.project(x, activation))

    def forward(self, *args: Any, **given: Any) -> Any:
        activation = _bypassed_activation(getattr(self, self.activation_name))
        if len(args) != 1 or given or not activation or not takes(args[0].dtype, args[0].device):
            return super().forward(*args, **given)
        return self.gated(args[0], activation)


class Experts(Mixin):
    def forward(self, *args: Any, **given: Any) -> Any:
        activation = _bypassed_activation(self.act_fn)
        if len(args) != 3 or given or not activation or not _suits(args[0], self.gate_up_proj):
            return super().forward(*args, **given)
        x, ids, weights = args
        gate_up, down = prefetchable(self.gate_up_proj, gated=True), prefetchable(self.down_proj)
        experts = wootz.PackedExperts(gate_up.tensors + down.tensors, wootz.ExpertsSpec(gate_up.spec, down.spec))
        return wootz.moe(x, experts, weights.float(), ids, activation=activation)


class Rotary(Mixin):
    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines carry what `wootz.rope` takes. Anything that is made of them lacks that."""
        cos, sin = super().forward(x, position_ids)
        if _is_untouched(self) and takes(x.dtype, x.device):
            half = cos.shape[-1] // 2
            cos.wootz_table = table = torch.cat([cos[..., :half], sin[..., :half]], -1).flatten(0, 1)
            sin.wootz_rows = torch.arange(x.shape[0] * cos.shape[1], device=x.device) % table.shape[0]
        return cos, sin


class Attention(Fusing):
    """Grouped-query attention with rope."""

    fused = ("q_proj", "k_proj", "v_proj")
    norm_names: ClassVar[tuple[str, ...]]

    def _norm_options(self, x: Tensor) -> dict[str, Any] | None:
        """For `wootz.rope`, or None if that cannot stand in for the norms of the queries and the keys."""
        norms = [self._modules[name] for name in self.norm_names]
        if not all(_can_bypass(own, Norm, x) for own in norms):
            return None
        settings = [{"eps": getattr(own, own.epsilon_name), "offset": own.weight_offset} for own in norms]
        if any(own != settings[0] for own in settings):
            return None
        return {"q_weight": norms[0].weight, "k_weight": norms[1].weight, **settings[0]} if norms else {}

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any, attention_mask: Any = None, *others: Any,
        **given: Any,
    ) -> Any:  # fmt: skip
        x, (cos, sin) = hidden_states, position_embeddings
        table, rows = getattr(cos, "wootz_table", None), getattr(sin, "wootz_rows", None)
        rope = table is not None and rows is not None and rows.shape[0] == x.shape[0] * x.shape[1]
        usual = self.config._attn_implementation in IMPLEMENTATIONS and not (others or given.get("output_attentions"))
        # Before transformers' masks had offsets, its caches needed `cache_position`.
        plain = is_ranges(attention_mask) or not (self.training or "cache_position" in given)
        if not (rope and usual and plain and takes(x.dtype, x.device)) or (norms := self._norm_options(x)) is None:
            return super().forward(x, position_embeddings, attention_mask, *others, **given)

        heads = self.project(x).view(*x.shape[:2], -1, self.head_dim)
        kv_heads = heads.shape[2] // (self.num_key_value_groups + 2)
        q, k, v = heads.split([self.num_key_value_groups * kv_heads, kv_heads, kv_heads], 2)
        wootz.rope(sin.wootz_rows, q.flatten(0, 1), k.flatten(0, 1), cos.wootz_table, **norms)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if (cache := given.pop("cache", given.pop("past_key_values", None))) is not None:
            k, v = cache.update(k, v, self.layer_idx)
        return self.o_proj(attention(self, q, k, v, attention_mask, scaling=self.scaling, **given)[0].flatten(2)), None


class Generating(Mixin):
    """A whole model."""

    def init_continuous_batching(self, *args: Any, **given: Any) -> Any:
        """That takes only transformers' own attention, which serves until the manager stops."""
        if (own := self.config._attn_implementation) not in IMPLEMENTATIONS:
            return super().init_continuous_batching(*args, **given)
        self.set_attn_implementation("sdpa")
        manager = super().init_continuous_batching(*args, **given)
        manager._original_attn_impl = own
        return manager
