"""The compile pass that fuses vLLM's all-reduce, on graphs like vLLM's. It needs no vLLM."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import wootz
from wootz.check.tensors import assert_same_bits, randn
from wootz.integrations.vllm.layers import fused_reduce

pytestmark = pytest.mark.slow

EVERYONE = {}
LIBRARY = torch.library.Library("vllm", "FRAGMENT")
LIBRARY.define("all_reduce(Tensor tensor, str group_name) -> Tensor")
LIBRARY.impl("all_reduce", lambda x, group_name: wootz.all_reduce(x, EVERYONE[group_name]), "CPU")
LIBRARY.impl("all_reduce", lambda x, group_name: torch.empty_like(x), "Meta")


@pytest.fixture(autouse=True)
def groups(monkeypatch):
    """Each thread's rank has a name of its own. The fused op has room for 8 tokens, and vLLM's for more."""
    for table, max_bytes in (EVERYONE, 1 << 16), (fused_reduce.PEERS, 4096):
        for own in wootz.Peers.in_process(2, device="cpu", max_bytes=max_bytes, timeout=20):
            monkeypatch.setitem(table, f"tp:{own.rank}", own)


def rewritten(layer):
    """Its graph, traced once for any number of tokens, and the names of its ops."""

    def keep(module, _):
        fused_reduce.fuse_all_reduces(module.graph)
        module.graph.lint()
        module.recompile()
        calls = (node.args[0] if "auto_func" in node.name else node.target for node in module.graph.nodes)
        names.extend(own.name().partition("::")[2] for own in calls if getattr(own, "namespace", "aten") != "aten")
        return module

    names = []
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=aot_autograd(fw_compiler=keep))
    return compiled, names


def layer(format, with_residual, also_uses, group_name, x, residual, weight):
    total = torch.ops.vllm.all_reduce(x, group_name=group_name)
    residual = residual + 0 if with_residual else None
    y = wootz.rms_norm(total, weight, 1e-6, residual=residual)
    results = (
        [y] if format is None else [*wootz.quantize(y, format, scale=torch.ones(1) if format == "nvfp4" else None)]
    )
    return results + [residual] * with_residual + {"": [], "sum": [total], "norm": [y]}[also_uses]


@pytest.mark.parametrize(
    ("format", "with_residual", "also_uses", "ops"),
    [
        (None, False, "", ["all_reduce_norm"]),
        (None, True, "", ["all_reduce_norm"]),
        ("fp8-block", True, "", ["all_reduce_norm"]),
        ("nvfp4", False, "", ["all_reduce_norm"]),
        ("fp8", True, "norm", ["all_reduce_norm", "quantize"]),
        (None, True, "sum", ["all_reduce", "rms_norm"]),
    ],
)
def test_fuses_what_nothing_else_reads_and_keeps_the_results(format, with_residual, also_uses, ops):
    torch.compiler.reset()
    layers = [functools.partial(layer, format, with_residual, also_uses, f"tp:{rank}") for rank in range(2)]
    weight, graphs = randn(256), []
    for own in layers:  # One at a time and alone, since tracing holds a lock.
        compiled, names = rewritten(own)
        alone = dict.fromkeys(EVERYONE, *wootz.Peers.in_process(1, device="cpu"))
        with pytest.MonkeyPatch.context() as patch, torch._inductor.config.patch(enable_auto_functionalized_v2=False):
            for table in EVERYONE, fused_reduce.PEERS:
                for name in alone:
                    patch.setitem(table, name, alone[name])
            compiled(randn(5, 256), randn(5, 256), weight)
        assert names == ops
        graphs.append(compiled)

    for tokens in 3, 20:
        parts, residual = randn(2, tokens, 256), randn(tokens, 256)
        with ThreadPoolExecutor(2) as threads:
            got, expected = (
                list(threads.map(lambda call, x, r=residual: call(x.clone(), r, weight), calls, parts))
                for calls in (graphs, layers)
            )
        for ours, theirs in zip(sum(got, []), sum(expected, []), strict=True):  # noqa: RUF017
            assert_same_bits(ours, theirs)
