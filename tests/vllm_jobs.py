"""Small models as jobs for `vllm_driver.py`, and what should come of them."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import families
import wootz
from checkpoints import (
    DEEPSEEK,
    FEW_TOKENS,
    GPT_OSS,
    QWEN3_MOE,
    add_qwens_predictor,
    edit_json,
    edit_tensors,
    reference,
    write_adapter,
    write_block_fp8,
    write_int4,
    write_multimodal,
    write_nvfp4,
    write_predicting,
    write_seeing,
    write_tiny,
)
from support import launcher
from wootz import _library

TESTS = Path(__file__).parent
PYTHON = Path(os.environ.get("WOOTZ_TEST_VLLM") or TESTS.parent / "build/vllm") / "bin/python"
MARKS = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.skipif(not PYTHON.exists(), reason="run scripts/setup_vllm")]

TOKENS = [(7 * i * i + 3) % 256 for i in range(300)]
PROMPTS = [TOKENS[:5], TOKENS[5:280], TOKENS[280:]]
FEW = [[token % FEW_TOKENS["vocab_size"] for token in prompt] for prompt in PROMPTS]

# How far a logprob may be off, as a share of the largest logit.
SLACK = {"float32": 2**-15, "float16": 2**-8, "bfloat16": 2**-5, "fp8": 2**-4}

ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 20},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 64, "intermediate_size": 256, "tie_word_embeddings": True},
    "qwen3_moe": QWEN3_MOE | {"intermediate_size": 256},
    "deepseek_v3": DEEPSEEK | ROUTING,
    "gpt_oss": GPT_OSS
    | {"hidden_size": 128, "intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 4},
    # FP8 activations sway a router's choice, even between two dtypes of the runner. This one has none to make.
    "every expert": QWEN3_MOE | {"num_hidden_layers": 1, "num_experts_per_tok": 8},
    "few tokens": FEW_TOKENS | {"num_hidden_layers": 8},
    "gemma2": {"model_type": "gemma2", "head_dim": 32, "sliding_window": 20, "attn_logit_softcapping": 3.0},
}
CONFIGS |= families.CONFIGS | {"kimi_k2": families.CONFIGS["kimi_k2"] | ROUTING}
CONFIGS["minimax_m2"] = CONFIGS["minimax_m2"] | {"scoring_func": "sigmoid", "use_routing_bias": True}
CONFIGS["hybrid, few tokens"] = CONFIGS["qwen3_5_text"] | FEW_TOKENS
CONFIGS["hybrid, one launch"] = CONFIGS["qwen3_5_text, usual heads"] | {"hidden_size": 256, "intermediate_size": 384}
CONFIGS["padded pages"] = CONFIGS["gemma4_text"] | {"head_dim": 96}  # Neither kind's pages divide the other's.
CONFIGS["longrope"] = CONFIGS["phi3"] | {
    "original_max_position_embeddings": 4,  # Shorter than every prompt, so that transformers takes the long factors.
    "rope_scaling": {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [1.5 + i for i in range(12)]},
}
CONFIGS["qwen3, retrained"] = CONFIGS["qwen3"] | {"seed": 5}


def steadied(folder):
    """So that 16-bit rounding cannot sway a router.

    One with a bias follows that. Any other reads only the residual's first values, which no layer writes, and which
    each token's embedding has evenly spaced, in an order of its own.
    """

    def edit(tensors):
        def named(pattern):
            return [own for name, own in tensors.items() if re.search(pattern, name)]

        if biases := named("correction_bias$"):
            for own in biases:
                own *= 64
            return
        experts, hidden = (routers := named(r"(\.gate|router\.proj)\.weight$"))[0].shape
        for own in routers:
            own.copy_(16 * torch.eye(experts, hidden)[torch.randperm(experts)])
        for own in named(r"embed_tokens\.weight$"):
            own[:, :experts] = (torch.rand(len(own), experts).argsort() - experts // 2) / 16
        for own in named(r"(o_proj|out_proj|down_proj|w2)(\.weight)?$"):
            own[..., :experts, :] = 0
        for own in named(r"(post_attention_layernorm\.weight|router\.scale)$"):
            own[:experts] = float(own[0])

    torch.manual_seed(2)
    with torch.device("cpu"):
        edit_tensors(folder, edit)
    return folder


class Models:
    """Each is written when first asked for."""

    def __init__(self, root):
        self.root, self.get = root, functools.cache(self._write)

    def _write(self, name, format=None):
        folder = self.root / re.sub(r"\W", "_", f"{name} {format}")
        if name == "mtp":
            return steadied(write_predicting(folder, **FEW_TOKENS, **ROUTING))
        if name in families.SIGHT:
            return write_seeing(folder, name, *families.MULTIMODAL[name], *families.SIGHT[name][1:])
        if name == "kimi_k25":
            return write_kimi(folder)
        if name in families.MULTIMODAL:
            return write_multimodal(folder, name, *families.MULTIMODAL[name])
        if name == "hybrid mtp":
            config = CONFIGS["hybrid, few tokens"]
            add_qwens_predictor(write_tiny(folder, **config), folder.with_suffix(".layer"), **config)
            return folder
        if name.startswith("steady ") and format is None:
            return steadied(shutil.copytree(self.get(name.removeprefix("steady ")), folder))
        if format is None:
            return write_tiny(folder, **CONFIGS[name])
        if format == "lora":
            return write_adapter(
                self.get(name), folder, r=8, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"]
            )
        if format.startswith("eagle"):
            return write_eagle(folder, third=format == "eagle3")
        write = {"nvfp4": write_nvfp4, "fp8-block": write_block_fp8, "int4": write_int4}[format]
        return write(self.get(name), folder, folder.with_suffix(".plain"))[0]


def write_kimi(folder):
    """Under its publisher's name for the class. vLLM cannot read the tower as transformers saves it."""
    text, others = families.MULTIMODAL["kimi_k25"]
    write_multimodal(folder, "kimi_k25", text | ROUTING, others | {"image_token_id": 259})
    edit_tensors(folder, lambda own: [own.pop(name) for name in list(own) if "language_model" not in name])
    edit_json(folder / "config.json", architectures=["KimiK25ForConditionalGeneration"])
    media = {"merge_kernel_size": 2, "temporal_merge_kernel_size": 4} | families.PIXELS
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": media}))
    return folder


def write_eagle(folder, third):
    """One layer of a Llama, behind a projection of the target's states. EAGLE 3's is twice as wide at first."""
    write_tiny(folder, seed=3, **FEW_TOKENS, num_hidden_layers=1)
    tensors = {name.removeprefix("model."): own for name, own in load_file(folder / "model.safetensors").items()}
    del tensors["embed_tokens.weight"]
    with torch.device("cpu"):
        tensors["fc.weight"] = torch.randn(128, 128 * (2 + third)) / 16
        if third:
            tensors |= {name: own.repeat(1, 2) for name, own in tensors.items() if re.search("[qkv]_proj", name)}
            tensors["layers.0.hidden_norm.weight"] = torch.ones(128)
            edit_json(folder / "config.json", draft_vocab_size=FEW_TOKENS["vocab_size"])
        else:
            for name in ("norm", "lm_head", "layers.0.input_layernorm"):
                del tensors[f"{name}.weight"]
    save_file(tensors, folder / "model.safetensors")
    return folder


def environment(folder, **more):
    """With the plugin of `vllm_shims.py`, and records of its own."""
    (plugin := folder / "shims-0.dist-info").mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Name: shims\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[vllm.general_plugins]\nshims = vllm_shims:register\n")
    paths = [str(folder), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "WOOTZ_LIBRARY": str(_library.PATH), "WOOTZ_CACHE": str(folder)}
    settings |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1"}
    settings |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    if not torch.cuda.is_available():
        settings |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        settings["CUDA_VISIBLE_DEVICES"] = ""
    return os.environ | settings | more


def run_jobs(folder, jobs, ranks=1, **variables):
    assert ranks == 1 or len(jobs) == 1, "a second would meet the first's addresses in torchrun's store, and hang"
    (folder / "jobs").write_text(json.dumps(jobs, default=str))
    command = launcher(ranks, PYTHON) if ranks > 1 else [PYTHON]
    command += [TESTS / "vllm_driver.py", folder / "jobs", folder / "results"]
    subprocess.run(command, env=environment(folder, **variables), check=True, timeout=1200, stdout=sys.stderr)
    return json.loads((folder / "results").read_text())


def job(model, dtype, prompts=PROMPTS, switch="force", engine=None, **options):
    given = {"model": model, "dtype": dtype, "skip_tokenizer_init": "regex" not in options} | (engine or {})
    return {"engine": given, "prompts": prompts, "switch": switch} | options


def varied(given, **engine):
    return given | {"engine": given["engine"] | engine}


def by_layers(given):
    return given | {"switch": f"{given['switch']},-native"}


def on_two_ranks(given, **engine):
    """With none of vLLM's own all-reduces that need a card for each rank."""
    return varied(given, distributed_executor_backend="external_launcher", disable_custom_all_reduce=True, **engine)


def in_two_stages(given):
    """vLLM starts their processes itself."""
    return varied(given, distributed_executor_backend="mp", pipeline_parallel_size=2)


def drafting(target, dtype, method, **options):
    drafts = {"speculative_config": {"method": method, "num_speculative_tokens": 2} | options}
    return job(target, dtype, FEW, engine=drafts, new_tokens=12)


def native_jobs(models, finest):
    """By name, functions that give them. `finest` is the dtype of those that need no other."""
    get, chunked = models.get, {"max_num_batched_tokens": 192}
    deep = "bfloat16" if finest == "float16" else finest  # vLLM rescales DeepSeek for float16.
    jobs = {name: lambda name=name: job(get(name), finest, engine=chunked) for name in [*CONFIGS][:4]}
    steady = "" if finest == "float32" else "steady "
    return jobs | {
        "qwen3_moe": lambda: job(get(f"{steady}qwen3_moe"), finest, engine=chunked),
        "deepseek_v3": lambda: job(get(f"{steady}deepseek_v3"), deep, engine=chunked),
        "gpt_oss": lambda: job(get("gpt_oss"), "bfloat16" if finest == "float16" else finest, engine=chunked),
        "int4": lambda: job(get("every expert", "int4"), "bfloat16"),
        "lossless": lambda: job(get("qwen3"), "bfloat16", lossless=True, reload=get("qwen3, retrained")),
        "lossless experts": lambda: job(get("every expert"), "bfloat16", lossless=True, reload=get("every expert")),
        "nvfp4": lambda: job(get("steady qwen3_moe", "nvfp4"), "bfloat16"),
        "fp8-block": lambda: job(get("every expert", "fp8-block"), "bfloat16"),
        "online fp8": lambda: job(get("qwen3"), "bfloat16", engine={"quantization": "fp8"}),
        "reloaded": lambda: job(get("qwen3", "nvfp4"), "bfloat16", reload=get("qwen3, retrained", "nvfp4")),
        "dummy, then pushed": lambda: job(
            get("steady qwen3_moe", "nvfp4"),
            "bfloat16",
            engine={"load_format": "dummy"},
            pushed=get("steady qwen3_moe", "nvfp4"),
        ),
        "ngram": lambda: drafting(get("few tokens"), finest, "ngram", prompt_lookup_min=1, prompt_lookup_max=3),
        "eagle": lambda: drafting(get("few tokens"), finest, "eagle", model=get("few tokens", "eagle")),
        "eagle3": lambda: drafting(get("few tokens"), finest, "eagle3", model=get("few tokens", "eagle3")),
        "mtp": lambda: drafting(get("mtp"), deep, "mtp"),
    }


def family_jobs(models, finest):
    """As `native_jobs`, for the families that are unlike Llama. A hybrid's pages are as large as its states."""
    get, chunked = models.get, {"max_num_batched_tokens": 192}
    deep = "bfloat16" if finest == "float16" else finest  # vLLM runs neither Gemma nor DeepSeek as is in float16.

    def of(name, **engine):
        stored = CONFIGS.get(name) or families.MULTIMODAL[name][0]
        routes = finest != "float32" and any("experts" in key for key in stored)
        dtype = deep if stored["model_type"].startswith(("gemma", "kimi")) else finest
        return job(get(f"steady {name}" if routes else name), dtype, engine=chunked | engine)

    def uncached(given):
        return varied(given, enable_prefix_caching=False)

    ngram = {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return (
        {name: functools.partial(of, name) for name in [*families.CONFIGS, "longrope"]}
        | {f"{name}'s text": functools.partial(of, name, language_model_only=True) for name in families.MULTIMODAL}
        | {
            "gemma4_text": lambda: uncached(of("gemma4_text")),  # Its widest heads make pages longer than a prompt.
            "gemma4_text, padded pages": lambda: uncached(of("padded pages")),
            "gemma4_text, nvfp4": lambda: job(get("steady gemma4_text, experts", "nvfp4"), "bfloat16"),
            "hybrid, nvfp4": lambda: job(get("steady qwen3_5_moe_text", "nvfp4"), "bfloat16"),
            "hybrid, past a page": lambda: of("qwen3_5_text") | {"new_tokens": 115},
            "hybrid, uncached": lambda: uncached(of("qwen3_5_text")),
            "hybrid, one launch": lambda: uncached(of("hybrid, one launch")),
            "hybrid, ngram": lambda: drafting(get("hybrid, few tokens"), finest, "ngram", **ngram),
            "hybrid, mtp": lambda: uncached(drafting(get("hybrid mtp"), deep, "mtp")),
        }
    )


def seeing(models, name, dtype):
    engine = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0, "audio": 0}}
    return job(models.get(name), dtype, engine=engine, pictured=f"Look: {families.SIGHT[name][0]} What is it?")


def layer_jobs(models, finest):
    """With what the log must say is taken."""
    get, native = models.get, native_jobs(models, finest)
    dense, mixture = "activations norms linear attention", "norms rope linear moe attention"

    def lora():
        adapter = get("qwen3", "lora")
        return job(get("qwen3"), "bfloat16", engine={"enable_lora": True}, adapters=[adapter, adapter, None])

    taken = {"llama": dense, "deepseek_v3": "activations norms rope linear moe mla", "reloaded": f"{dense} rope"}
    taken |= {
        "nvfp4": f"{mixture} activations",
        "fp8-block": mixture,
        "int4": mixture,
        "lossless": f"{dense} rope",
        "lossless experts": mixture,
        "eagle3": dense,
        "mtp": taken["deepseek_v3"],
    }
    return {name: (lambda name=name: by_layers(native[name]()), parts) for name, parts in taken.items()} | {
        "lora": (lora, f"{dense} rope lora"),
        "mixtral": (lambda: by_layers(family_jobs(models, finest)["mixtral"]()), mixture),
        "gemma2": (
            lambda: job(get("gemma2"), "bfloat16" if finest == "float16" else finest),
            "activations rope linear attention",
        ),
    }


def exchanging(models):
    """On one rank, behind vLLM's reference exchange for each layout."""
    every, engine = models.get("every expert", "fp8-block"), {"enforce_eager": True}
    weights = {
        "floats": models.get("steady qwen3_moe"),
        "nvfp4": models.get("steady qwen3_moe", "nvfp4"),
        "fp8-block": every,
    }
    return {
        f"{layout} {format}": by_layers(job(folder, "bfloat16", engine=engine, exchange=layout))
        for layout in ("standard", "batched")
        for format, folder in weights.items()
    }


def taken_in(result):
    """The parts that the first line of the log says were taken over."""
    return set(re.findall(r"(\w+) \(\d+\)", re.search(r"takes over (.*?) of ", result["log"][0])[1]))


def _as_vllm_reads(folder):
    """It quantises the activations of ModelOpt's block FP8, which the runner does only under another name."""
    if "FP8_PB_WO" not in (folder / "config.json").read_text():
        return folder
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-in-vllm"), dirs_exist_ok=True)
    for config in copy.glob("*config.json"):
        config.write_text(config.read_text().replace("FP8_PB_WO", "FP8_BLOCK_SCALES"))
    return copy


def _oracle(given, device):
    """A function of tokens and an adapter that gives logits, and how far it may be from vLLM's.

    It is transformers, unless the weights are quantised or have adapters.
    """
    engine = given["engine"]
    folder, adapters = given.get("reload") or given.get("pushed") or engine["model"], given.get("adapters") or ()
    stored = (folder / "hf_quant_config.json").exists() or "quantization_config" in (folder / "config.json").read_text()
    if not (stored or adapters or engine.keys() & {"quantization", "kv_cache_dtype"}):
        model = reference(folder)
        model.set_attn_implementation("eager")
        return lambda tokens, _: model(torch.tensor([tokens])).logits[0], SLACK[engine["dtype"]]
    model = wootz.load(
        _as_vllm_reads(folder), device=device, dtype=engine["dtype"], kv_cache=engine.get("kv_cache_dtype", "auto"),
        quantize=engine.get("quantization") and "fp8-tensor", adapters={str(own): own for own in adapters if own},
    )  # fmt: skip
    rounds = model.network.layers[0].mixer.out.quantizer or "kv_cache_dtype" in engine
    return lambda tokens, own: model.logits(tokens, adapter=own and str(own)), SLACK[
        "fp8" if rounds else engine["dtype"]
    ]


def _assert_greedy(logits, tokens, logprobs, slack):
    expected, allowed = logits.log_softmax(1), float(slack * logits.abs().max())
    chosen = expected[range(len(tokens)), tokens]
    torch.testing.assert_close(chosen, expected.max(1).values, atol=allowed, rtol=0)
    if logprobs:
        torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=allowed, rtol=0)


def assert_right(given, result, device="cpu"):
    """The second prompt ran twice, and then came from the prefix cache."""
    assert "error" not in result, result["error"]
    assert (
        result["stayed"] and result["cached"] in (None, *range(128, 300)) and "has moved" not in "".join(result["log"])
    )
    assert result["accepted"] or "speculative_config" not in given["engine"]
    logits_of, slack = _oracle(given, device)
    prompts, adapters = given["prompts"], given.get("adapters") or [None] * len(given["prompts"])
    rows = zip([*prompts, prompts[1]], [*adapters, adapters[1]], result["tokens"], result["logprobs"], strict=True)
    for prompt, adapter, tokens, logprobs in [*rows, (prompts[0], adapters[0], result["plain"], None)]:
        _assert_greedy(logits_of(prompt + tokens[:-1], adapter)[len(prompt) - 1 :], tokens, logprobs, slack)


def assert_sees(given, result):
    """The prompt with an image, against transformers on what the processor made of it. vLLM attends for Gemma."""
    model = reference(given["engine"]["model"])
    masked = r" It leaves attention \(3\), because it has a mask of its own\."
    assert_native(result, masked if model.config.model_type.startswith("gemma") else "")
    seen = result["pictured"]
    inputs, tokens = {name: torch.tensor(own) for name, own in seen["inputs"].items()}, seen["tokens"]
    assert inputs["input_ids"].tolist() == [seen["prompt"]]
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        more = tokens[:-1] if name == "input_ids" else [int(name == "attention_mask")] * (len(tokens) - 1)
        inputs[name] = torch.cat([inputs[name], torch.tensor([more])], 1)
    _assert_greedy(model(**inputs).logits[0, -len(tokens) :], tokens, seen["logprobs"], SLACK[given["engine"]["dtype"]])


def assert_native(result, leaves=""):
    """`leaves` is the rest of the log's line."""
    assert "error" not in result, result["error"]
    assert re.fullmatch(
        rf"Wootz \S+ runs \w+ as its own model\. It leaves random sampling, [^.]*\.{leaves}", result["log"][0]
    )
