"""Qwen3-MoE, DeepSeek V3 and gpt-oss against transformers, on tiny models that it saved."""

import functools
import shutil

import pytest
import torch
import transformers

import wootz
from checkpoints import (
    DEEPSEEK,
    GPT_OSS,
    QWEN3_MOE,
    assert_tokens_match,
    dtypes_on,
    edit_json,
    edit_tensors,
    errors_of,
    reference,
    tiny_by_kind,
    write_block_fp8,
    write_gpt_oss_mxfp4,
    write_int4,
    write_nvfp4,
)
from wootz.check.moe_layers import in_precision
from wootz.checkpoint.files import CheckpointError
from wootz.layers import expansion
from wootz.runner import generation

KINDS = {
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe, sparse": QWEN3_MOE | {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": False},
    "gpt_oss": GPT_OSS,
    "gpt_oss, clamped": GPT_OSS | {
        "swiglu_limit": 0.5, "swiglu_alpha": 1.2, "intermediate_size": 160, "attention_bias": False,
    },
    "deepseek": DEEPSEEK,
    "deepseek, lite": DEEPSEEK | {
        "q_lora_rank": None, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24,
        "n_shared_experts": 2, "moe_intermediate_size": 48, "rope_interleave": False, "attention_bias": True,
        "n_group": 1, "topk_group": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
}  # fmt: skip
TOKENS = [(7 * i * i + 3) % 256 for i in range(150)]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return tiny_by_kind(tmp_path_factory, KINDS.get)


def with_quantised_inputs(model, format, ignored):
    def rounded(x):
        rows, scale = x.flatten(0, -2), torch.tensor(0.01) if "nvfp4" in format else None
        return in_precision(rows, rows, format, scale).float().view_as(x)

    def experts(own, x, ids, weights):
        gate, up = (rounded(x) @ own.gate_up_proj.mT).chunk(2, 2)
        results = (rounded(torch.nn.functional.silu(gate) * up) @ own.down_proj.mT).transpose(0, 1)
        return (results[torch.arange(len(x))[:, None], ids] * weights[..., None]).sum(1)

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.forward = functools.partial(experts, module)
        elif "_proj" in name and not any(part in name for part in (*ignored, "kv_b_proj")):
            module.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers(device, written, kind, monkeypatch):
    if "clamped" in kind and not hasattr(transformers.GptOssConfig(), "swiglu_alpha"):
        pytest.skip("this transformers has the clamp as a constant")
    # MLA expands the first two chunks, a few heads at a time, and absorbs the last.
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 70)
    monkeypatch.setattr(expansion, "EXPANDING_QUERIES", 20)
    monkeypatch.setattr(expansion, "EXPANDED_BYTES", 400_000)
    for dtype in dtypes_on(device):
        assert_tokens_match(wootz.load(written(kind), device=device, dtype=dtype), written(kind), TOKENS)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek", "deepseek, lite"])
@pytest.mark.parametrize(
    ("write", "ignored"),
    [(write_block_fp8, ()), (write_nvfp4, ()), (write_nvfp4, ("self_attn",)), (write_nvfp4, ("shared_experts",))],
)
def test_quantised_checkpoints_match_transformers_on_the_same_values(device, written, kind, write, ignored, tmp_path):
    folder, plain = write(written(kind), tmp_path / "stored", tmp_path / "plain", ignored)
    assert_tokens_match(
        wootz.load(folder, device=device, dtype=dtypes_on(device)[0], activations="16bit"), plain, TOKENS
    )

    model = wootz.load(folder, device=device, activations="quantized")
    assert model.network.layers[2].mlp.experts.quantizer.format == ("nvfp4" if write is write_nvfp4 else "fp8-block")
    twin = with_quantised_inputs(reference(plain), "nvfp4 nvfp4" if write is write_nvfp4 else "blocks fp8", ignored)
    exact, theirs = (oracle(torch.tensor([TOKENS])).logits[0] for oracle in (reference(plain), twin))
    assert 0.8 < errors_of(model.logits(TOKENS), exact).median() / errors_of(theirs, exact).median() < 1.25


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek", "gpt_oss"])
def test_4_bit_checkpoints_match_transformers_on_the_same_values(device, written, kind, tmp_path):
    if kind == "gpt_oss":
        pytest.importorskip("modelopt")
    write = write_gpt_oss_mxfp4 if kind == "gpt_oss" else write_int4
    folder, plain = write(written(kind), tmp_path / "stored", tmp_path / "plain")
    for dtype in dtypes_on(device):
        assert_tokens_match(wootz.load(folder, device=device, dtype=dtype), plain, TOKENS)


@pytest.mark.parametrize(("format", "write"), [("nvfp4", write_nvfp4), ("fp8-block", write_block_fp8)])
def test_experts_are_quantised_while_loading(device, written, format, write, tmp_path):
    _, plain = write(written("deepseek"), tmp_path / "stored", tmp_path / "plain", ["kv_b_proj"])
    model = wootz.load(
        written("deepseek"), device=device, dtype=dtypes_on(device)[0], quantize=format, activations="16bit"
    )
    assert_tokens_match(model, plain, TOKENS)


@pytest.mark.graphs
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek", "gpt_oss"])
@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
def test_a_batch_decodes_what_transformers_finds_likeliest(device, written, kind, kv_cache):
    model, oracle = (
        wootz.load(written(kind), device=device, dtype=dtypes_on(device)[0], kv_cache=kv_cache),
        reference(written(kind)),
    )
    prompts, new = [TOKENS[:5], TOKENS[5:120], TOKENS[120:121]], [[], [], []]
    for request, token in model.stream_tokens(prompts, 20):
        new[request].append(token)
    shortfalls = []
    for prompt, tokens in zip(prompts, new, strict=True):
        logits = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        shortfalls.append((logits.amax(1) - logits[torch.arange(len(tokens)), tokens]) / logits.abs().max())
    exact = model.dtype == torch.float32 and kv_cache == "auto"
    step = 2**-3 if kv_cache == "fp8" else 8 * torch.finfo(model.dtype).eps
    assert torch.cat(shortfalls).quantile(1 if exact else 0.9) <= step


def test_damage_is_named(written, tmp_path):
    def load(change):
        change(folder := shutil.copytree(written("deepseek"), tmp_path / str(len(list(tmp_path.iterdir())))))
        wootz.load(folder, device="cpu")

    for field, value in (
        ("n_routed_experts", 2000), ("n_group", 3), ("topk_group", 5), ("num_experts_per_tok", 9), ("kv_lora_rank", 0),
        ("scoring_func", "softmax"), ("moe_layer_freq", 2),
    ):  # fmt: skip
        with pytest.raises(CheckpointError, match=f"{field} is {value!r}, expected"):
            load(lambda folder: edit_json(folder / "config.json", **{field: value}))  # noqa: B023

    name = "model.layers.2.mlp.experts.5.up_proj"
    with pytest.raises(CheckpointError, match=f"has no tensor {name}.weight"):
        load(lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(f"{name}.weight")))
    mixed, _ = write_nvfp4(written("deepseek"), tmp_path / "mixed", tmp_path / "plain", [name])
    with pytest.raises(CheckpointError, match=f"{name} is not quantised as"):
        wootz.load(mixed, device="cpu")
    lacking, _ = write_nvfp4(written("deepseek"), tmp_path / "lacking", tmp_path / "plain2")
    edit_tensors(lacking, lambda tensors: tensors.pop(f"{name}.input_scale"))
    with pytest.raises(CheckpointError, match=r"layers.2.mlp.experts: input_scale is None in gate_up of expert 5"):
        wootz.load(lacking, device="cpu")
