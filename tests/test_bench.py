import json

import pytest
import torch

from wootz import cli
from wootz.bench import case, driver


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


@pytest.mark.slow
def test_times_a_row(gpu, tmp_path):
    assert cli.main(["bench", "bf16_gemm 1x256x", "--out", str(tmp_path / "out.jsonl")]) == 0
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["op"], row["shape"], set(row["us"])) == ("bf16_gemm", "1x256x7168", {"wootz", "wootz_no_pdl", "cublas"})
