"""`patch` on decoders of every sort, against the same models unpatched."""

import copy
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import wootz
from checkpoints import DEEPSEEK, GPT_OSS, QWEN3_MOE, reference, trained_folder, write_multimodal, write_tiny
from families import CONFIGS, MULTIMODAL
from test_transformers import Calls, assert_as_close, dtype_on, no_gradients  # noqa: F401
from wootz.integrations.transformers import report

SMALL = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 128, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "sliding_window": 6, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    "num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size_mlp": 96, "ffn_dim": 96,
    "word_embed_proj_dim": 64, "attention_chunk_size": 6, "rotary_dim": 8, "vocab_size_per_layer_input": 128,
    "num_kv_shared_layers": 0,
}  # fmt: skip
SPARSE = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
    "v_head_dim": 16, "head_dim": 8, "index_topk": 4, "n_routed_experts": 4,
}  # fmt: skip

# A model's type, its config, and the ops that must run for a batch that is padded on the left. The others must not.
OPS = "rms_norm", "attention", "rope", "moe"
DECODERS = {
    "granite": ({"attention_multiplier": 0.1}, "rms_norm attention rope"),
    "gemma": ({}, "rms_norm attention rope"),  # Its norms add 1 to their weights.
    "mixtral": ({}, "rms_norm attention rope moe"),
    "qwen2_moe": ({}, "rms_norm attention rope moe"),
    "gemma2": ({"attn_logit_softcapping": 0.5}, "rms_norm"),
    "gemma3_text": ({}, "rms_norm attention"),
    "gemma3n_text": ({"layer_types": ["sliding_attention", "full_attention"]}, "rms_norm attention"),
    "phi3": ({"partial_rotary_factor": 0.5}, "rms_norm attention"),
    "glm4": ({}, "rms_norm attention"),
    "helium": ({}, "rms_norm attention"),  # It has Llama's attention layer around another rope.
    "cohere": ({}, "attention"),
    "olmo": ({"clip_qkv": 0.3}, "attention"),
    "olmo2": ({}, "rms_norm attention"),
    "smollm3": ({"no_rope_layer_interval": 2}, "rms_norm attention"),
    "bitnet": ({}, "rms_norm attention"),  # There is a norm within its MLP.
    "nanochat": ({}, "rms_norm attention"),
    "diffllama": ({}, "rms_norm attention"),
    "doge": ({}, "rms_norm"),  # It computes its mask.
    "llama4_text": ({"num_experts_per_tok": 1, "moe_layers": []}, "rms_norm"),  # Its mask is in chunks.
    "deepseek_v32": (SPARSE, "rms_norm"),  # Its mask depends on the implementation's name.
    "gpt_oss": ({}, "rms_norm"),  # It has sinks.
    "qwen3_next": ({"layer_types": ["linear_attention", "full_attention"]}, "rms_norm attention moe"),
    "falcon_mamba": ({}, "rms_norm"),
    "gpt2": ({"scale_attn_by_inverse_layer_idx": True}, "attention"),
    "gpt_neox": ({}, "attention"),
    "opt": ({}, "attention"),
    "starcoder2": ({}, "attention"),
    "bloom": ({}, ""),
}


def decoder(model_type, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    with torch.device("cpu"):
        usual = transformers.AutoConfig.for_model(model_type)
        sizes = {key: SMALL[key] for key in SMALL.keys() & {*usual.to_dict(), *usual.attribute_map}}
        config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for own in model.parameters():
            own.copy_((own + torch.randn_like(own) / 12).bfloat16())
    return model.eval().to(torch.get_default_device(), dtype)


def batch():
    return (torch.arange(24).view(2, 12) ** 2 * 7) % 97 + 3, torch.arange(12) >= torch.tensor([[0], [5]])


def logits(model):
    """Of prompts with and without padding, and of the steps after them."""
    (ids, real), found = batch(), []
    for mask in real, torch.ones_like(real):
        with torch.device("cpu"):  # transformers makes its pinned buffers on the default device.
            steps = model.generate(
                ids, attention_mask=mask.long(), max_new_tokens=3, do_sample=False, return_dict_in_generate=True,
                output_logits=True, prefix_allowed_tokens_fn=lambda request, so_far: [len(so_far) + request],
            )  # fmt: skip
        found += [model(input_ids=ids, attention_mask=mask.long()).logits[mask].float(), *steps.logits]
    return torch.cat(found)


def ops_of(model):
    ids, real = batch()
    with Calls() as calls:
        model(input_ids=ids, attention_mask=real.long())
    return {op for op in OPS if calls[f"wootz::{op}"]}


@pytest.mark.parametrize("model_type", DECODERS)
def test_logits_match(device, model_type):
    changes, ops = DECODERS[model_type]
    model = decoder(model_type, dtype_on(device), **changes)
    rounded, exact = logits(model), logits(decoder(model_type, **changes))
    assert_as_close(logits(wootz.patch(model)), rounded, exact)
    assert ops_of(model) == set(ops.split())


@pytest.mark.parametrize("model_type", ["granite", "gemma3_text"])
def test_inference_mode_and_a_static_cache(model_type):
    def run(model):
        ids, real = batch()
        options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
        with torch.inference_mode():
            out = model.generate(ids, attention_mask=real.long(), cache_implementation="static", **options)
        return torch.stack(out.logits)

    expected = run(model := decoder(model_type))
    with Calls() as calls:
        assert_as_close(run(wootz.patch(model)), expected, expected)
    assert calls["wootz::attention"] == 4 * 2


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_compiles_as_one_graph(device, quantize):
    model, (ids, real) = wootz.patch(decoder("gemma", dtype_on(device)), quantize=quantize), batch()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    exact = decoder("gemma")
    exact.load_state_dict(model.state_dict())
    assert_as_close(*(own(ids, real).logits[real] for own in (compiled, model, exact)))


def test_a_multimodal_model_keeps_its_vision_tower(tmp_path):
    folder = write_multimodal(tmp_path, "gemma3", *MULTIMODAL["gemma3"])
    model, plain = wootz.patch(reference(folder), quantize="int4"), reference(folder)
    plain.load_state_dict(model.state_dict())
    plain.config.image_token_index = model.config.image_token_index = 9
    ids = torch.tensor([[3, 4, 9, 9, 9, 9, 5, 6]])
    inputs = {"input_ids": ids, "token_type_ids": (ids == 9).long(), "pixel_values": torch.randn(1, 3, 32, 32)}
    assert_as_close(model(**inputs).logits, *[plain(**inputs).logits] * 2)
    packed = [name for name, kind in report(model).taken.items() if kind == "PackedLinear"]
    assert packed and all("language_model" in name for name in packed)


def test_it_says_what_it_took_and_what_it_left(caplog):
    found = report(wootz.patch(decoder("gpt_oss")))
    assert [own.getMessage() for own in caplog.records if own.name == "wootz"] == [str(found)]
    assert found.taken["model.norm"] == "GptOssRMSNorm" and "9 Linear" in str(found)
    assert found.left["model.layers.1.self_attn"] == "GptOssAttention (the model uses eager attention)"
    assert found.left["model.layers.1.mlp.experts"] == "GptOssExperts (not recognised)"
    assert not report(decoder("llama")).taken


def test_patching_leaves_the_random_state_and_calls_no_hook():
    model, called = decoder("mixtral"), []
    state = torch.get_rng_state()
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: called.append(args)):
        wootz.patch(model)
    assert torch.get_rng_state().equal(state) and not called
    assert ops_of(model) == set(OPS)


def test_weights_at_odd_addresses():
    """As in the mapped file of GPT-2."""
    expected = logits(model := decoder("llama"))
    for own in model.parameters():
        memory = bytearray(b"\0" + own.numpy().tobytes())
        own.data = torch.frombuffer(memory, dtype=own.dtype, offset=1).view_as(own)
    assert_as_close(logits(wootz.patch(model)), expected, expected)


def lookalike(module, forward, origin="transformers_modules.someone.modeling"):
    """As remote code would define it."""
    forward.__module__ = origin
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward, "__module__": origin})


def rms(self, x):
    return x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


LOOKALIKES = {
    "epsilon outside the root": (
        "input_layernorm", lambda self, x: self.weight * x / (x.square().mean(-1, True).sqrt() + self.variance_epsilon),
    ),
    "a centred norm": ("input_layernorm", lambda self, x: self.weight * rms(self, x - x.mean(-1, True))),
    "a clamp that small inputs miss": (
        "mlp", lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-100, 100)),
    ),
    "halves swapped": ("mlp", lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))),
    "dropout": ("mlp", lambda self, x: torch.dropout(modeling_llama.LlamaMLP.forward(self, x), 0.1, self.training)),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_stays_as_it_is(name):
    (part, forward), model = LOOKALIKES[name], decoder("llama")
    lookalike(module := model.get_submodule(f"model.layers.0.{part}"), forward)
    kind = type(module)
    assert f"model.layers.0.{part}" in report(wootz.patch(model)).left and type(module) is kind
    assert f"model.layers.1.{part}" in report(model).taken


@pytest.mark.parametrize(("origin", "taken"), [("transformers_modules.someone.modeling", True), (__name__, False)])
def test_the_same_formula_in_other_words_is_taken_unless_it_is_the_users(origin, taken):
    lookalike((model := decoder("llama")).model.norm, lambda self, x: rms(self, x) * self.weight, origin)
    assert ("model.norm" in report(wootz.patch(model)).taken) == taken


@pytest.mark.parametrize("in_place", [False, True])
def test_attention_that_changes_its_mask_gets_a_real_one(in_place):
    class Forgetful(modeling_llama.LlamaAttention):
        def forward(self, *args, **given):
            if (mask := given["attention_mask"]) is not None:
                given["attention_mask"] = mask = mask if in_place else mask.clone()
                mask[..., 6] = False
            return super().forward(*args, **given)

    model = decoder("llama")
    model.model.layers[1].self_attn.__class__ = Forgetful
    expected = logits(model)
    assert_as_close(logits(wootz.patch(model)), expected, expected)
    assert "attention" in ops_of(model)


def test_a_replaced_rope_is_not_fused(monkeypatch):
    wootz.patch(decoder("llama"))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    expected = logits(model := decoder("llama"))
    assert_as_close(logits(wootz.patch(model)), expected, expected)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "phi3", "qwen2_moe", "gpt_oss", "falcon_mamba", "gpt2"])
def test_a_packed_model_saves_the_weights_that_it_runs(device, tmp_path, model_type):
    model, before = decoder(model_type, dtype_on(device)), decoder(model_type, dtype_on(device))
    wootz.patch(model, quantize="mxfp4").save_pretrained(tmp_path)  # Its values are exact in 16 bits.
    with torch.device("cpu"):
        _, loading = type(before).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert_as_close(logits(model), *(logits(reference(tmp_path, dtype)) for dtype in (model.dtype, torch.float32)))
    assert model.get_memory_footprint() < 0.9 * before.get_memory_footprint()
    for name, saved in reference(tmp_path, model.dtype).state_dict().items():
        assert (saved - before.state_dict()[name]).norm() <= saved.norm() / 4  # Half of the format's widest step.
    with pytest.raises(RuntimeError, match="is packed, expected weights to be loaded before"):
        model.load_state_dict(before.state_dict(), strict=False)


RUNNERS = {"llama": {"attention_bias": True}, "qwen3_moe": QWEN3_MOE, "deepseek": DEEPSEEK, "gpt_oss": GPT_OSS}
RUNNERS |= {"qwen3_5": CONFIGS["qwen3_5_text"]}


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", own) for own in ("fp8", "fp8-tensor", "fp8-block", "nvfp4", "mxfp4", "int4")]
    + [(kind, "int4") for kind in list(RUNNERS)[1:]],
)
def test_it_quantises_as_the_runner_does(tmp_path, kind, format):
    folder, ids = write_tiny(tmp_path, **RUNNERS[kind]), batch()[0][:1]
    expected = wootz.load(folder, device="cpu", dtype="float32", quantize=format).logits(ids[0].tolist())
    assert_as_close(wootz.patch(reference(folder), quantize=format)(ids).logits[0], expected, expected)


def test_lossless_weights_keep_every_bit(device):
    model = decoder("llama", torch.bfloat16)
    before = {name: own.to("cpu", copy=True) for name, own in model.state_dict().items()}
    torch.testing.assert_close(wootz.patch(model, quantize="lossless").state_dict(), before, rtol=0, atol=0)


def test_activations_are_quantised_when_asked():
    model = wootz.patch(wootz.patch(decoder("llama")), quantize="fp8", activations="quantized")
    assert model.model.layers[0].mlp.down_proj.packed.quantizer.format == "fp8"


def test_adapted_hooked_and_tied_layers_keep_their_weights():
    model = decoder("llama")
    first, second = model.model.layers
    first.mlp.up_proj.register_forward_hook(lambda module, args, out: -out)
    second.mlp.down_proj.weight = first.mlp.down_proj.weight
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    plain = copy.deepcopy(model)
    plain.load_state_dict(wootz.patch(model, quantize="int4").state_dict())
    assert_as_close(logits(model), *[logits(plain)] * 2)
    kept = {name.split(".")[6] for name, own in model.named_parameters() if "_proj" in name}
    assert kept == {"q_proj", "up_proj", "down_proj"}


MISTAKES = {
    "quantize is 'int3'": {"quantize": "int3"},
    "activations is 'fp4'": {"quantize": "fp8", "activations": "fp4"},
    "only with quantize": {"activations": "16bit"},
    "expected torch.bfloat16 for 'lossless'": {"quantize": "lossless"},
    r"layers\.0\.mlp\.down_proj\.weight holds NaN": {"quantize": "nvfp4"},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_before_the_model_is_changed(message):
    (model := decoder("llama")).model.layers[0].mlp.down_proj.weight[3, 3] = torch.nan
    kinds = [type(own) for own in model.modules()]
    with pytest.raises(ValueError, match=message):
        wootz.patch(model, **MISTAKES[message])
    assert [type(own) for own in model.modules()] == kinds and model.config._attn_implementation == "sdpa"


def test_what_cannot_be_patched_or_packed_is_refused():
    with pytest.raises(ValueError, match="model is a Linear, expected a transformers model"):
        wootz.patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="no layer can be packed"):
        wootz.patch(wootz.patch(decoder("llama"), quantize="fp8"), quantize="int4")


@pytest.mark.hub
@pytest.mark.slow
def test_trained_weights(device):
    folder = trained_folder()
    text = "The capital of France is Paris, and the capital of Italy is Rome. Water boils at 100 degrees."
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids])
    exact, rounded = (reference(folder, dtype)(ids).logits for dtype in (torch.float32, torch.bfloat16))
    model = wootz.patch(reference(folder, torch.bfloat16))
    assert_as_close(model(ids).logits, rounded, exact)
    assert not report(model).left


@pytest.mark.hub
@pytest.mark.slow
def test_the_manuals_examples(capsys):
    page = (Path(__file__).parents[1] / "docs/transformers.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out.count("Paris") == 2
