"""Runs jobs in vLLM's own environment: `python vllm_driver.py JOBS RESULTS`, both JSON by the job's name.

A job has the arguments of `LLM` as "engine", and "prompts". It may name "adapters", one for each, or a folder to
"reload". With sleep mode on, the engine first sleeps and wakes.
"""

import collections
import gc
import json
import logging
import os
import sys
from pathlib import Path
from unittest import mock

import torch

import vllm_stand_in  # noqa: F401

# isort: split
from vllm import LLM, ModelRegistry, SamplingParams, envs
from vllm.config import CompilationMode
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import deepseek_mtp, deepseek_v2, llama, mistral, qwen3, qwen3_moe
from vllm.platforms import current_platform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

DEFAULTS = {"enforce_eager": True, "max_model_len": 400, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26}
if not current_platform.is_cpu():
    DEFAULTS["gpu_memory_utilization"] = 0.05  # So that tests can share the card.

MODELS = {
    "LlamaForCausalLM": llama.LlamaForCausalLM,
    "MistralForCausalLM": mistral.MistralForCausalLM,
    "Qwen3ForCausalLM": qwen3.Qwen3ForCausalLM,
    "Qwen3MoeForCausalLM": qwen3_moe.Qwen3MoeForCausalLM,
    "DeepseekV3ForCausalLM": deepseek_v2.DeepseekV3ForCausalLM,
    "DeepSeekMTPModel": deepseek_mtp.DeepSeekMTP,
}


class AbsentMla(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return mock.Mock()


def allow_absent_kernels():
    """vLLM makes no layer that it has no kernel for, and on a CPU it has few. The plugin is to take these over."""
    choose = current_platform.get_attn_backend_cls
    current_platform.get_attn_backend_cls = lambda selected, attn_selector_config, **others: (
        f"{__name__}.AbsentMla" if attn_selector_config.use_mla else choose(selected, attn_selector_config, **others)
    )
    mock.patch("vllm.model_executor.layers.attention.mla_attention.get_mla_prefill_backend").start()
    for chooser in ("fp8.select_fp8_moe_backend", "modelopt.select_nvfp4_moe_backend"):
        mock.patch(f"vllm.model_executor.layers.quantization.{chooser}", return_value=(None, None)).start()
    mock.patch("vllm.model_executor.layers.quantization.fp8.init_fp8_linear_kernel").start()


def compile_as_on_a_gpu():
    """On a CPU, vLLM neither traces its all-reduces nor runs its compiler's passes."""
    platform, update = type(current_platform), current_platform.check_and_update_config

    def keep_passes(config):
        update(config)
        config.compilation_config.mode, config.compilation_config.compile_sizes = CompilationMode.VLLM_COMPILE, []

    mock.patch.object(platform, "check_and_update_config", staticmethod(keep_passes)).start()
    mock.patch.object(platform, "use_custom_op_collectives", return_value=True).start()
    # This pass is for kernels that the CPU's build lacks.
    mock.patch("vllm.compilation.passes.utility.fix_functionalization.FixFunctionalizationPass.__call__").start()


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("vllm.wootz").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def run(engine, prompts, new_tokens=8, adapters=None, reload=None):
    log, llm = Log(), LLM(**DEFAULTS | engine)
    result = {"log": log.lines[:], "key": envs.compile_factors().get("WOOTZ_VLLM")}
    if engine.get("enable_sleep_mode"):
        llm.sleep(level=2 if reload else 1)  # The second level discards the weights.
        llm.wake_up()
    if reload:
        before = llm.apply_model(addresses)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload})
        result["stayed"] = before == llm.apply_model(addresses)
    adapters = adapters and [folder and LoRARequest(folder, 1 + i, folder) for i, folder in enumerate(adapters)]
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        outputs = llm.generate([{"prompt_token_ids": own} for own in prompts], sampling, lora_request=adapters)
    names = (event.name() for event in trace.profiler.kineto_results.events())
    result["calls"] = collections.Counter(name.partition("::")[2] for name in names if name.startswith("wootz"))
    [result["bytes"]] = llm.apply_model(lambda model: sum(parameter.nbytes for parameter in model.parameters()))
    if "speculative_config" in engine:
        [result["accepted"]] = (own.value for own in llm.get_metrics() if own.name.endswith("num_accepted_tokens"))
    llm.llm_engine.engine_core.shutdown()
    return result | {"tokens": [list(output.outputs[0].token_ids) for output in outputs]}


if __name__ == "__main__":
    if current_platform.is_cpu():
        allow_absent_kernels()
        if "RANK" in os.environ:
            compile_as_on_a_gpu()
    for name, model in MODELS.items():  # Or vLLM would start a process to look at each.
        ModelRegistry.register_model(name, model)
    results = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            # Some of vLLM's helpers take a minute to compile.
            with torch.compiler.set_stance("force_eager" if (DEFAULTS | job["engine"])["enforce_eager"] else "default"):
                results[name] = run(**job)
        except Exception as error:
            logging.exception(name)
            results[name] = {"error": repr(error)}
        gc.collect()
        cleanup_dist_env_and_memory()
    if os.environ.get("RANK", "0") == "0":
        Path(sys.argv[2]).write_text(json.dumps(results))
