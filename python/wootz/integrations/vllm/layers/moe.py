"""Routed experts, and their routing where that is of a usual kind. Shared experts stay linear layers."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

import wootz
from wootz.formats.format import ALL_NAMES
from wootz.formats.lossless import LOSSLESS
from wootz.integrations.vllm.layers import exchange
from wootz.integrations.vllm.layers.linear import checkpoint_tensors, leave_other_integers, packing_options
from wootz.integrations.vllm.layers.takeover import Change, leave_unless_multiplied, setting, store, stored
from wootz.integrations.vllm.switch import MISFIT, leave_if
from wootz.ops.experts import ExpertsSpec

SCHEMES = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "ModelOptFp8MoEMethod",
    "ModelOptNvFp4FusedMoE",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "CompressedTensorsWNA16MoEMethod",
    "AutoAWQMoEMethod",
    "AutoGPTQMoEMethod",
)
STACKS = ("w13_", "w2_")


def _routing(router: Any, experts: int) -> dict[str, Any] | None:
    """The options of `wootz.route`, if that can stand in for this router."""
    kind, groups = type(router).__name__, getattr(router, "num_expert_group", 0)
    grouped = kind == "GroupedTopKRouter" and experts > groups and experts % groups == 0
    if (
        not (grouped or kind == "FusedTopKRouter")
        or router.scoring_func not in ("softmax", "sigmoid")
        or experts > 1024
    ):
        return None
    options = {"top_k": router.top_k, "scoring": router.scoring_func, "renormalize": router.renormalize}
    if grouped:
        options |= {"groups": groups, "top_groups": router.topk_group, "scale": router.routed_scaling_factor}
    return options


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    packs, lossless_from = True, math.inf
    spec: ExpertsSpec
    moe_kernel: Any

    def __init__(self, original: Any, options: dict[str, Any], router: Any, routing: dict[str, Any] | None) -> None:
        super().__init__(original.moe)
        self.original, self.options, self.router, self.routing = original, options, router, routing
        # vLLM's weight loader asks for these when it reloads.
        self.use_global_sf = getattr(original, "use_global_sf", False)
        self.uses_weight_scale_2_pattern = original.uses_weight_scale_2_pattern

    def create_weights(self, *args: Any, **given: Any) -> None:
        self.original.create_weights(*args, **given)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def experts(self, layer: Any) -> wootz.PackedExperts:
        return wootz.PackedExperts(stored(layer, self.names), self.spec)

    def process_weights_after_loading(self, layer: Any) -> None:
        def stack(prefix: str) -> Any:
            tensors = checkpoint_tensors(layer, self.options, prefix)
            for name, tensor in tensors.items():
                if len(tensor) != layer.local_num_experts:  # It has those of the other ranks too.
                    tensors[name] = tensor[layer.expert_map >= 0]
            return tensors if len(tensors) > 1 else tensors["weight"]

        gate_up, down = map(stack, STACKS)
        lossless = getattr(down, "dtype", None) == torch.bfloat16 and 3 * down.numel() >= self.lossless_from
        if reloads := hasattr(self, "spec"):
            lossless = self.spec.down.format == LOSSLESS.code
        packed = wootz.pack_experts(gate_up, down, LOSSLESS.names[0] if lossless else None, copy=False, **self.options)
        if reloads and lossless and packed.spec != self.spec:
            raise ValueError(MISFIT)
        replaced = [prefix + name for prefix in STACKS for name in ALL_NAMES if hasattr(layer, prefix + name)]
        self.spec, self.names = packed.spec, store(layer, packed.tensors, "w13_weight", replaced)
        if exchange.is_needed(self.moe) and self.moe_kernel is None:
            self.moe_kernel = exchange.make_kernel(layer, self.moe, functools.partial(self.experts, layer))
            self.moe_quant_config = self.moe_kernel.fused_experts.quant_config

    @property
    def is_monolithic(self) -> bool:
        return self.routing is not None

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None) -> Any:
        bias, padding = getattr(self.router, "e_score_correction_bias", None), get_moe_padding_mask(len(x))
        return self.apply(layer, x, *wootz.route(router_logits, bias=bias, padding=padding, **self.routing or {}))

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Any:
        if self.moe_kernel is None:
            options = {"activation": layer.activation.value, "expert_map": layer.expert_map}
            return wootz.moe(x, self.experts(layer), topk_weights.float(), topk_ids, **options)
        return self.moe_kernel.apply(
            x, layer.w13_weight, layer.w13_weight, topk_weights, topk_ids, layer.activation, layer.global_num_experts,
            layer.expert_map, apply_router_weight_on_input=False, **shared,
        )  # fmt: skip


def take(module: Any, model: Any, config: Any) -> Change | None:
    if not isinstance(module, MoERunner):
        return None
    layer, moe, parallel = module.routed_experts, module.moe_config, config.parallel_config
    method, scheme, kinds = layer.quant_method, type(layer.quant_method).__name__, (type(module), type(layer))
    leave_unless_multiplied(layer.params_dtype, config)
    leave_if(
        {
            f"it is a {kinds[0].__name__} of {kinds[1].__name__}": kinds != (MoERunner, RoutedExperts),
            "a kernel was named": config.kernel_config.moe_backend != "auto",
            f"its scheme is {scheme}": scheme not in SCHEMES,
            f"its activation is {layer.activation.value}": layer.activation.value not in ("silu", "gelu", "gelu_tanh"),
            "its activation is clamped": layer.swiglu_limit is not None,
            "its experts have biases": moe.has_bias,
            "it weighs its inputs": layer.apply_router_weight_on_input,
            "its experts move between ranks": parallel.enable_eplb or parallel.enable_elastic_ep,
            "its experts may get adapters": config.lora_config,
        }
    )
    leave_other_integers(method)
    exchange.leave_unless_known(moe)
    options = packing_options(layer, config, quantizes=not getattr(method, "use_a16", False))
    # vLLM records the choices only of its own routers, and exchanges only those.
    own = config.aux_output_config.enabled or exchange.is_needed(moe) or moe.require_decomposed_backend
    routing = None if own else _routing(module.router, moe.num_experts)
    return setting(layer, quant_method=ExpertsMethod(method, options, module.router, routing))
