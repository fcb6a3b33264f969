"""What a module's Python code shows, without running it."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

_SETUP = "__init__", "_init_weights"


def _helpers(function: FunctionType) -> dict[str, Any]:
    """The global names that it uses, with their values."""
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def _bare(function: Any) -> Any:
    """Without decorators. Where the library `kernels` is installed, one of them makes a module of a function."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    return inspect.unwrap(function)


def fingerprint(function: Any) -> object:
    """Equal for two functions of transformers if they, and all that they call, have the same instructions.

    Eager attention does not count, for a model that has chosen it keeps its own `forward`.
    """
    reached, parts = [inspect.unwrap(function)], list[object]()
    for own in reached:
        if not isinstance(own, FunctionType):
            parts.append(id(own))
        elif not own.__module__.startswith("transformers"):
            return object()
        else:
            parts += [(step.opname, step.argval) for step in dis.get_instructions(own)]
            parts += [own.__code__.co_varnames, repr(own.__defaults__)]
            helpers = (_bare(x) for name, x in _helpers(own).items() if name != "eager_attention_forward")
            reached += [helper for helper in helpers if not any(helper is known for known in reached)]
    return tuple(parts)


def names_in(function: Any) -> tuple[str, ...]:
    """Of the globals and attributes that it uses."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def _methods(kind: type) -> Iterator[FunctionType]:
    """Those that may run once a module is built, without the ones that all modules or models inherit."""
    for base in kind.__mro__:
        shared = base.__module__.startswith(("torch.", "transformers.", "wootz."))
        if not shared or base.__module__.startswith("transformers.models."):
            members = (inspect.unwrap(own) for name, own in vars(base).items() if callable(own) and name not in _SETUP)
            yield from (own for own in members if isinstance(own, FunctionType))


@functools.cache
def looked_into(kind: type) -> frozenset[str]:
    """The attributes whose own attributes its code uses, as "dt_proj" in `self.dt_proj.weight`."""
    loads = "LOAD_ATTR", "LOAD_METHOD"
    pairs = (pair for own in _methods(kind) for pair in itertools.pairwise(dis.get_instructions(own)))
    return frozenset(first.argval for first, second in pairs if first.opname in loads and second.opname in loads)


@functools.cache
def asks_for_sdpa(kind: type) -> bool:
    """Whether its code, or a function that this calls, has that name, and so may act otherwise under another."""
    methods = list(_methods(kind))
    helpers = [inspect.unwrap(own) for m in methods for own in _helpers(m).values() if isinstance(own, FunctionType)]
    constants = [own for function in (*methods, *helpers) for own in function.__code__.co_consts]
    return any("sdpa" in (own if isinstance(own, tuple | frozenset) else (own,)) for own in constants)
