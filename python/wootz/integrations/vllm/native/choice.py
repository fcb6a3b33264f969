"""Whether Wootz's own model computes all that vLLM's would, and how to read its weights."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationMode
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.model_loader import get_model_cls

from wootz.checkpoint.config import declared_quantization
from wootz.checkpoint.split import Split
from wootz.formats.schemes import read_declarations, read_scheme
from wootz.integrations.vllm.layers.attention import leave_unless_usual
from wootz.integrations.vllm.layers.takeover import has_unknown_drafts, leave_unless_multiplied
from wootz.integrations.vllm.native.slots import state_dtypes
from wootz.integrations.vllm.switch import Left, Switch, leave_if
from wootz.layers.mla import MlaConfig
from wootz.layers.step import CacheSpec, StateSpec
from wootz.layers.transformer import ModelConfig
from wootz.models import FAMILIES, WRAPPERS, architecture_of, model_config
from wootz.models.random import RandomTensors

# From `--quantization` of a 16-bit checkpoint to the format of `pack`.
ONLINE = {"fp8": "fp8-tensor", "fp8_per_tensor": "fp8-tensor", "fp8_per_channel": "fp8", "fp8_per_block": "fp8-block"}

# vLLM acts on these keys of a config, and transformers does not, or only in some families.
VLLM_KEYS = (
    "dual_chunk_attention_config", "llama_4_scaling", "ada_rms_norm_t_cond", "index_topk", "logit_scale", "layer_scale",
)  # fmt: skip
VLLM_ROPE_KEYS = ("mrope_section", "llama_4_scaling_beta", "alpha", "short_mscale", "long_mscale")


@dataclass(frozen=True)
class Recipe:
    config: ModelConfig
    dtype: torch.dtype
    quantization: dict[str, Any] | None  # The checkpoint's config of it.
    quantize: str | None

    def random(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        return iter(RandomTensors(self.config, read_declarations(self.quantization), device, self.dtype))


def _leave_other_models(model: Any) -> None:
    stored, kind = model.hf_config, model.hf_config.model_type
    leave_if({f"Wootz has no model of type {kind}": kind not in (*FAMILIES, *WRAPPERS)})
    own, named = get_model_cls(model).__module__, [name.replace("_", "") for name in model.architectures]
    remote = model.trust_remote_code and getattr(stored, "auto_map", None) and ".transformers" in own
    leave_if(
        {
            f"it is a {model.architecture}": named != [architecture_of(kind).replace("_", "")],
            "its code is not vLLM's": remote or not own.startswith("vllm."),
            "an implementation was named": model.model_impl != "auto",
            "its towers are transformers' code": kind in WRAPPERS and ".transformers" in own,
            "only its encoder runs": model.multimodal_config and model.multimodal_config.mm_encoder_only,
            **{f"its config has {key}": getattr(model.hf_text_config, key, None) for key in VLLM_KEYS},
        }
    )


def _leave_other_ropes(model: Any, own: ModelConfig) -> None:
    given = getattr(model.hf_text_config, "rope_parameters", None) or {}
    known = {"mrope_section": any(rope.sections for rope in own.ropes)}
    known["llama_4_scaling_beta"] = any(rope.growth for rope in own.ropes)
    for rope in [by_type for by_type in given.values() if isinstance(by_type, dict)] or [given]:
        leave_if(
            {
                "its rope is dynamic": rope.get("rope_type") == "dynamic",
                "its rope's axes do not take turns": model.uses_mrope and not rope.get("mrope_interleaved"),
                **{f"its rope has {key}": key in rope and not known.get(key) for key in VLLM_ROPE_KEYS},
            }
        )


def _leave_other_caches(config: Any, own: ModelConfig, switch: Switch) -> None:
    model, cache, specs = config.model_config, config.cache_config, own.cache_specs(Split())
    reads_back = own.layer_inputs or any(isinstance(spec, CacheSpec) and spec.source is not None for spec in specs)
    draft, windows = getattr(config.speculative_config, "draft_model_config", None), {spec.window for spec in specs}
    leave_if(
        {
            f"its context is over {own.max_context:,}": model.max_model_len > own.max_context,
            "vLLM gives it a window that transformers does not": cache.sliding_window
            and windows != {cache.sliding_window},
            "its stages would read each other's": reads_back and config.parallel_config.pipeline_parallel_size > 1,
            "some of its layers skip the prompt": reads_back and cache.kv_sharing_fast_prefill,
            "its drafts read its cache": draft and draft.hf_config.model_type == "gemma4_mtp",
        }
    )
    if any(isinstance(spec, StateSpec) for spec in specs):
        inputs, state = state_dtypes(config)
        leave_if(
            {
                f"its states are {inputs} and {state}": inputs != model.dtype or state not in (inputs, torch.float32),
                "its states are replayed": cache.use_replayssm,
                "its states are laid out by channel": is_conv_state_dim_first(),
                "its cache is shared with another engine": config.kv_transfer_config,
            }
        )
    if any(isinstance(layer.mixer, MlaConfig) for layer in own.layers):  # There is no handing that back by itself.
        switch.require("mla")
        leave_if({"MLA is off": not model.use_mla, "vLLM rescales it for float16": model.dtype == torch.float16})
        stored_cache = getattr(config.quant_config, "kv_cache_scheme", None) and "fp8"
        leave_unless_usual(stored_cache or cache.cache_dtype, config)


def _leave_other_features(config: Any) -> None:
    model, parallel, drafts = config.model_config, config.parallel_config, config.speculative_config
    kernels, mode, staged = config.kernel_config, config.compilation_config.mode, parallel.pipeline_parallel_size > 1
    leave_unless_multiplied(model.dtype, config)
    leave_if(
        {
            "LoRA is on": config.lora_config,
            "its tokens travel between ranks": model.is_moe and parallel.data_parallel_size > 1,
            "its experts move between ranks": parallel.enable_eplb or parallel.enable_elastic_ep,
            "its experts are dealt in turn": parallel.expert_placement_strategy != "linear",
            "its prompts are split": parallel.prefill_context_parallel_size > 1,
            "its batches are split": parallel.use_ubatching,
            "its experts' choices are asked for": config.aux_output_config.enabled,
            "its drafts are of another kind": has_unknown_drafts(config),
            "its drafts read several stages": staged and drafts and drafts.uses_aux_hidden_states,
            "a kernel was named": {kernels.linear_backend, kernels.moe_backend} != {"auto"},
            "it is compiled whole": mode not in (CompilationMode.NONE, CompilationMode.VLLM_COMPILE),
        }
    )


def _formats(model: Any) -> tuple[dict[str, Any] | None, str | None]:
    stored = declared_quantization(model.hf_config.to_dict())
    online = None if stored else model.quantization
    leave_if(
        {
            f"its quantisation is {online}": online and online not in ONLINE,
            "its quantisation has options": model.quantization_config != resolve_quantization_config(online, None),
        }
    )
    # vLLM quantises the activations of ModelOpt's block FP8, whatever its name says.
    return json.loads(json.dumps(stored).replace("FP8_PB_WO", "FP8_BLOCK_SCALES")), ONLINE.get(online or "")


def recipe(config: Any, model: Any, prefix: str, switch: Switch) -> Recipe:
    """Raises `Left` if vLLM is to build its own model."""
    leave_if({"it is a draft": prefix or model.runner_type == "draft" or model is not config.model_config})
    leave_if({"it does not generate": model.runner_type != "generate" or model.convert_type != "none"})
    switch.require("native", "activations", "norms", "rope", "linear", *["moe"] * model.is_moe)
    _leave_other_models(model)
    _leave_other_features(config)
    quantization, quantize = _formats(model)
    try:
        own = model_config(model.hf_config.to_dict())
        read_scheme(quantization)
    except ValueError as error:
        raise Left(str(error)) from None
    _leave_other_ropes(model, own)
    _leave_other_caches(config, own, switch)
    return Recipe(own, model.dtype, quantization, quantize)
