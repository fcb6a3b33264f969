"""`wootz tune`. Only a GPU has several candidates, so the CPU's tests bring a clock of their own."""

import pytest
import torch

import wootz
from checkpoints import DEEPSEEK, QWEN3_MOE, write_tiny
from wootz import cli, record
from wootz.check import gemms
from wootz.check.tensors import randn
from wootz.record import Choice
from wootz.tune import driver, work
from wootz.tune.samples import Sample, collect

DEFAULT, TILE, OTHER = Choice("tiled", 4), Choice("tiled", 9), Choice("streaming")


def clock(**times):
    """Each sample's label has a list of times for each candidate, of which the last repeats."""

    def timer(sample, choice):
        own = times[sample.label][choice]
        return own.pop(0) if len(own) > 1 else own[0]

    return timer


@pytest.mark.parametrize(
    ("tile", "other", "winner"),
    [([8], [9], (TILE, 1.25)), ([11], [5], (OTHER, 2)), ([9.8], [12], None), ([5, 10], [12], None)],
    ids=["a tile", "a kernel", "too close", "lucky once"],
)
def test_the_winner_must_beat_the_default_twice(tile, other, winner):
    found = driver.race([Sample("a", [DEFAULT, TILE, OTHER])], clock(a={DEFAULT: [10], TILE: tile, OTHER: other}))
    assert found == (winner and (winner[0], pytest.approx(winner[1])))


def test_a_choice_counts_for_every_size_that_shares_it():
    one, many = Sample("one", [OTHER]), Sample("many", [DEFAULT, TILE, OTHER])
    timer = clock(one={OTHER: [10]}, many={DEFAULT: [16], TILE: [4], OTHER: [20]})
    assert driver.race([one, many], timer) == (TILE, pytest.approx(2))
    timer = clock(one={DEFAULT: [10], TILE: [20], OTHER: [10]}, many={DEFAULT: [10], TILE: [8], OTHER: [10]})
    assert driver.race([Sample("one", many.candidates), many], timer) is None


@pytest.mark.parametrize("config", [{}, QWEN3_MOE, DEEPSEEK], ids=["llama", "qwen3_moe", "deepseek"])
def test_a_models_calls_are_collected_with_their_tensors(tmp_path, config):
    write_tiny(tmp_path, **config)
    model = wootz.load(tmp_path, device="cpu")
    few, more, many = (collect(lambda n=n: work.of_model(model)(n)) for n in (1, 16, 300))
    assert few.keys() == more.keys() and not few.keys() & many.keys()
    assert len(few) == len(many) + 1, "only decoding has the head"
    assert any(problem.startswith("moe/") for problem in few) == bool(config)
    for sample in many.values():
        assert sample.label.split()[1] == "300" and sample.candidates == [Choice(f"cpu_{sample.label.split()[0]}")]
    with record.watching():
        for problem, sample in few.items():
            sample.calls[0]()
            assert record.take_calls()[-1].problem == problem


def test_winners_are_recorded_and_later_withdrawn(records, monkeypatch, capsys):
    def with_a_rival(work):
        samples = collect(work)
        for sample in samples.values():
            sample.candidates.append(OTHER)
        return samples

    def products_of(tokens):
        wootz.linear(randn(tokens, 64), randn(32, 64))

    monkeypatch.setattr(driver, "collect", with_a_rival)
    cpu = torch.device("cpu")
    record.set_verdict(cpu, "cpu_linear", True)
    driver.run(products_of, [16, 1, 17], cpu, lambda sample, choice: 1 if choice == OTHER else 2)
    assert capsys.readouterr().out.splitlines() == [
        f"linear {tokens} x 64 to 32: streaming, 2.00 times as fast as the default" for tokens in (16, 17)
    ]
    assert wootz.info(cpu)["tuned"] == 2
    driver.run(products_of, [32], cpu, lambda sample, choice: 1)
    assert (wootz.info(cpu)["tuned"], wootz.info(cpu)["checked"]) == (1, {"cpu_linear": "passed"})


@pytest.mark.parametrize("format", [None, "nvfp4", "fp8", "fp8-block"])
def test_the_stock_layers_make_four_problems(monkeypatch, format):
    monkeypatch.setattr(work, "DENSE_8B", ((384, 256), (256, 256), (1024, 256), (256, 512)))
    samples = collect(lambda: work.of_stock_layers(format, torch.device("cpu"))(3))
    assert [len(sample.calls) for sample in samples.values()] == [work.STOCK_LAYERS] * 4


def test_bad_arguments(capsys):
    for arguments, message in ((["--device", "cpu"], "tuning needs a GPU"), (["--tokens", "4", "0"], "--tokens has 0")):
        assert cli.main(["tune", *arguments]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("format", ["dense", "nvfp4", "blocks fp8"])
def test_every_candidate_runs_once_it_is_recorded(gpu, records, format):
    x, weight = randn(100, 1024), gemms.make_weight(format, 1536, 1024)
    [(problem, sample)] = collect(lambda: wootz.linear(x, weight[0])).items()
    for choice in sample.candidates:
        record.set_choice(x.device, problem, choice)
        with record.watching():
            gemms.check(x, *weight)
            assert record.take_calls()[-1].kernel == choice.kernel


@pytest.mark.graphs
@pytest.mark.slow
def test_the_command(gpu, records, capsys):
    assert cli.main(["tune", "--quantize", "nvfp4", "--tokens", "1", "64"]) == 0
    assert "of 8 problems" in capsys.readouterr().err
