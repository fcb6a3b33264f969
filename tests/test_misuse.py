"""Every op, given what it was not made for. It must refuse that clearly or be right, and stay within its tensors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wootz
from examples import EXAMPLES, after, copies, written_by
from wootz.check.tensors import assert_same_bits, randn

pytestmark = pytest.mark.slow
every_example = pytest.mark.parametrize("name", EXAMPLES)

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64]
DTYPES += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
GUARD, FILLER = 512, 0x5A


class Arena:
    """Copies of tensors, with guards between them."""

    def __init__(self, tensors):
        self.rooms = {
            key: torch.full((2 * GUARD + own.nbytes,), FILLER, dtype=torch.uint8) for key, own in tensors.items()
        }
        self.tensors = {key: within(self.rooms[key], GUARD, own) for key, own in tensors.items()}

    def assert_guards_stand(self):
        assert all(room[:GUARD].eq(FILLER).all() and room[-GUARD:].eq(FILLER).all() for room in self.rooms.values())


def within(memory, start, tensor):
    return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def is_refused(call, tensors):
    """A refusal names the op and the argument, and comes before anything is written."""
    before = copies(tensors)
    try:
        call(**tensors)
    except ValueError as error:
        assert str(error).partition(":")[0].isidentifier() and "expected" in str(error), error
        for key, tensor in tensors.items():
            if not tensor.is_meta:
                assert_same_bits(tensor, before[key])
        return True
    return False


def each_draw(body):
    settings(max_examples=2 * settings.default.max_examples)(given(st.data())(lambda data: body(data.draw)))()


@every_example
def test_wrong_shapes_and_dtypes(device, name):
    call, tensors = EXAMPLES[name]()

    @each_draw
    def _(draw):
        key = draw(st.sampled_from(list(tensors)))
        shape, dtype = list(tensors[key].shape), tensors[key].dtype
        at, change = draw(st.integers(0, len(shape) - 1)), draw(st.sampled_from(["extent", "dimensions", "dtype"]))
        if change == "extent":
            shape[at] = draw(st.sampled_from([0, 1, shape[at] - 1, shape[at] + 1, 2 * shape[at]]))
        elif change == "dimensions":
            shape = draw(
                st.sampled_from([[], shape[:at] + shape[at + 1 :], [*shape[:at], 2, *shape[at:]], shape[::-1]])
            )
        else:
            dtype = draw(st.sampled_from(DTYPES))
        arena = Arena(tensors | {key: torch.ones(shape).to(dtype)})
        is_refused(call, arena.tensors)
        arena.assert_guards_stand()


@every_example
def test_wrong_devices(device, name):
    call, tensors = EXAMPLES[name]()
    for key, tensor in tensors.items():
        for other in ["meta"] + ["cpu"] * (device.type == "cuda"):
            assert is_refused(call, copies(tensors) | {key: tensor.to(other)}), key


@every_example
def test_overlapping_outputs(device, name):
    call, tensors = EXAMPLES[name]()
    outputs = written_by(call, tensors)
    assert outputs

    @each_draw
    def _(draw):
        out = draw(st.sampled_from(outputs))
        other = draw(st.sampled_from(list(tensors)))
        shared = copies(tensors)
        if other == out:
            shared[out] = tensors[out][:1].clone().expand_as(tensors[out])
        else:
            first, size = -(-tensors[out].nbytes // 16) * 16, tensors[other].nbytes
            memory = torch.zeros(2 * first + size + 16, dtype=torch.uint8)
            shift = draw(st.just(0) | st.integers(-first // 16 + 1, (size - 1) // 16))
            shared[out] = within(memory, first + 16 * shift, tensors[out])
            shared[other] = within(memory, first, tensors[other])
        apart = copies(shared)
        if not is_refused(call, shared):
            for key, expected in after(call, apart).items():
                if key in outputs:
                    assert_same_bits(shared[key], expected)


def test_slices_of_the_same_rows_do_not_overlap(device):
    both, weight = randn(5, 2, 64), randn(64, 64)
    expected = wootz.linear(both[:, 0], weight)
    assert_same_bits(wootz.linear(both[:, 0], weight, out=both[:, 1]), expected)
    with pytest.raises(ValueError, match="out is in the memory of x"):
        wootz.linear(both[:, 0], weight, out=both.flatten(1)[:, 63:127])


@pytest.mark.parametrize("padding", [0, 8, 16, 40, -8])
@pytest.mark.parametrize("shift", [8, 16, 24, 32])
@pytest.mark.parametrize("within_page", [(32, 128), (64, 32)])
def test_keys_and_values_may_alternate_in_padded_pages(device, padding, shift, within_page):
    """As vLLM lays them out where another layer's pages are larger. Only caches that do share a place are refused."""

    def caches_in(memory):
        return [memory.as_strided((3, 4, 2, 16), (256 + padding, *within_page, 1), first) for first in (0, shift)]

    (k, v), slots, caches = randn(2, 12, 2, 16), torch.arange(12), caches_in(randn(1024))
    places = torch.stack(caches_in(torch.arange(1024)))
    if len(places.unique()) < places.numel():
        with pytest.raises(ValueError, match="memory"):
            wootz.write_cache(k, v, *caches, slots)
    else:
        wootz.write_cache(k, v, *caches, slots)
        assert_same_bits(torch.stack(caches).flatten(1, 2), torch.stack([k, v]))


@every_example
def test_wild_indices(device, name):
    call, tensors = EXAMPLES[name]()
    outputs = written_by(call, tensors)
    indices = [key for key, own in tensors.items() if own.dtype in (torch.int32, torch.int64) and key not in outputs]
    if not indices:
        pytest.skip("it takes no indices")

    @each_draw
    def _(draw):
        arena = Arena(tensors)
        for key in draw(st.sets(st.sampled_from(indices), min_size=1)):
            values, limits = arena.tensors[key].view(-1), torch.iinfo(tensors[key].dtype)
            wild = [limits.min, limits.max, limits.max // 2 + 1, -(2**31) + 1, 2**31 - 2, -1, -2, 0, 25, 257, 65536]
            for place in draw(st.sets(st.integers(0, len(values) - 1), min_size=1, max_size=3)):
                values[place] = draw(st.sampled_from(wild))
        before = copies(arena.tensors)
        assert not is_refused(call, arena.tensors) or device.type == "cpu"
        arena.assert_guards_stand()
        for key in indices:
            assert_same_bits(arena.tensors[key], before[key])
