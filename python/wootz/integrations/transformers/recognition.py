"""Tells which of a model's modules compute exactly what an op does.

A name proves nothing: transformers has "RMSNorm"s that add 1 to their weight, and "MLP"s that clamp. So a norm, an MLP
or a layer of experts is run beside the op, as a small twin on the CPU with random weights, on inputs from tiny to huge.
Attention depends on too much to try, and must have the very code of a family that is known.
"""

import copy
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import wootz
from wootz.integrations.transformers import layers
from wootz.integrations.transformers.attention import IMPLEMENTATIONS, MASKED, RANGES
from wootz.integrations.transformers.bytecode import asks_for_sdpa, fingerprint, names_in
from wootz.integrations.transformers.packed import Gate
from wootz.models import FAMILIES

_KNOWN = [f"transformers.models.{name}.modeling_{name}" for name, family in FAMILIES.items() if family.patchable]
_MLPS = ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("w1", "w3", "w2")
_HIDDEN, _WIDTH = 24, 16  # Of the twins.


@functools.cache
def _variant(mixin: type, **traits: Any) -> type:
    return type(mixin.__name__, (mixin,), traits)


@functools.cache
def _mixed(mixin: type, original: type) -> Any:
    """It keeps the name, by which transformers knows some modules."""
    return type(original.__name__, (mixin, original), {"__module__": original.__module__})


def mix_into(module: Any, mixin: type) -> None:
    module.__class__ = _mixed(mixin, module.__class__)


def _original_class(module: nn.Module) -> Any:
    return type(module).__bases__[-1] if isinstance(module, layers.Mixin) else type(module)


def _original_forward(module: nn.Module) -> Any:
    return inspect.unwrap(_original_class(module).forward)


def _is_published(module: nn.Module) -> bool:
    """Whether it runs a library's or a checkpoint's code. A user's own may do more than its results show."""
    return "forward" not in vars(module) and _original_forward(module).__module__.startswith(("torch.", "transformers"))


def _holds(module: nn.Module, *names: str) -> bool:
    """Whether it has these parameters, as plain floats, and no other tensor."""
    held = {name: own for name, own in (module._parameters | module._buffers).items() if own is not None}
    plain = all(type(own) is nn.Parameter and own.is_floating_point() for own in held.values())
    return plain and held.keys() == set(names)


def is_linear(module: Any, *kinds: type) -> bool:
    """Of just these classes, patched or not."""
    plain = _holds(module, "weight") or _holds(module, "weight", "bias")
    return _original_class(module) in (nn.Linear, *kinds) and plain and "forward" not in module.__dict__


def _twin(module: nn.Module, mixin: type | None = None, **members: Any) -> Any:
    twin = copy.copy(module)
    if mixin:
        mix_into(twin, mixin)
    twin.__dict__ |= {"_parameters": {}, "_modules": {}} | members
    return twin


def _inputs(width: int) -> Tensor:
    """Large enough to meet any clamp, and small enough to feel any epsilon."""
    return (torch.randn(2, 4, width) + 0.5) * torch.tensor([[1e-4], [1e-2], [1], [1e3]])


def _passes(trial: Callable[[bool], tuple[Tensor, Tensor]]) -> bool:
    """Whether its two results agree to rounding, in training and out of it."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        default = torch.get_default_dtype()
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        try:
            for ours, theirs in map(trial, (False, True)):
                allowed = max(1e-5, 2 * torch.finfo(ours.dtype).eps) * ours.double().norm(dim=-1)
                if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                    return False
                if not ((ours.double() - theirs.double()).norm(dim=-1) <= allowed).all():
                    return False
        except Exception:  # The twin lacks something that the module needs.
            return False
        finally:
            torch.set_default_dtype(default)
    return True


def _norm(module: Any) -> type | None:
    weighted = _holds(module, "weight")
    if "Norm" not in type(module).__name__ or module._modules or not (weighted or _holds(module)):
        return None
    width = module.weight.numel() if weighted else _HIDDEN

    def trial(mixin: type, shape: tuple[int, ...], dtype: torch.dtype, training: bool) -> tuple[Tensor, Tensor]:
        weights = {"weight": torch.randn(module.weight.shape).to(dtype)} if weighted else {}
        twin, x = _twin(module, mixin, _parameters=weights, training=training), _inputs(width).to(dtype).view(shape)
        return twin.normalize(x), type(module).forward(twin, x)

    names = [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    mixins = (_variant(layers.Norm, epsilon_name=name, weight_offset=offset) for name in names for offset in (0.0, 1.0))
    cases = ((2, 4, width), torch.float32), ((2, 2, 2, width), torch.bfloat16)
    return next((own for own in mixins if all(_passes(functools.partial(trial, own, *case)) for case in cases)), None)


def _mlp(module: Any) -> type | None:
    names = next((own for own in _MLPS if module._modules.keys() >= set(own)), None)
    activations = {name: kind for name, own in module._modules.items() if (kind := layers.activation_of(own))}
    if not names or len(activations) != 1 or not _holds(module):
        return None
    (*fused, down), [(name, activation)] = names, activations.items()
    mixin = _variant(layers.Mlp, fused=tuple(fused), activation_name=name, down_name=down)

    def trial(training: bool) -> tuple[Tensor, Tensor]:
        weights = [*torch.randn(len(fused), 2 * _WIDTH // len(fused), _HIDDEN), torch.randn(_HIDDEN, _WIDTH)]
        parts = {own: functools.partial(nn.functional.linear, weight=w) for own, w in zip(names, weights, strict=True)}
        twin = _twin(module, mixin, _modules=parts | {name: module._modules[name].forward}, training=training)
        return twin.gated(x := _inputs(_HIDDEN), activation), type(module).forward(twin, x)

    return mixin if _passes(trial) else None


def gate_of(module: Any) -> Gate | None:
    """How `moe` computes what a layer of experts does, or None for any other module."""
    names, activation = ["gate_up_proj", "down_proj"], layers.activation_of(module._modules.get("act_fn"))
    if isinstance(module, layers.Experts) or (activation and _holds(module, *names)):
        gate = Gate({"activation": activation})
    elif _holds(module, *names, *(f"{own}_bias" for own in names)):
        limits = {own: getattr(module, own, None) for own in ("alpha", "limit")}
        gate = Gate({"activation": "swigluoai", **limits}, interleaved=True)
    else:
        return None

    def trial(training: bool) -> tuple[Tensor, Tensor]:
        count, x = len(module.down_proj), _inputs(_HIDDEN).flatten(0, 1)
        tensors = [torch.randn(count, 2 * _WIDTH, _HIDDEN), torch.randn(count, _HIDDEN, _WIDTH)]
        biases = (torch.randn(count, 2 * _WIDTH), torch.randn(count, _HIDDEN)) if gate.interleaved else None
        weights, ids = torch.rand(len(x), count).topk(min(count, 2))
        ours = wootz.moe(x, wootz.pack_experts(*tensors, biases=biases), weights, ids, **gate.options)  # type: ignore[arg-type]
        parts = {} if gate.interleaved else {"act_fn": module.act_fn.forward}
        twin = _twin(module, _parameters=gate.parameters(*tensors, *biases or ()), _modules=parts, training=training)
        # Unwrapped, it is the plain loop over experts, and not whichever kernel the config names.
        return ours, _original_forward(module)(twin, x, ids, weights)

    return gate if isinstance(module, layers.Experts) or (_is_published(module) and _passes(trial)) else None


@functools.cache
def _known_code() -> dict[object, type]:
    """By the fingerprint of a `forward`, its mixin."""
    found: dict[object, type] = {}
    for name, kind in (member for own in _KNOWN for member in vars(importlib.import_module(own)).items()):
        if name.endswith("RotaryEmbedding"):
            found[fingerprint(kind.forward)] = layers.Rotary
        elif name.endswith("Attention") and "k_proj" in (names := names_in(kind.forward)):  # MLA has none.
            norms = tuple(own for own in ("q_norm", "k_norm") if own in names)
            found[fingerprint(kind.forward)] = _variant(layers.Attention, norm_names=norms)
    return found


def mixin_for(module: Any) -> Any:
    """None for a module that stays as it is, and its own class for one that has been patched."""
    if isinstance(module, layers.Mixin):
        return type(module)
    if hasattr(type(module), "init_continuous_batching"):
        return layers.Generating
    if is_linear(module):
        return layers.Linear
    if not _is_published(module):
        return None
    if (gate := gate_of(module)) and not gate.interleaved:  # The kernels cannot read those where they lie.
        return layers.Experts
    if type(module).__name__.endswith(("Attention", "RotaryEmbedding")):
        return _known_code().get(fingerprint(type(module).forward))
    return _norm(module) or _mlp(module)


def attends(module: nn.Module) -> bool:
    """Whether it calls the attention implementation that its config names."""
    return "ALL_ATTENTION_FUNCTIONS" in names_in(_original_forward(module))


class Choice(NamedTuple):
    implementation: str
    reason: str = ""  # For staying with one of transformers'.


def _ignores_masks(module: nn.Module) -> bool:
    """Whether it is sure not to look into one."""
    forward = _original_forward(module)
    if attends(module) and "forward" in vars(module) and not hasattr(module, "_hf_hook"):  # accelerate only moves it.
        return False
    shared = "torch.", "peft.", "wootz.", "transformers.activations", "transformers.modeling_layers"
    return forward.__module__ in _KNOWN or forward.__module__.startswith(shared)


def choose_attention(model: Any, config: Any) -> Choice:
    """For the layers that follow `config`."""
    chosen = config._attn_implementation or "eager"
    if chosen in IMPLEMENTATIONS:
        return Choice(chosen)
    if not any(attends(own) and getattr(own, "config", None) is config for own in model.modules()):
        return Choice(chosen, "it does not use transformers' attention interface")
    # Eager attention alone gives attention's weights, which is why it is asked for.
    if chosen.startswith(("sdpa", "flash", "flex")) and all(map(_ignores_masks, model.modules())):
        return Choice(RANGES)
    if chosen != "sdpa":  # Others may do more, as with sinks.
        return Choice(chosen, f"the model uses {chosen} attention")
    if any(asks_for_sdpa(own.__class__) for own in model.modules() if getattr(own, "config", config) is config):
        return Choice(chosen, "its code depends on the name of the attention implementation")
    return Choice(MASKED)
