"""Runs jobs in vLLM's own environment: `python vllm_driver.py JOBS RESULTS`, both JSON by the job's name.

A job has the arguments of `LLM` as "engine", "prompts" and the plugin's "switch". It may name "adapters", one for each
prompt, a folder to "reload" or to "push" tensor by tensor, a "regex" for the text, a text that is "pictured" with an
image, or the layout of an "exchange". With "lossless", that format counts as faster on any device. With
sleep mode on, the engine first sleeps and wakes.
"""

import collections
import contextlib
import gc
import json
import logging
import os
import random
import re
import sys
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoProcessor
from vllm import LLM, SamplingParams, envs
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.plugins import load_general_plugins
from vllm.sampling_params import StructuredOutputsParams

DEFAULTS = {"max_model_len": 400, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.02}
DEFAULTS |= {"enforce_eager": not torch.cuda.is_available(), "disable_log_stats": False}


LOG = Path(os.environ.setdefault("TEST_VLLM_LOG", f"{sys.argv[2]}.log{os.environ.get('RANK', '')}"))


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def nbytes(model):
    storages = (parameter.untyped_storage() for parameter in model.parameters())
    return sum({own.data_ptr(): own.nbytes() for own in storages}.values())


def push(model, folder, dropped):
    """As trainers do: in any order, each by a call of its own, from a buffer that is used again."""
    tensors = list(load_file(Path(folder, "model.safetensors")).items())
    random.Random(0).shuffle(tensors)
    for name, tensor in tensors:
        if name != dropped:
            model.load_weights([(name, buffer := tensor.to(next(model.parameters()).device, copy=True))])
            buffer.view(-1).view(torch.uint8).fill_(255)


def refusal_to_save(model):
    try:
        model.state_dict()
    except RuntimeError as error:
        return str(error)


@contextlib.contextmanager
def exchanging(layout):
    """One rank then takes the way that several would."""
    from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

    from wootz.integrations.vllm.layers import exchange

    def batches(moe, **others):
        return BatchedPrepareAndFinalize(moe.max_num_tokens, moe.num_local_experts, 1, 0)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(exchange, "is_needed", lambda moe: True))
        if layout == "batched":
            stack.enter_context(mock.patch.object(exchange, "BATCHED", exchange.STANDARD))
            maker = "vllm.model_executor.layers.fused_moe.oracle.base.maybe_make_prepare_finalize"
            stack.enter_context(mock.patch(maker, batches))
        yield


def generate(llm, prompts, new_tokens, adapters, regex):
    adapters = adapters and [folder and LoRARequest(folder, 1 + i, folder) for i, folder in enumerate(adapters)]
    form = {"structured_outputs": StructuredOutputsParams(regex=regex)} if regex else {"ignore_eos": True}
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=0, **form)
    given = [{"prompt_token_ids": own} for own in prompts]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        results = llm.generate(given, sampling, lora_request=adapters, use_tqdm=False)
        sampling.logprobs = None  # Which lets Wootz draw the tokens.
        [plain] = llm.generate(given[0], sampling, lora_request=adapters and adapters[0], use_tqdm=False)
    sampling.logprobs = 0
    names = [event.name() for event in trace.profiler.kineto_results.events()]
    [again] = llm.generate(given[1], sampling, lora_request=adapters and adapters[1], use_tqdm=False)
    caching = llm.llm_engine.vllm_config.cache_config.enable_prefix_caching  # Not for MLA on a CPU.
    outputs = [result.outputs[0] for result in (*results, again)]
    return {
        "calls": collections.Counter(name.partition("::")[2] for name in names if re.match("wootz::[^_]", name)),
        "deferred": names.count("wootz::_begin_step"),
        "tokens": [list(output.token_ids) for output in outputs],
        "logprobs": [[step[t].logprob for t, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs],
        "plain": list(plain.outputs[0].token_ids),
        "texts": [output.text for output in outputs],
        "cached": again.num_cached_tokens if caching else None,
    }


def look(llm, folder, text, new_tokens):
    image = Image.frombytes("RGB", (48, 32), random.Random(0).randbytes(48 * 32 * 3))
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=0, ignore_eos=True)
    [result] = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, sampling, use_tqdm=False)
    [output], inputs = (
        result.outputs,
        AutoProcessor.from_pretrained(folder)(text=text, images=image, return_tensors="pt"),
    )
    return {
        "inputs": {name: own.tolist() for name, own in inputs.items()},
        "prompt": result.prompt_token_ids,
        "tokens": list(output.token_ids),
        "logprobs": [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)],
    }


def run(
    engine, prompts, switch, new_tokens=5, adapters=None, reload=None, pushed=None, dropped=None, regex=None,
    pictured=None,
):  # fmt: skip
    os.environ["WOOTZ_VLLM"] = switch
    LOG.write_text("")
    llm = LLM(**DEFAULTS | engine)
    try:
        result = {"log": LOG.read_text().splitlines(), "key": envs.compile_factors().get("WOOTZ_VLLM")}
        if not new_tokens:
            return result
        before = llm.apply_model(addresses)
        if engine.get("enable_sleep_mode"):
            llm.sleep(level=2 if reload else 1)  # The second level discards the weights.
            llm.wake_up()
        if reload:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": reload})
        if pushed:
            llm.apply_model(lambda model: push(model, pushed, dropped))
        if pictured:
            return result | {"pictured": look(llm, engine["model"], pictured, new_tokens)}
        result |= generate(llm, prompts, new_tokens, adapters, regex)
        result["stayed"] = before == llm.apply_model(addresses)
        result |= {"saving": llm.apply_model(refusal_to_save)[0], "bytes": llm.apply_model(nbytes)[0]}
        result["graphs"] = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
        accepted = (own.value for own in llm.get_metrics() if own.name.endswith("num_accepted_tokens"))
        return result | {"accepted": sum(accepted)}
    finally:
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    load_general_plugins()
    if not torch.cuda.is_available():  # One token's ops then wait for the end of its step, as on Hopper.
        mock.patch("wootz.layers.block.fuses_steps", return_value=True).start()
    results = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            eager, layout = (DEFAULTS | job["engine"])["enforce_eager"], job.pop("exchange", None)
            gains = mock.patch("wootz.ops.packing.lossless_gains_from", return_value=0)
            with (
                torch.compiler.set_stance("force_eager" if eager else "default"),  # Some helpers take a minute.
                gains if job.pop("lossless", False) else contextlib.nullcontext(),
                exchanging(layout) if layout else contextlib.nullcontext(),
            ):
                results[name] = run(**job)
        except Exception as error:
            logging.exception(name)
            results[name] = {"error": repr(error)}
        gc.collect()
        cleanup_dist_env_and_memory()
    if os.environ.get("RANK", "0") == "0":
        Path(sys.argv[2]).write_text(json.dumps(results))
