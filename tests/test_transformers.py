"""Patched transformers models against unpatched ones."""

import collections
import copy
import shutil

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import producers
import wootz
from checkpoints import DEEPSEEK, QWEN3_MOE, edit_json, edit_tensors, reference, tiny_by_kind, write_nvfp4
from wootz.integrations.transformers import ModelOptConfig

KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": 20},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 64},
    # Every token takes every expert, so that no tie in a router decides a test.
    "qwen3_moe": QWEN3_MOE | {"num_experts_per_tok": 8},
    "deepseek": DEEPSEEK | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1},
}
PLACES = torch.arange(45)
MASKS = {
    "none": None,
    "left": torch.tensor([[0], [7], [40]]) <= PLACES,
    "right": torch.tensor([[45], [30], [2]]) > PLACES,
    "holes": PLACES % torch.tensor([[50], [7], [3]]) != 1,
}


class Calls(TorchDispatchMode):
    def __enter__(self):
        super().__enter__()
        self.counts = collections.Counter()
        return self.counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.name()] += 1
        return op(*args, **kwargs or {})


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_by_kind(tmp_path_factory, KINDS.get)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def tokens():
    return (torch.arange(135).view(3, 45) ** 2 * 7 + 3) % 256


def dtype_on(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def assert_as_close(got, rounded, exact):
    """In float32, to rounding. In 16 bits, as closely as transformers in that dtype matches itself in float32."""
    assert (got - exact).norm() <= max(1e-5 * exact.norm(), 1.25 * (rounded - exact).norm())


def assert_matches(model, folder, run, prepare=lambda model: model):
    assert_as_close(run(model), *(run(prepare(reference(folder, dtype))) for dtype in (model.dtype, torch.float32)))


def logits(model):
    return model(tokens()).logits


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", KINDS)
def test_logits_match(device, tiny, kind, mask):
    real = None if mask == "none" else MASKS[mask].to(device)
    model = wootz.patch(reference(tiny(kind), dtype_on(device)))
    assert_matches(model, tiny(kind), lambda model: model(tokens(), real).logits[... if real is None else real])
    with Calls() as calls:
        model(tokens(), real)
    layers = model.config.num_hidden_layers
    assert calls["wootz::attention"] == layers * (mask in ("none", "left"))
    assert calls["wootz::moe"] == 2 * (kind in ("qwen3_moe", "deepseek"))
    assert calls["wootz::rms_norm"] > 2 * layers
    if kind == "qwen3" and calls["wootz::attention"]:
        assert (calls["wootz::linear"], calls["wootz::rope"]) == (4 * layers + 1, layers)


def generated_logits(model, forced, **options):
    """Of each step of a left-padded batch that is made to choose the same tokens."""
    prompts = tokens()
    with torch.device("cpu"):  # transformers makes its pinned buffers on the default device.
        out = model.generate(
            prompts, attention_mask=MASKS["left"].to(model.device), max_new_tokens=forced.shape[1], do_sample=False,
            pad_token_id=0, return_dict_in_generate=True, output_logits=True,
            prefix_allowed_tokens_fn=lambda request, so_far: [int(forced[request, len(so_far) - 45])], **options,
        )  # fmt: skip
    return torch.stack(out.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "deepseek"])
def test_generates_as_before(device, tiny, kind, cache):
    model = wootz.patch(reference(tiny(kind), dtype_on(device)))

    def run(model):
        return generated_logits(model, tokens()[:, :5], cache_implementation=cache, disable_compile=True)

    assert_matches(model, tiny(kind), run)
    with Calls() as calls:
        run(model)
    assert calls["wootz::attention"] == 5 * model.config.num_hidden_layers


def open_nvfp4(source, tmp_path, device, ignored=()):
    folder, plain = write_nvfp4(source, tmp_path / "nvfp4", tmp_path / "plain", ignored)
    with torch.device("cpu"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype_on(device), quantization_config=ModelOptConfig(activations="16bit"),
            device_map=device, output_loading_info=True,
        )  # fmt: skip
    assert not any(report.values())
    return model, plain


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_compiles_as_one_graph(device, tiny, tmp_path, packed):
    folder = tiny("qwen3_moe")
    model, plain = open_nvfp4(folder, tmp_path, device) if packed else (reference(folder, dtype_on(device)), folder)
    torch.compiler.reset()
    compiled = torch.compile(wootz.patch(model), fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(compiled), logits(model))
    assert_matches(compiled, plain, logits)


@pytest.mark.slow
@pytest.mark.graphs
def test_generate_compiles_its_step(gpu, tiny):
    torch.compiler.reset()
    model, forced = wootz.patch(reference(tiny("qwen3"), torch.bfloat16)), tokens()[:, :6]
    got = generated_logits(model, forced, cache_implementation="static")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_as_close(got, *(generated_logits(reference(tiny("qwen3"), d), forced) for d in (model.dtype, torch.float32)))


def test_parameters_stay_the_users(tiny, tmp_path):
    model, before = wootz.patch(wootz.patch(reference(tiny("llama")))), reference(tiny("llama"))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(reference(tmp_path)), logits(before))

    def change(model):
        attention, mlp = model.model.layers[0].self_attn, model.model.layers[1].mlp
        attention.k_proj.weight.data = attention.k_proj.weight * 2
        mlp.up_proj.weight.mul_(3)
        model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda module, args, out: -out)
        return model

    assert_matches(change(copy.deepcopy(model)), tiny("llama"), logits, change)
    assert_matches(change(model), tiny("llama"), logits, change)
    assert_matches(model.bfloat16(), tiny("llama"), logits, change)


def save_state(model, folder):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare_model(model, device_placement=False)
    accelerator.save_state(folder)


SAVERS = {
    "save_model": lambda model, folder: accelerate.Accelerator(cpu=True).save_model(model, folder),
    "save_state": save_state,
    "safetensors": lambda model, folder: safetensors.torch.save_model(model, folder / "model.safetensors"),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_every_tensor_is_saved(device, tiny, tmp_path, saver):
    model = wootz.patch(reference(tiny("qwen2"), dtype_on(device)))
    SAVERS[saver](model, tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors", device.type)
    torch.testing.assert_close(saved, reference(tiny("qwen2"), model.dtype).state_dict(), rtol=0, atol=0)
    assert not any(safetensors.torch.load_model(model, tmp_path / "model.safetensors"))
    assert all(own.data_ptr() == model.get_parameter(name).data_ptr() for name, own in model.state_dict().items())
    with Calls() as calls:
        logits(model)
    assert calls["wootz::linear"] == 4 * model.config.num_hidden_layers + 1


def hooking(name, change=lambda out: -out):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda module, args, out: change(out))


CHANGES = {
    "a hook on an activation": hooking("model.layers.1.mlp.act_fn"),
    "a hook on the experts' activation": hooking("model.layers.0.mlp.experts.act_fn"),
    "a hook on the rope": hooking("model.rotary_emb", lambda both: both[::-1]),
    "another activation": lambda model: model.set_submodule("model.layers.1.mlp.act_fn", torch.nn.Tanh()),
    "another epsilon": lambda model: setattr(model.model.layers[0].self_attn.k_norm, "variance_epsilon", 3.0),
    "one bias": lambda model: setattr(
        model.model.layers[0].self_attn.v_proj, "bias", torch.nn.Parameter(torch.ones(128))
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_users_change_takes_effect(tiny, name):
    plain, model = reference(tiny("qwen3_moe")), wootz.patch(reference(tiny("qwen3_moe")))
    before = logits(plain)
    CHANGES[name](plain), CHANGES[name](model)
    assert not torch.allclose(logits(plain), before, atol=1e-3)
    assert_as_close(logits(model), logits(plain), logits(plain))


def test_hooks_on_every_module_see_every_module(tiny):
    def called(model):
        names = []
        with torch.nn.modules.module.register_module_forward_hook(lambda own, *_: names.append(type(own).__name__)):
            logits(model)
        return names

    assert called(wootz.patch(reference(tiny("qwen3")))) == called(reference(tiny("qwen3")))


def test_hooks_on_packed_layers_run(tiny, tmp_path):
    def change(model):
        for name in ("self_attn.k_proj", "mlp.up_proj"):
            hooking(f"model.layers.0.{name}")(model)
        hooking("model.layers.1.mlp.act_fn")(model)
        return model

    model, plain = open_nvfp4(tiny("qwen3"), tmp_path, torch.device("cpu"))
    assert_matches(change(model), plain, logits, change)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_gives_the_plain_models_dtypes(device, tiny, dtype):
    def dtypes(model):
        found = []
        for layer in model.model.layers:
            for module in (layer.self_attn, layer.mlp, layer.input_layernorm):
                module.register_forward_hook(lambda _, args, out: found.append(out[0].dtype))
        with torch.autocast(device.type, torch.bfloat16):
            return logits(model).dtype, found

    assert dtypes(wootz.patch(reference(tiny("qwen3"), dtype))) == dtypes(reference(tiny("qwen3"), dtype))


def test_attentions_weights_come_from_an_eager_model_and_are_refused_by_another(tiny):
    def weights(model):
        return model(tokens(), output_attentions=True).attentions

    plain, model = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3"), attn_implementation="eager") for _ in range(2)
    )
    assert len(weights(plain)) == 2
    torch.testing.assert_close(weights(wootz.patch(model)), weights(plain))
    with pytest.raises(ValueError, match="set_attn_implementation"):
        weights(wootz.patch(reference(tiny("qwen3"))))


def test_generate_batch(tiny):
    def generated(model):
        settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
        room = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
        results = model.generate_batch(
            [[1, 2, 3], [9] * 20], settings, continuous_batching_config=room, progress_bar=False
        )
        return [own.generated_tokens for own in results.values()]

    model = wootz.patch(reference(tiny("qwen3")))
    expected = generated(reference(tiny("qwen3")))
    assert generated(model) == expected and [*map(len, expected)] == [6, 6]
    with Calls() as calls:
        logits(model)
    assert calls["wootz::attention"] == 2


@pytest.mark.parametrize("declared", [False, True])
def test_fp8_codes_that_were_loaded_without_their_scales_are_refused(tiny, tmp_path, monkeypatch, declared):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[f"{name}_scale"] = scale = tensors[name].abs().max() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)

    edit_tensors(folder := shutil.copytree(tiny("qwen3"), tmp_path / "fp8"), quantize)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    if declared:  # As before the import that registers the quantizer.
        edit_json(folder / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
        monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "modelopt")
    with pytest.raises(ValueError, match="was loaded without its scales"):
        wootz.patch(reference(folder))


def test_the_quantizer_drops_no_tensor_of_a_packed_layer(tiny, tmp_path):
    source = shutil.copytree(tiny("qwen3"), tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": torch.ones(192)}))
    with pytest.raises(ValueError, match=r"has model\.layers\.0\.mlp\.up_proj\.bias"):
        open_nvfp4(source, tmp_path, torch.device("cpu"))


def test_gradients_take_the_original_code(tiny):
    models = wootz.patch(reference(tiny("qwen3_moe"))), reference(tiny("qwen3_moe"))
    with torch.enable_grad():
        for model in models:
            model.requires_grad_()(tokens(), labels=tokens()).loss.backward()
    torch.testing.assert_close(*({name: p.grad for name, p in model.named_parameters()} for model in models))


@pytest.mark.parametrize("patched_first", [False, True])
def test_pefts_adapters_still_apply(device, tiny, patched_first):
    def adapt(model):
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj", "o_proj"]))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) % 7 / 64 - 3 / 64)
        return model

    model = reference(tiny("qwen3"), dtype_on(device))
    assert_matches(
        adapt(wootz.patch(model)) if patched_first else wootz.patch(adapt(model)), tiny("qwen3"), logits, adapt
    )


@pytest.mark.parametrize(
    ("kind", "ignored"), [("llama", ()), ("qwen3", ("k_proj", "layers.1.mlp")), ("qwen3_moe", ()), ("deepseek", ())]
)
def test_nvfp4_checkpoints_open_and_stay_packed(device, tiny, tmp_path, kind, ignored):
    model, plain = open_nvfp4(tiny(kind), tmp_path, device, ignored)
    assert_matches(model, plain, logits)
    real = MASKS["holes"].to(device)
    assert_matches(model.to(model.dtype), plain, lambda model: model(tokens(), real).logits[real])
    assert ignored or model.get_memory_footprint() < 0.55 * reference(plain, model.dtype).get_memory_footprint()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"])
def test_modelopts_own_checkpoints_need_no_arguments(tiny, tmp_path, recipe):
    pytest.importorskip("modelopt")
    producers.modelopt(tiny("qwen3"), tmp_path, recipe)
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(tokens()[:1]).logits[0]
    expected = wootz.load(tmp_path, device="cpu", dtype="float32").logits(tokens()[0].tolist())
    assert_as_close(got, expected, expected)
