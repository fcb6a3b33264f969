import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import wootz
from support import layouts
from wootz.check.rowwise import check_draws
from wootz.check.tensors import FLOATS, laid_out, randn


@given(st.integers(0, 5), st.integers(1, 5000), st.sampled_from(FLOATS), layouts)
@example(2, 151_936, torch.bfloat16, "dense")
def test_greedy_takes_the_first_of_the_largest(device, rows, vocabulary, dtype, layout):
    logits = laid_out(torch.randint(-9, 9, (rows, vocabulary)).to(dtype), layout)
    assert torch.equal(wootz.sample(logits, temperature=0), logits.argmax(1))
    assert torch.equal(wootz.sample(logits, top_k=1), logits.argmax(1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shift", [0, -20])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.6, "top_k": 7},
        {"temperature": 2, "top_p": 0.6},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8},
    ],
)
@pytest.mark.slow
def test_draws_follow_the_distribution(device, dtype, shift, settings):
    tokens = torch.randperm(2500)[:30].sort().values
    logits = torch.full((2500,), -torch.inf, dtype=dtype)
    logits[tokens] = randn(30, dtype=dtype) + shift
    check_draws(logits, tokens, **settings)


def test_a_row_depends_on_its_own_settings_alone(device):
    logits = randn(4, 3000)
    rows = {"temperature": [0.0, 1.0, 0.7, 2.0], "top_k": [0, 0, 50, 5], "top_p": [1.0, 0.5, 0.9, 1.0]}
    rows |= {"seeds": [1, 2, -3, 2**40], "offsets": [0, 9, 2**33, 1]}
    together = wootz.sample(logits, **{name: torch.tensor(values) for name, values in rows.items()})
    alone = [wootz.sample(logits[i : i + 1], **{name: values[i] for name, values in rows.items()}) for i in range(4)]
    assert torch.equal(together, torch.cat(alone))


@pytest.mark.slow
def test_offsets_give_new_draws(device):
    logits, same = torch.zeros(200, 100_000 if device.type == "cuda" else 9000), torch.zeros(200, dtype=torch.int64)
    assert len(wootz.sample(logits, seeds=same).unique()) == 1
    assert len(wootz.sample(logits, seeds=same, offsets=torch.arange(200)).unique()) > 190


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.5}, {"top_p": 0}, {"temperature": 1e-45}]
)
def test_rows_that_are_not_finite_give_valid_tokens(device, settings):
    logits = torch.full((5, 128), -torch.inf)
    logits[0], logits[1, 7], logits[3, 9], logits[4], logits[4, 100] = torch.nan, 0, torch.inf, torch.nan, -3
    assert wootz.sample(logits, **settings).tolist() == [0, 7, 0, 9, 100]


def test_streams_do_not_disturb_each_other(gpu, pytestconfig):
    calls = 8 if pytestconfig.getoption("--brief") else 200
    logits, streams = randn(2, 4, 131_072), [torch.cuda.Stream(), torch.cuda.Stream()]
    serial = [wootz.sample(logits[i % 2], top_k=50, seeds=i) for i in range(calls)]
    torch.cuda.synchronize()
    together = []
    for i in range(calls):
        with torch.cuda.stream(streams[i % 2]):
            together.append(wootz.sample(logits[i % 2], top_k=50, seeds=i))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(together), torch.stack(serial))
