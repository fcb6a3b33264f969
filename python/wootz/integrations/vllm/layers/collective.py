"""The all-reduces of tensor parallelism, through a pass of vLLM's compiler."""

from typing import Any

from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.platforms import current_platform

from wootz.integrations.vllm.layers.fused_reduce import fuse_all_reduces
from wootz.integrations.vllm.layers.takeover import Change
from wootz.integrations.vllm.peers import tp_peers
from wootz.integrations.vllm.switch import Switch, leave_if


class FusionPass(InductorPass):  # type: ignore[misc]
    """It follows any pass of the user's. The key of the compile cache has Wootz's version already."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __call__(self, graph: fx.Graph) -> None:
        if self.earlier:
            self.earlier(graph)
        fuse_all_reduces(graph)

    def uuid(self) -> str:
        return f"{self.hash_source(self, fuse_all_reduces)} {self.earlier and self.earlier.uuid()}"


def add_pass(config: Any) -> None:
    """Before the model is made, which copies these options. The pass does nothing until `take` has made peers."""
    options, key = config.compilation_config.inductor_compile_config, current_platform.pass_key
    several = config.parallel_config.tensor_parallel_size > 1 and current_platform.use_custom_op_collectives()
    if several and not isinstance(options.get(key), FusionPass):
        options[key] = FusionPass(options.get(key))


def take(module: Any, model: Any, config: Any) -> Change | None:
    if not isinstance(module, RowParallelLinear) or module.tp_size == 1:
        return None
    compilation = config.compilation_config
    compiles = compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor"
    added = isinstance(compilation.inductor_compile_config.get(current_platform.pass_key), FusionPass)
    Switch.read().require("all_reduce")
    leave_if(
        {
            "vLLM's passes do not run": not compiles,
            "its all-reduces are not traced": not (added and get_tp_group().use_custom_op_call),
        }
    )
    return lambda: peers.remark() if (peers := tp_peers(config, Switch.read())) else None
