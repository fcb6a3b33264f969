import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wootz
from support import layouts
from wootz.check.moe_layers import FORMATS, check_batched, random_moe
from wootz.check.tensors import assert_same_bits, int32, matrix_dtypes, nans, randn


@pytest.mark.parametrize("format", FORMATS)
def test_any_shape(device, format):
    extents = st.sampled_from([64, 128, 256, 384]) | st.integers(1, 150).map(lambda n: 2 * n)
    batches = st.lists(st.integers(0, 3) | st.integers(4, 200), min_size=1, max_size=5)

    @given(batches, extents, extents, st.sampled_from(matrix_dtypes(device)), layouts, st.booleans())
    def run(counts, hidden, width, dtype, layout, bounded):
        x = randn(len(counts), max(counts) + 2, hidden, dtype=dtype, layout=layout)
        options = {"max_rows": sum(counts), "expected_rows": min(counts)} if bounded else {}
        check_batched(x, random_moe(format, len(counts), hidden, width, dtype), counts, **options)

    run()


def test_more_experts_than_a_block_has_threads(device):
    counts = torch.randint(3, (1100,)).tolist()
    check_batched(randn(1100, 2, 16), random_moe("dense", 1100, 16, 8), counts)


@pytest.mark.parametrize("format", ["fp8", "fp8-block"])
def test_takes_rows_that_travelled_as_fp8(device, format):
    """Their scales lie as DeepEP leaves them: for each batch, group by group."""
    experts = wootz.pack_experts(
        randn(3, 256, 384, scale=0.05), randn(3, 384, 128, scale=0.1), format, activations="fp8"
    )
    x, counts = randn(3, 48, 384), int32([48, 0, 19])
    codes, scales = wootz.quantize(x, format)
    travelled = wootz.Quantized(codes, scales.reshape(3, 48, -1).mT.contiguous().mT, dtype=x.dtype)
    got = wootz.moe_batched(travelled, experts, counts)
    assert got[0].all(1).any() and not got[1].any()
    assert_same_bits(got, wootz.moe_batched(x, experts, counts))


@pytest.mark.parametrize(
    ("counts", "kept", "message"),
    [
        ([9, 1], [8, 1], "9 at 0, expected 0 to 8"),
        ([-1, 3], [0, 3], "-1 at 0"),
        ([7, 7], [7, 3], "7 at 1, expected 0 to 3"),
    ],
)
def test_counts_that_do_not_fit(device, counts, kept, message):
    experts, x, out = random_moe("dense", 2, 64, 64).packed, randn(2, 8, 64), nans(2, 8, 64)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"moe_batched: counts has {message}"):
            wootz.moe_batched(x, experts, int32(counts), max_rows=10, out=out)
        assert out.isnan().all()
    else:
        got, expected = (wootz.moe_batched(x, experts, int32(own), max_rows=10) for own in (counts, kept))
        assert_same_bits(got, expected)


def test_refuses_a_shared_expert():
    experts = random_moe("dense", 2, 64, 64, shared=True).packed
    with pytest.raises(ValueError, match=r"experts has \d shared ones, expected none"):
        wootz.moe_batched(randn(3, 8, 64), experts, int32([1, 1, 1]))
