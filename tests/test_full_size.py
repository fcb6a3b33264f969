"""A checkpoint laid out as nvidia/Llama-3.1-8B-Instruct-FP4 is, of random weights. It takes 6 GB of disk."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import wootz
from checkpoints import declare_nvfp4, write_tokenizer
from wootz import cli
from wootz.check import oracles
from wootz.check.tensors import randn

pytestmark = pytest.mark.slow

VOCABULARY, HIDDEN, KV, MLP, LAYERS = 128256, 4096, 1024, 14336, 32
SHAPES = {f"self_attn.{name}_proj": (n, HIDDEN) for name, n in {"q": HIDDEN, "k": KV, "v": KV, "o": HIDDEN}.items()}
SHAPES |= {"mlp.gate_proj": (MLP, HIDDEN), "mlp.up_proj": (MLP, HIDDEN), "mlp.down_proj": (HIDDEN, MLP)}


def shards():
    ones = torch.ones(HIDDEN).bfloat16()
    yield {"model.embed_tokens.weight": randn(VOCABULARY, HIDDEN), "model.norm.weight": ones}
    yield {"lm_head.weight": randn(VOCABULARY, HIDDEN, scale=HIDDEN**-0.5)}
    for index in range(LAYERS):
        tensors = {f"{norm}_layernorm.weight": ones for norm in ("input", "post_attention")}
        for name, shape in SHAPES.items():
            layer = oracles.random_nvfp4(*shape) | {"input_scale": torch.tensor(0.01)}
            tensors |= {f"{name}.{key}": value for key, value in layer.items()}
        yield {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}


@pytest.fixture
def folder(gpu, tmp_path):
    if wootz.free_memory() < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    files = {}
    for number, tensors in enumerate(shards(), 1):
        file = f"model-{number:05}-of-{LAYERS + 2:05}.safetensors"
        save_file({name: tensor.cpu() for name, tensor in tensors.items()}, tmp_path / file)
        files |= dict.fromkeys(tensors, file)
    del tensors
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=HIDDEN, intermediate_size=MLP, num_hidden_layers=LAYERS,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=131072, eos_token_id=256,
        rope_parameters=rope | {"original_max_position_embeddings": 8192}, dtype="bfloat16",
    ).save_pretrained(tmp_path)  # fmt: skip
    declare_nvfp4(tmp_path)
    write_tokenizer(tmp_path, VOCABULARY)
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_generates_within_a_tenth_of_its_weights_and_cache(folder, capsys):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    assert cli.main(["generate", str(folder), "x" * 900, "--raw", "--temperature", "1", "--seed", "0"]) == 0
    peak = torch.cuda.max_memory_reserved() - before
    out, err = capsys.readouterr()
    least = sum(file.stat().st_size for file in folder.glob("*.safetensors")) + (900 + 256) * LAYERS * 2 * KV * 2
    print(f"{err}peak memory: {peak:,} bytes, {peak / least:.3f} of the weights and the cache")
    assert len(set(out.split())) > 200
    assert peak <= 1.1 * least
