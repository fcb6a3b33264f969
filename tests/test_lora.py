"""The op against float64, and the runner's adapters against PEFT."""

import json
import shutil

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import wootz
from checkpoints import DEEPSEEK, edit_json, reference, write_adapter, write_block_fp8, write_nvfp4, write_tiny
from support import assert_surroundings_untouched, layouts
from wootz import cli
from wootz.check.adapters import check_lora
from wootz.check.tensors import assert_same_bits, int32, matrix_dtypes, randn
from wootz.checkpoint.files import CheckpointError
from wootz.runner import generation

TOKENS = [(7 * i * i + 3) % 256 for i in range(90)]
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
OPTIONS = {
    "all": {"r": 16, "lora_alpha": 32, "target_modules": PROJECTIONS},
    "some": {
        "r": 5, "lora_alpha": 3, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"],
        "rank_pattern": {"v_proj": 40}, "alpha_pattern": {"layers.1.mlp.up_proj": 11},
    },
}  # fmt: skip


@given(
    data=st.data(),
    k=st.sampled_from([1, 77, 1024, 2568]),
    slices=st.lists(
        st.tuples(st.sampled_from([0, 1, 8, 16, 21, 64, 256]), st.sampled_from([0, 5, 64, 296])), min_size=1, max_size=6
    ),
    tokens=st.sampled_from([0, 1, 2, 16, 17, 100, 270]),
    layout=layouts,
)
def test_matches_float64(device, data, k, slices, tokens, layout):
    ids = data.draw(st.sampled_from([[0], [2, 0], [-1, 0, 1, 2], [1, 3, -7, 2**31 - 1]]))
    ids = torch.tensor(ids, dtype=data.draw(st.sampled_from([torch.int32, torch.int64])))
    dtype = data.draw(st.sampled_from(matrix_dtypes(device)))
    assert_surroundings_untouched(check_lora(ids[torch.randint(len(ids), (tokens,))], k, slices, dtype, layout))


def test_a_long_prompt(device):
    check_lora(torch.arange(2100) // 800, 256, [(8, 4104), (16, 1024)], torch.bfloat16, "dense")


def test_a_token_has_the_same_bits_in_any_batch_and_keeps_its_nan(device):
    y, x, a, b = randn(300, 96), randn(300, 3000), randn(20, 1, 24, 3000, scale=0.02), randn(20, 1, 96, 24)
    ids = torch.randint(20, (300,))
    x[7, 5] = torch.nan
    whole = wootz.lora(y.clone(), x, [a], [b], ids)
    assert whole.isnan().any(1).nonzero().tolist() == [[7]]
    for own in (slice(8, 9), slice(100, 140)):
        assert_same_bits(wootz.lora(y[own].clone(), x[own], [a], [b], ids[own]), whole[own])


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ([], [], "slices is empty"),
        ([(2, 257, 8)], [(2, 6, 257)], "a has rank 257, expected at most 256"),
        ([(2, 4, 8)], [(3, 6, 4)], r"b has shape \[3, 6, 4\]"),
        ([(2, 4, 8)], [(2, 5, 4)], r"y has shape \[1, 6\]"),
        ([(2, 4, 8)] * 2, [(2, 6, 4)], "b is "),
    ],
)
def test_bad_slices_are_named(a, b, message):
    with pytest.raises(ValueError, match=f"lora: {message}"):
        wootz.lora(randn(1, 6), randn(1, 8), [randn(*own) for own in a], [randn(*own) for own in b], int32([0]))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {name: write_adapter(tiny, tmp_path_factory.mktemp(name), **options) for name, options in OPTIONS.items()}


def with_peft(base, adapter, dtype=torch.float32):
    model = reference(base, dtype)
    return peft.PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False) if adapter else model


def load(folder, device, **options):
    return wootz.load(folder, device=device, dtype="float32" if device.type == "cpu" else "bfloat16", **options)


def assert_matches_peft(model, name, base, adapter):
    """In float32, to rounding. In 16 bits, as closely as PEFT in that dtype matches itself in float32."""
    exact, rounded = (
        with_peft(base, adapter, d)(torch.tensor([TOKENS])).logits[0] for d in (torch.float32, model.dtype)
    )
    allowed = max(1e-5 * exact.norm(), 1.25 * (rounded - exact).norm())
    assert (model.logits(TOKENS, adapter=name) - exact).norm() <= allowed


def test_logits_match_peft(device, tiny, adapters, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS", 64)
    model = load(tiny, device, adapters=adapters)
    for name in (*adapters, None):
        assert_matches_peft(model, name, tiny, adapters.get(name))


@pytest.mark.parametrize("write", [write_nvfp4, write_block_fp8])
def test_the_base_may_be_quantised(device, tiny, adapters, tmp_path, write):
    folder, plain = write(tiny, tmp_path / "quantized", tmp_path / "plain")
    assert_matches_peft(load(folder, device, adapters=adapters, activations="16bit"), "all", plain, adapters["all"])
    model = load(folder, device, adapters=adapters, activations="quantized")
    exact = with_peft(plain, adapters["all"])(torch.tensor([TOKENS])).logits[0]
    assert (model.logits(TOKENS, adapter="all") - exact).norm() < 0.6 * (model.logits(TOKENS) - exact).norm()


@pytest.mark.graphs
@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize("tied", [False, True])
def test_the_lm_head_is_adapted(device, tmp_path, tied):
    base = write_tiny(tmp_path / "base", tie_word_embeddings=tied)
    adapter = write_adapter(base, tmp_path / "adapter", r=8, target_modules=["q_proj", "lm_head"])
    model = load(base, device, adapters={"own": adapter}, batch_invariant=True)
    for name in ("own", None):
        assert_matches_peft(model, name, base, name and adapter)
    for drafts in (0, 2):
        new = [[], []]
        for request, token in model.stream_tokens([TOKENS] * 2, 8, adapter=[None, "own"], draft_tokens=drafts):
            new[request].append(token)
        for name, tokens in zip((None, "own"), new, strict=True):
            assert model.logits(TOKENS + tokens, adapter=name)[len(TOKENS) - 1 : -1].argmax(1).tolist() == tokens


@pytest.mark.parametrize(
    "changes", [{"init_lora_weights": "gaussian"}, {"use_something_new": False}, {"lora_alpha": None}], ids=str
)
def test_options_that_are_harmless_or_left_out(tiny, adapters, tmp_path, changes):
    path = shutil.copytree(adapters["all"], tmp_path / "adapter") / "adapter_config.json"
    options = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in options.items() if value is not None}))
    assert_matches_peft(wootz.load(tiny, device="cpu", adapters={"own": path.parent}), "own", tiny, path.parent)


def test_latent_attention_is_adapted(device, tmp_path):
    base = write_tiny(tmp_path / "base", **DEEPSEEK | {"first_k_dense_replace": 3})
    targets = r".*\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|o_proj)"
    adapter = write_adapter(base, tmp_path / "adapter", r=8, target_modules=targets)
    assert_matches_peft(load(base, device, adapters={"own": adapter}), "own", base, adapter)


@pytest.mark.graphs
@pytest.mark.parametrize("drafts", [0, 2])
def test_each_prompt_of_a_batch_has_its_own_adapter(device, tiny, adapters, drafts):
    model, names = load(tiny, device, adapters=adapters, batch_invariant=True), ["some", None, "all"]
    together = model.generate(["Hello there"] * 3, 12, adapter=names, draft_tokens=drafts)
    assert together == [model.generate("Hello there", 12, adapter=name)[0] for name in names]
    assert len(set(together)) == 3


def test_the_command_gives_pefts_text(tiny, adapters, capsys):
    flags = ["--raw", "--device", "cpu", "--max-new-tokens", "12", "--lora", str(adapters["all"])]
    assert not cli.main(["generate", str(tiny), "Hello", *flags])
    tokenizer = wootz.load(tiny, device="cpu").tokenizer
    prompt = tokenizer.encode("Hello", chat=False)
    tokens = with_peft(tiny, adapters["all"]).generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    assert capsys.readouterr().out == tokenizer.decode(tokens[0, len(prompt) :].tolist()) + "\n"


def rename(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"use_something_new": {"rank": 2}}, "use_something_new is .*, expected it unset"),
        ({"init_lora_weights": "astra"}, "changed base model"),
        ({"r": 8}, "r or rank_pattern gives 8 for model.layers.0.self_attn.q_proj, expected 16"),
        ({"target_modules": ["q_proj"]}, "target_modules is .*, expected it to name model.layers.0.self_attn.k_proj"),
        ({"exclude_modules": ".*up_proj"}, "expected it not to name model.layers.0.mlp.up_proj"),
        ({"layers_to_transform": 0}, "layers_to_transform is 0, expected it to name model.layers.1"),
        (lambda tensors: {}, "has no tensors of an adapter"),
        (lambda t: t | {"base_model.model.lm_head.weight": torch.ones(260, 128)}, "has a lm_head.weight of its own"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed base model"),
        ({"lora_alpha": "many"}, "alpha of .* is 'many'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern is malformed"),
        (rename("model.layers.0.mlp.up_proj", "score"), "adapts score"),
        (rename("layers.1", "layers.9"), "adapts model.layers.9"),
        (rename("lora_A.weight", "lora_embedding_A"), "has the tensor .*lora_embedding_A"),
        (lambda tensors: {name: t for name, t in tensors.items() if "lora_B" not in name}, "has no tensor .*lora_B"),
        (lambda tensors: {name: t[1:].clone() for name, t in tensors.items()}, r"expected floats \[rank, 128\]"),
    ],
)
def test_what_is_not_supported_is_named(tiny, adapters, tmp_path, change, message):
    folder = shutil.copytree(adapters["all"], tmp_path / "adapter")
    if isinstance(change, dict):
        edit_json(folder / "adapter_config.json", **change)
    else:
        save_file(
            change(load_file(adapters["all"] / "adapter_model.safetensors")), folder / "adapter_model.safetensors"
        )
    with pytest.raises(CheckpointError, match=message):
        wootz.load(tiny, device="cpu", adapters={"own": folder})


def test_a_bad_choice_of_adapter_is_named(tiny, adapters):
    model = wootz.load(tiny, device="cpu", adapters=adapters)
    for adapter, message in (("other", "adapter is 'other'"), (["all", "some"], "adapter has 2 names")):
        with pytest.raises(ValueError, match=message):
            model.generate("Hello", adapter=adapter)
