import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import wootz
from support import assert_surroundings_untouched, layouts
from wootz.check.rowwise import check_draws, check_penalties
from wootz.check.tensors import FLOATS, int32, laid_out, randn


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
        {"temperature": 0.8, "min_p": 0.2},
        {"temperature": 2, "top_p": 0.9, "min_p": 0.4},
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
    rows |= {"seeds": [1, 2, -3, 2**40], "offsets": [0, 9, 2**33, 1], "min_p": [0.0, 0.0, 0.3, 1.0]}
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


@pytest.mark.parametrize("temperature", [0, 1])
def test_strictly_a_row_that_is_not_finite_gives_no_token(device, temperature):
    logits = torch.full((5, 3000), -torch.inf)
    logits[:4, 7] = 0
    logits[0, 2999], logits[2, 9], logits[3] = torch.nan, torch.inf, torch.nan
    assert wootz.sample(logits, temperature=temperature, strict=True).tolist() == [-1, 7, -1, -1, -1]


def test_without_seeds_each_call_draws_anew_from_torchs_generator(device):
    def draws():
        torch.manual_seed(3)
        return [int(wootz.sample(torch.zeros(1, 9000))) for _ in range(20)]

    assert len(set(draws())) > 15
    assert draws() == draws()


@pytest.mark.graphs
def test_without_seeds_each_replay_draws_anew(gpu):
    logits = torch.zeros(1, 9000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        token = wootz.sample(logits)
    assert len({graph.replay() or int(token) for _ in range(20)}) > 15


@given(st.data(), st.integers(0, 3), st.integers(1, 3), st.sampled_from([1, 77, 8192, 20_001]), layouts)
def test_penalties_match_float64(device, data, requests, rows, vocabulary, layout):
    capacity, dtype = data.draw(st.sampled_from([0, 5, 700])), data.draw(st.sampled_from(FLOATS))
    few = torch.cat([torch.randint(vocabulary, (30,)), torch.tensor([-1, 0, vocabulary - 1, vocabulary])])
    history = few[torch.randint(len(few), (requests, capacity))].to(
        data.draw(st.sampled_from([torch.int32, torch.int64]))
    )
    lengths, prompts = (torch.randint(capacity + 1, (count,)) for count in (requests * rows, requests))
    penalties = data.draw(st.sampled_from([(1.3, 0, 0), (1, 0.5, 0), (1, 0, 0.2), (0.8, -0.3, 0.1)]))
    logits = randn(requests * rows, vocabulary, dtype=dtype, layout=layout)
    check_penalties(logits, laid_out(history, layout), lengths, prompts, *penalties)
    assert_surroundings_untouched(logits)


def test_only_the_repetition_penalty_counts_the_prompt(device):
    logits = wootz.penalize(
        torch.tensor([[4.0, -4, 4, 4, 4]]), int32([[0, 1, 2, 2, 3, 4]]), int32([5]), prompt_lengths=int32([2]),
        repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25,
    )  # fmt: skip
    assert logits.tolist() == [[2, -8, 1, 1.25, 4]]


@pytest.mark.parametrize(
    ("requests", "length", "options", "message"),
    [
        (2, 1, {}, "history has 2 requests, expected a divisor of the 3 rows"),
        (3, 5, {}, "lengths has 5 at 0, expected 0 to 4"),
        (3, 1, {"repetition_penalty": 0}, "repetition_penalty is 0, expected more than 0"),
        (3, 1, {"presence_penalty": torch.nan}, "presence_penalty is nan"),
    ],
)
def test_bad_penalties_are_named(requests, length, options, message):
    with pytest.raises(ValueError, match=f"penalize: {message}"):
        wootz.penalize(randn(3, 8), torch.zeros(requests, 4).long(), int32([length] * 3), **options)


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
