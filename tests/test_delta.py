import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import wootz
from support import assert_surroundings_untouched, layouts
from wootz.check.recurrences import Heads, Recurrence, assert_near
from wootz.check.tensors import HALVES, assert_same_bits, int32, matrix_dtypes, nans, randn

dims = st.sampled_from([8, 24, 64, 72, 128]) | st.integers(4, 128)
heads = st.builds(Heads, st.integers(1, 3), st.sampled_from([1, 2, 3, 9]), dims, dims)
counts = st.integers(0, 3) | st.integers(4, 20) | st.integers(60, 140)
SMALL = Heads(2, 2, 32, 72)


@given(heads, st.lists(st.tuples(counts, counts), min_size=1, max_size=3), st.data())
def test_matches_float64(device, heads, calls, data):
    dtype, layout, taps = data.draw(
        st.tuples(st.sampled_from(matrix_dtypes(device)), layouts, st.sampled_from([4, 4, 4, 1, 3]))
    )
    fused, wide = data.draw(st.tuples(st.booleans(), st.booleans()))
    batch = Recurrence(len(calls), heads, dtype, fused=fused, taps=taps, wide=wide, layout=layout)
    for own in zip(*calls, strict=True):
        batch.check(own)
    assert batch.states[batch.spare].isnan().all() and batch.histories[batch.spare].isnan().all()
    assert_surroundings_untouched(batch.states)
    assert_surroundings_untouched(batch.histories)


@pytest.mark.parametrize("variant", [1, 2])
@pytest.mark.parametrize("heads", [Heads(2, 3), SMALL], ids=["usual", "small"])
@pytest.mark.parametrize("dtype", HALVES)
def test_either_way_of_sharing_out_heads(device, dtype, heads, variant):
    batch = Recurrence(3, heads, dtype)
    with wootz.settings(variant=variant):
        for own in (300, 1, 17), (1, 1, 1), (64, 129, 16):
            batch.check(own)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_a_long_text(device, fused):
    """Its heads' decays run from 1 - 1e-6 to 1e-64."""
    batch = Recurrence(1, Heads(2, 2, 128, 128 if device.type == "cuda" else 8), fused=fused)
    for count in 30_000, 2_767, 1:
        batch.check([count])
    assert batch.states[batch.spare].isnan().all()


def test_keys_that_are_all_alike(device):
    """A series for the chunk's inverse would lose all precision, and rounding the inverse once would lose 4%."""
    batch = Recurrence(1, fused=False)
    x, _, a, b = inputs = batch.inputs(200)
    x[:, : 2 * batch.widths[0]] = x[0, : 2 * batch.widths[0]].clone()
    x[:, 2 * batch.widths[0] :] += 2  # Values have a common part too, as after SiLU.
    a.zero_(), b.fill_(0.999)
    batch.check([200], inputs)


def test_a_token_that_forgets_everything(device):
    batch = Recurrence(1, fused=False)
    inputs = batch.inputs(150)
    inputs[2][[3, 70]], inputs[2][100] = -1e9, -torch.inf
    batch.check([150], inputs)


@given(st.lists(st.tuples(st.integers(1, 10), st.floats(0, 1)), min_size=6, max_size=6), st.booleans())
@example([(10, 0), (10, 1), (1, 0), (10, 0.5), (10, 1), (2, 0)], True)
def test_rejected_drafts_roll_back(device, rounds, wide):
    """The third request stays in its prompt, which may end within what drafts could fill."""
    batch, accepted = Recurrence(3, SMALL, columns=10, wide=wide), [1, 1, 0]
    batch.check([1, 30, 5])
    for pair, prompt in zip(zip(rounds[::2], rounds[1::2], strict=True), (40, 3, 1), strict=True):
        batch.check([count for count, _ in pair] + [prompt], accepted=int32(accepted))
        for request, (count, share) in enumerate(pair):
            accepted[request] = 1 + round(share * (count - 1))
            batch.roll_back(request, count - accepted[request])


@pytest.mark.parametrize(("tokens", "at"), [(200, 128), (200, 77), (200, 200), (30, 2), (9, 4)])
def test_another_request_resumes_from_a_checkpoint(device, tokens, at):
    batch = Recurrence(2, SMALL)
    batch.check([5, 0])
    inputs, before = batch.inputs(tokens), (batch.past[0], batch.exact[0])
    batch.check([tokens, 0], inputs, checkpoints=int32([[at, batch.slots[1, 0]], [0, -1]]))
    batch.past[1], batch.exact[1] = before
    batch._follow(1, *(inputs[i][:at] for i in (0, 2, 3)))
    batch.check([20, 20])


@pytest.mark.parametrize("count", [1, 70])
def test_padding_and_nan_reach_no_other_request(device, count):
    batch = Recurrence(4, SMALL)
    batch.check([3] * 4)
    inputs, stored = batch.inputs(4 * count + 2), (batch.states.clone(), batch.histories.clone())
    options = {"q_starts": int32([1 + i * count for i in range(5)])}
    clean = batch.call(inputs, [count] * 4, **options)

    batch.states.copy_(stored[0]), batch.histories.copy_(stored[1])
    for own in inputs:
        own[0], own[1 + count :] = torch.nan, torch.nan
    options |= {"slots": batch.slots.index_fill(0, torch.tensor([2]), -1), "lengths": int32([3 + count] * 3 + [0])}
    got = batch.call(inputs, [count] * 4, out=nans(*clean.shape), **options)
    assert_same_bits(got[1 : 1 + count], clean[1 : 1 + count])
    assert got[1 + count : 1 + 2 * count].isnan().all() and not got[1 + 2 * count :].any() and not got[0].any()
    for own, earlier in zip((batch.states, batch.histories), stored, strict=True):
        assert_same_bits(own[batch.slots[2:, 0]], earlier[batch.slots[2:, 0]])


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "static", "nvfp4"])
def test_quantises_its_result(device, format, tokens):
    batch = Recurrence(3)
    scale = torch.tensor([[0.02]]) if format in ("static", "nvfp4") else None
    inputs, quantizer = batch.inputs(3 * tokens), wootz.Quantizer(format.replace("static", "fp8"), scale)
    got = batch.call(inputs, [tokens] * 3, gated=True, quantize=quantizer)
    plain = batch.call(inputs, [tokens] * 3, gated=True)
    if format in ("fp8", "nvfp4") and device.type == "cuda" and tokens <= 16:  # Their norm is in another kernel.
        plain = wootz.gate(batch.call(inputs, [tokens] * 3), inputs[1], "silu", weight=batch.norm_weight)
    for own, expected in zip(got, wootz.quantize(plain, quantizer), strict=True):
        assert_same_bits(own, expected)


@pytest.mark.parametrize("wide", [False, True])
def test_batch_invariance(device, wide):
    batch = Recurrence(3, SMALL, wide=wide)
    inputs = batch.inputs(150)
    with wootz.settings(batch_invariant=True):
        whole, parts, first = batch.call(inputs, [0, 100, 50], gated=True)[:100], [], 0
        for count in 1, 70, 9, 20:
            own = [x[first : first + count] for x in inputs]
            parts.append(batch.call(own, [count, 0, 0], gated=True, lengths=int32([first := first + count, 0, 0])))
    assert_same_bits(torch.cat(parts), whole)
    assert_same_bits(*batch.states[batch.slots[:2, 0]])


def test_groups_may_lie_apart(device):
    """As in a projection that has all of a key head together."""
    both, states = randn(40, 2, 16 + 16 + 3 * 24 + 8, scale=0.2), torch.empty(1, 6, 24, 16)
    q, k, v, a, b, _ = both.split([16, 16, 72, 3, 3, 2], 2)
    a.clamp_(max=0)
    batch = {"states": states, "slots": int32([0]), "lengths": int32([40]), "q_starts": int32([0, 40])}
    expected = wootz.delta_rule(q, k, v.reshape(40, 6, 24), a.flatten(1), b.flatten(1), **batch)
    assert_same_bits(wootz.delta_rule(q, k, v.unflatten(2, (3, 24)), a, b, **batch), expected)


def test_one_wrong_token_fails_the_bound():
    exact = torch.randn(5000, 4, 64).double()
    (got := exact.clone())[77, 2] *= 1.1
    with pytest.raises(AssertionError, match="a row is off"):
        assert_near(got, exact, exact.norm(dim=2), 2**-7)


def test_bad_arguments(device):
    batch = Recurrence(2, SMALL)
    inputs = batch.inputs(2)
    for options, message in (
        ({"conv_states": None}, "conv_states is missing"),
        ({"dt_bias": None}, "dt_bias is missing"),
        ({"quantize": "fp8"}, "z is missing"),
        ({"conv_weight": randn(sum(batch.widths), 5)}, "conv_weight has 5 taps, expected 1 to 4"),
        (
            {"accepted": int32([1, 1]), "slots": int32([[0, 1], [2, 3]])},
            "conv_states has 3 rows in a slot, expected at least 4",
        ),
        ({"states": torch.zeros(4, 4, 129, 32)}, "v has heads of 129 values"),
    ):
        with pytest.raises(ValueError, match=f"^delta_rule: {message}"):
            batch.call(inputs, [1, 1], **options)


def test_the_cpu_refuses_wrong_indices():
    batch = Recurrence(2, SMALL, columns=2)
    for options, message in (
        ({"slots": int32([[0, 1], [6, 2]])}, "slots has 6 for request 1, expected 0 to 5"),
        ({"accepted": int32([3, 0])}, "accepted has 3 for request 0, expected 0 to 2"),
        ({"accepted": int32([1, 1])}, "slots has 2 columns, expected one for each of the 3 tokens of request 1"),
        ({"checkpoints": int32([[0, 0], [4, 0]])}, "checkpoints has 4 for request 1, expected 0 to 3"),
    ):
        with pytest.raises(ValueError, match=f"^delta_rule: {message}"):
            batch.call(batch.inputs(4), [1, 3], **options)
    assert batch.states.isnan().all()
