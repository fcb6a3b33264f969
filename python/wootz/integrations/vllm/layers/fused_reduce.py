"""Rewrites a functionalised graph, so that vLLM's all-reduce, Wootz's norm and any quantiser behind it are one op.

That op finds its peers by the group's name, and looks at the message's size only when it runs. So a compiled graph
holds no address, and serves any number of tokens.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.pattern_matcher import stable_topological_sort

from wootz._library import native
from wootz.ranks.peers import Peers

PEERS: dict[str, Peers] = {}
_UNFUSED = ("round_before_weight", "x_weight", "residual_scale")  # Options of the norm.
_ALLOCATIONS = (torch.ops.aten.new_empty.default, torch.ops.aten.new_empty_strided.default)


@torch.library.custom_op("wootz_vllm::all_reduce_norm", mutates_args=("out", "residual", "scales"))
def all_reduce_norm(
    out: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float, residual: Tensor | None,
    recipe: list[int], scales: Tensor | None, scale: Tensor | None, group_name: str,
) -> None:  # fmt: skip
    peers = PEERS[group_name]
    if peers.takes(len(x), x.shape[1] * x.itemsize):
        total = torch.empty_like(x) if residual is None else residual
        native.all_reduce(
            x, peers.fields, total, residual is not None, out, True, weight, eps, offset, recipe, scales, scale
        )
    else:
        total = torch.ops.vllm.all_reduce(x, group_name)
        native.rms_norm(out, total, weight, eps, offset, residual, False, None, None, recipe, scales, scale)


def _only_reader(value: fx.Node | None, op: Any) -> fx.Node | None:
    """The call of `op` that takes `value` as its x, if nothing else reads that."""
    readers = [user for user in value.users if user.target not in _ALLOCATIONS] if value else []
    if len(readers) != 1:
        return None
    [user] = readers
    if user.target is not auto_functionalized or user.args != (op,):
        return None
    return user if [name for name, given in user.kwargs.items() if given is value] == ["x"] else None


def _results(call: fx.Node, *names: str) -> dict[str, fx.Node]:
    """Those that are used. `names` are the arguments that the op writes to."""
    places: dict[Any, fx.Node] = {user.args[1]: user for user in call.users}
    return {name: places[place] for place, name in enumerate(names, 1) if place in places}


def _fuse(graph: fx.Graph, reduce: fx.Node, norm: fx.Node, part: Any, group_name: str) -> None:
    written, replaced = ("out", "residual", "scales"), [norm, reduce]
    arguments = {name: value for name, value in norm.kwargs.items() if name not in _UNFUSED}
    results = _results(norm, *written)
    if quantize := _only_reader(results.get("out"), native.quantize.default):
        replaced = [quantize, results.pop("out"), *replaced]
        arguments, results = arguments | dict(quantize.kwargs), results | _results(quantize, "out", "scales")
    arguments |= {"x": part, "group_name": group_name}

    with graph.inserting_before(norm):
        fused = graph.call_function(auto_functionalized, (torch.ops.wootz_vllm.all_reduce_norm.default,), arguments)
    fused.meta["val"] = (None, *(arguments[name] and arguments[name].meta["val"] for name in written))  # type: ignore[union-attr]
    for name, result in results.items():
        result.args = (fused, 1 + written.index(name))
    for node in replaced:
        node.replace_all_uses_with(part)  # Only allocations are left, and it has the same dtype and device.
        graph.erase_node(node)


def fuse_all_reduces(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.target is not operator.getitem)
    for reduce in graph.find_nodes(op="call_function", target=torch.ops.vllm.all_reduce.default):
        part, group_name = reduce.args + tuple(reduce.kwargs.values())
        norm = _only_reader(reduce, native.rms_norm.default)
        if norm and group_name in PEERS and not any(norm.kwargs[name] for name in _UNFUSED):
            _fuse(graph, reduce, norm, part, group_name)
    stable_topological_sort(graph)
