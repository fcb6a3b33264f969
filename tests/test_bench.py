import json
import re
from pathlib import Path

import pytest
import torch

from wootz import cli
from wootz.bench import case, driver, picture, serve
from wootz.bench.serve_engine import Figures
from wootz.formats.schemes import read_declarations

RESULTS = Path(__file__).parents[1] / "bench/results/h100.jsonl"


def test_rows_are_rewritten_in_place(tmp_path):
    path = tmp_path / "results" / "card.jsonl"
    for shape, us in (("a", 1), ("b", 2), ("a", 3)):
        driver.record(path, {"op": "x", "shape": shape, "gpu": "G", "us": us})
    assert [(row["shape"], row["us"]) for row in map(json.loads, path.read_text().splitlines())] == [("a", 3), ("b", 2)]


def test_card_names():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 5090", "NVIDIA A100-SXM4-80GB", "NVIDIA Thor"]
    assert [driver.card_name(name) for name in names] == ["h100", "rtx-5090", "a100", "thor"]


@pytest.mark.parametrize("wrong", [1.1, torch.nan])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(RuntimeError, match="the result is wrong"):
        case.expect_close(torch.tensor([[1.0], [wrong]]), torch.ones(2, 1))


def test_the_pictures_are_of_the_current_results(tmp_path):
    def digest(path):
        return re.search("<dc:identifier>(.+)<", path.read_text())[1]

    drawn = {path.name: digest(path) for path in picture.draw(driver.read(RESULTS), tmp_path / RESULTS.name)}
    assert drawn == {name: digest(RESULTS.with_name(name)) for name in ("h100.svg", "h100-serve.svg")}


def figures(us, prompt=(-1, -3), decode=None):
    logprobs = {("prompt", 0, place): value for place, value in enumerate(prompt)}
    return Figures(us, logprobs | (decode or {("decode", 0, 7, 8): -2}), 0, 0)


def test_serving_rows():
    def rows(*keys):
        off, on = (figures(dict.fromkeys(keys, us)) for us in (3, 2))
        return {(row["op"], row["shape"]): row["us"] for row in serve.rows("m", "G", off, on)}

    usual = rows(("serve_step", 64), ("serve_first", 1024), ("serve_mixed", 64))
    assert list(usual) == [("serve_step", "m_64"), ("serve_first", "m_1024"), ("serve_mixed", "m")]
    assert rows(("serve_step", 256), ("serve_first", 1024)) == {("serve_step", "m_256"): {"wootz": 2, "vllm": 3}}


def test_the_cause_of_an_engines_failure():
    warning = "WARNING [base.py:457] ValueError: Tokenizer not available\n"
    assert serve.cause(warning) == "it was killed"
    assert serve.cause(f"{warning}ERROR torch.OutOfMemoryError: Full\nRuntimeError: Dead") == "OutOfMemoryError: Full"
    invalid = "pydantic.ValidationError: 1 error\n  Value error, no such model\n    See the manual"
    assert serve.cause(invalid) == "ValidationError: 1 error Value error, no such model"


def test_logprobs_disagree_by_the_worse_of_prompts_and_decoding():
    assert serve.disagreement(figures({}), figures({}, prompt=(-1, -3.5))) == 0.25
    assert serve.disagreement(figures({}), figures({}, (-1, -3.5), {("decode", 0, 7, 8): -3})) == 1
    assert serve.disagreement(figures({}), figures({}, decode={("decode", 0, 6, 8): -2})) == torch.inf


def test_plot_draws_wootz_the_fastest_rival_and_the_limit(tmp_path, capsys):
    row = {"op": "nvfp4_gemm", "shape": "1x4096x4096", "gpu": picture.H100, "limit_us": 3}
    driver.record(out := tmp_path / "card.jsonl", row | {"us": {"wootz": 4, "wootz_no_pdl": 1, "cublas": 16}})
    [bar] = picture.bars(driver.read(out))
    assert (bar.us, bar.rival, bar.limit_us) == (4, "marlin", 3) and 4 < bar.rival_us < 16
    assert cli.main(["bench", "--plot", "--out", str(out), "--device", "cpu"]) == 0
    text = Path(capsys.readouterr().out.strip()).read_text()
    assert all(word in text for word in ("1x4096x4096", "Wootz", "marlin", "limit"))
    out.write_text("[]")
    assert cli.main(["bench", "--plot", "--out", str(out), "--device", "cpu"]) == 1
    assert "holds no results" in capsys.readouterr().err


@pytest.mark.slow
def test_times_a_row(gpu, tmp_path):
    assert cli.main(["bench", "bf16_gemm 1x256x", "--out", str(tmp_path / "out.jsonl")]) == 0
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["op"], row["shape"], set(row["us"])) == ("bf16_gemm", "1x256x7168", {"wootz", "wootz_no_pdl", "cublas"})


@pytest.mark.parametrize("name", [name for name in serve.SHAPES if not name.startswith("llama")])
def test_a_shapes_routers_are_declared_as_the_floats_that_they_are(name):
    config = serve.SHAPES[name].config
    declared = read_declarations(config["quantization_config"])
    assert {declared(f"model.layers.{index}.mlp.gate").format for index in range(config["num_hidden_layers"])} == {None}
    assert declared("model.layers.1.mlp.experts.0.gate_proj").format
