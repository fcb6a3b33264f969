"""The trial of a release of vLLM that Wootz has not been tested with: a tiny model in it, against the runner.

A hook can keep its signature and change its meaning, which only running it shows. That happens in a child process,
once for each release, path and family.
"""

import functools
import logging
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import vllm
from safetensors.torch import save_file

import wootz
from wootz.integrations.vllm import verdicts
from wootz.integrations.vllm.switch import SWITCH, Left, logger
from wootz.layers.mla import MlaConfig
from wootz.layers.moe import MoeConfig
from wootz.models import FAMILIES, model_config
from wootz.models.family import Family
from wootz.models.random import as_modelopt, random_checkpoint, write_config

TESTED_RELEASES = ("0.36.0",)
TIMEOUT_S, TOLERANCE = 900, 0.15  # The latter is of a logprob. One that is of another token is about 1 away.

# For any family. Every token takes every expert, so that no rounding sways a router.
TINY = {
    "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 4, "max_position_embeddings": 512, "tie_word_embeddings": False, "dtype": "bfloat16",
}  # fmt: skip
TINY |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
TINY |= {"linear_num_value_heads": 4, "linear_num_key_heads": 2, "vocab_size_per_layer_input": 512}
TINY_EXPERTS = {
    "num_experts": 4, "n_routed_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 4, "n_group": 1,
    "topk_group": 1, "moe_intermediate_size": 256, "first_k_dense_replace": 1, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid", "shared_expert_intermediate_size": 256,
}  # fmt: skip
WEIGHTS = {"floats": {}, "quantized": as_modelopt("NVFP4"), "mxfp4": {"quantization_config": {"quant_method": "mxfp4"}}}


def _tiny(family: str) -> dict[str, Any]:
    """With a layer of each type, where those differ by more than a window."""
    own = FAMILIES[family]
    differ = own.rope_by_type or own.layer_types != Family.layer_types
    return TINY | {"model_type": family} | ({"layer_types": list(reversed(own.layer_types))} if differ else {})


def _traits(family: str) -> tuple[bool, bool]:
    last = model_config(_tiny(family) | TINY_EXPERTS).layers[-1]
    return isinstance(last.mlp, MoeConfig), isinstance(last.mixer, MlaConfig)


def _in_a_child(device: torch.device, subject: list[str], native: bool) -> str:
    logger.info("Wootz has not been tested with vLLM %s, and is trying it once on a tiny model.", vllm.__version__)
    alone = {
        name: own for name, own in os.environ.items() if not re.match("VLLM_DP_|MASTER_|(LOCAL_)?RANK|WORLD_", name)
    }
    alone |= {SWITCH: "force" if native else "force,-native", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        alone["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index] if visible else str(device.index)
    try:
        command = [sys.executable, "-m", __name__, *subject]
        child = subprocess.run(command, env=alone, capture_output=True, errors="replace", timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Left(f"its trial of vLLM {vllm.__version__} could not run: {error}") from error
    if child.returncode == 0:
        return verdicts.PASSED
    errors = re.findall(r"\b\w*(?:Error|Exception): .*", child.stderr) or [f"status {child.returncode}"]
    if re.search("out of memory|free memory|busy", errors[-1], re.IGNORECASE):  # Nothing to remember.
        raise Left(f"its trial of vLLM {vllm.__version__} could not run: {errors[-1]}")
    return str(errors[-1])


def require(device: torch.device, model: Any, native: bool) -> None:
    """Raises unless this vLLM gives the runner's results, on such a model and that path."""
    if vllm.__version__ in TESTED_RELEASES:
        return
    alike = (own for own in FAMILIES if _traits(own) == (model.is_moe, model.use_mla))
    family = kind if (kind := model.hf_text_config.model_type) in FAMILIES else next(alike, next(iter(FAMILIES)))
    weights = "mxfp4" if family == kind and "mxfp4" in str(model.quantization) else "quantized"
    subject = [family, "native" if native else "layers", weights if model.quantization else "floats"]
    name = re.sub(r"\W", "-", " ".join([vllm.__version__, *subject]))
    if (verdict := verdicts.remembered(device, name, lambda: _in_a_child(device, subject, native))) != verdicts.PASSED:
        kept = verdicts.path(device, name)
        raise Left(f"vLLM {vllm.__version__} failed a trial ({verdict}). Delete {kept} to try again")


def _write(folder: Path, family: str, weights: str) -> None:
    stored = _tiny(family) | (TINY_EXPERTS if _traits(family)[0] else {}) | WEIGHTS[weights]
    write_config(folder, stored)
    save_file(dict(random_checkpoint(stored, torch.device("cpu"))), folder / "model.safetensors")


def _run(folder: Path, native: bool) -> None:
    """Prompts come in chunks beside decodes. The last finds its beginning in the cache, and the first ends alone."""
    lines: list[str] = []
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.append(record.getMessage()) or True)  # type: ignore[func-returns-value]
    graphs = torch.cuda.is_available()
    engine = vllm.LLM(
        str(folder), skip_tokenizer_init=True, max_model_len=512, max_num_seqs=4, max_num_batched_tokens=192,
        kv_cache_memory_bytes=1 << 25, gpu_memory_utilization=0.01, enforce_eager=not graphs,
    )  # fmt: skip
    if ("as its own model" if native else "takes over") not in lines[-1] or "has moved" in lines[-1]:
        raise RuntimeError(lines[-1])
    tokens, runner = [(7 * i * i + 3) % 512 for i in range(300)], wootz.load(folder, dtype="bfloat16")
    prompts = [tokens[290:], tokens[:280], tokens[5:50], tokens[:200]]
    greedy = functools.partial(vllm.SamplingParams, temperature=0, detokenize=False, ignore_eos=True)
    sampling = [greedy(max_tokens=10), *[greedy(max_tokens=5, logprobs=5)] * 3]
    results = engine.generate([{"prompt_token_ids": own} for own in prompts], sampling, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        expected = runner.logits([*prompt, *output.token_ids[:-1]])[len(prompt) - 1 :].log_softmax(1).tolist()
        steps = zip(output.logprobs or (), expected, strict=False)
        gaps = [abs(own.logprob - row[token]) for step, row in steps for token, own in step.items()]
        gaps += [max(row) - row[token] for row, token in zip(expected, output.token_ids, strict=True)]
        if not all(gap <= TOLERANCE for gap in gaps):
            raise RuntimeError(f"a logprob is {max(gaps):.2f} from the runner's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _write(Path(scratch), sys.argv[1], sys.argv[3])
        _run(Path(scratch), sys.argv[2] == "native")
