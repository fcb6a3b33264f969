"""FlashAttention's calls against float64."""

import inspect
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wootz.check.tensors import assert_rounded, assert_same_bits, int32, matrix_dtypes, nans, randn
from wootz.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

MASKING = "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
TRAINING = f"dropout_p=0.0, {MASKING}, alibi_slopes=None, deterministic=False, return_attn_probs=False"
SIGNATURES = {
    flash_attn_func: f"q, k, v, {TRAINING}",
    flash_attn_varlen_func: f"q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, {TRAINING}, "
    "block_table=None",
    flash_attn_with_kvcache: "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    f"cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, {MASKING}, "
    "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False",
}


@pytest.mark.parametrize("function", SIGNATURES)
def test_the_signatures_are_flash_attentions(function):
    parameters = inspect.signature(function).parameters.values()
    assert ", ".join(str(own.replace(annotation=own.empty)) for own in parameters) == SIGNATURES[function]


def assert_attends(out, lse, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """One sequence."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    scores = scores.masked_fill((ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0), -torch.inf)
    exact, size = (torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), x) for x in (v, v.abs()))
    # Tensor cores take the softmax's weights in the dtype of the queries.
    assert_rounded(out, exact, size * (2**-16 + (torch.finfo(out.dtype).eps / 2 if out.is_cuda else 0)))
    assert_rounded(lse, scores.logsumexp(-1).nan_to_num(neginf=torch.inf), 2**-15)


def picker(data):
    return lambda *choices: data.draw(st.sampled_from(choices))


def any_options(pick):
    causal = pick(False, True)
    windows = (-1, -1), (-1, -1), (0, 0), (9, 0), (9, -1), (-1, 0), (500, 500), (4, 3 if causal else 69)
    return {
        "causal": causal, "window_size": pick(*windows), "softcap": pick(0.0, -1.0, 2.0),
        "softmax_scale": pick(None, 0.03),
    }  # fmt: skip


def paged(rows, size):
    """From [2, batch, keys, heads, dim], the same in shuffled blocks, and their table."""
    blocks = rows.unflatten(2, (-1, size))
    order = torch.randperm(blocks.shape[1] * blocks.shape[2])
    return blocks.flatten(1, 2)[:, order.argsort()], order.view(blocks.shape[1:3]).int()


@given(data=st.data())
def test_sequences_of_one_length(device, data):
    pick = picker(data)
    batch, queries, keys, dim = pick(1, 3), pick(1, 0, 5, 70), pick(70, 1, 0, 3, 150), pick(64, 128, 20)
    dtype, options = pick(*matrix_dtypes(device)), any_options(pick)
    q = randn(batch, 4, queries, dim, dtype=dtype).transpose(1, 2)
    k, v = randn(batch, keys, 2, pick(1, 2, 4), dim, dtype=dtype).unbind(2)
    out, lse, probabilities = flash_attn_func(q, k, v, return_attn_probs=True, **options)
    assert lse.is_contiguous() and not probabilities.numel()
    assert_same_bits(flash_attn_func(q, k, v, deterministic=True, **options), out)
    for own in zip(out, lse, q, k, v, strict=True):
        assert_attends(*own, **options)


@pytest.mark.parametrize("block", [None, 16])
@given(data=st.data())
def test_sequences_of_any_lengths(device, block, data):
    pick = picker(data)
    pairs = data.draw(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 96)), min_size=1, max_size=4))
    (q_lens, k_lens), dtype, options = zip(*pairs, strict=True), pick(*matrix_dtypes(device)), any_options(pick)
    q, rows = randn(sum(q_lens), 4, 64, dtype=dtype), randn(2, len(pairs), 96, 2, 64, dtype=dtype)
    used = torch.arange(96) < int32(k_lens)[:, None]
    rows[:, ~used] = torch.nan
    (k, v), table = paged(rows, block) if block else (rows[:, used], None)
    starts = (int32([0, *itertools.accumulate(own)]) for own in (q_lens, k_lens))
    arguments = q, k, v, *starts, max(q_lens), max(k_lens)
    out, lse, _ = flash_attn_varlen_func(*arguments, return_attn_probs=True, block_table=table, **options)
    assert_same_bits(flash_attn_varlen_func(*arguments, block_table=table, **options), out)
    for i, own in enumerate(zip(out.split(q_lens), lse.split(q_lens, 1), q.split(q_lens), strict=True)):
        assert_attends(*own, *rows[:, i, : k_lens[i]], **options)


def rotated(x, positions, cos, sin, interleaved):
    """Cosines and sines of a few bits leave one rounding, so this has the kernel's bits."""
    half, x64 = cos.shape[1], x.double().clone()
    pairs = (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    turned = (
        torch.complex(*(x64[..., own] for own in pairs)) * torch.complex(cos.double(), sin.double())[positions, None]
    )
    x64[..., pairs[0]], x64[..., pairs[1]] = turned.real, turned.imag
    return x64.float().to(x.dtype)


@pytest.mark.parametrize("new", ["none", "plain", "rotated"])
@pytest.mark.parametrize("layout", ["rows", "indexed", "padded", "indexed and padded", "paged"])
@given(data=st.data())
def test_a_cache(device, layout, new, data):
    pick = picker(data)
    dtype, options, queries = pick(*matrix_dtypes(device)), any_options(pick), pick(1, 4, 20)
    added, ends = 0 if new == "none" else pick(queries, 3), [pick(0, 31, 140), pick(7, 64), pick(128, 15)]
    places = [4, 0, 2] if "indexed" in layout else [0, 1, 2]
    firsts = [0, 7, 9] if "padded" in layout else [0, 0, 0]
    q, (k, v) = randn(3, queries, 4, 64, dtype=dtype), randn(2, 3, added, 2, 64, dtype=dtype)
    rows = nans(2, 5, 2, 160, 64, dtype=dtype).transpose(2, 3) if pick(0, 1) else nans(2, 5, 160, 2, 64, dtype=dtype)
    for place, first, end in zip(places, firsts, ends, strict=True):
        rows[:, place, first:end] = randn(2, end - first, 2, 64, dtype=dtype)
    cache, table = paged(rows, 16) if layout == "paged" else (rows.clone(), None)
    rotary = *(torch.randint(-2, 3, (2, 160, pick(32, 16))) / 2).to(dtype), pick(True, False)

    extras = {"cache_seqlens": int32(ends), "num_splits": pick(0, 1, 2)}
    extras |= {"k": k, "v": v} if added else {}
    if new == "rotated":
        extras |= {"rotary_cos": rotary[0], "rotary_sin": rotary[1], "rotary_interleaved": rotary[2]}
    extras |= {"cache_batch_idx": int32(places)} if "indexed" in layout else {}
    extras |= {"cache_leftpad": int32(firsts)} if "padded" in layout else {}
    extras |= {"block_table": table[:3]} if layout == "paged" else {}
    inputs = q, k, v, extras["cache_seqlens"]
    before = [x.clone() for x in inputs]
    out, lse = flash_attn_with_kvcache(q, *cache, return_softmax_lse=True, **extras, **options)

    assert all(map(torch.equal, inputs, before))
    ordered = options["causal"] or options["window_size"] != (-1, -1)
    for i, (place, first, end) in enumerate(zip(places, firsts, ends, strict=True)):
        own_q, own_k = q[i], k[i]
        if new == "rotated":
            own_q = rotated(own_q, end + torch.arange(queries) * ordered, *rotary)
            own_k = rotated(own_k, end + torch.arange(added), *rotary)
        rows[:, place, end : end + added] = torch.stack([own_k, v[i]])
        assert_attends(out[i], lse[i], own_q, *rows[:, place, first : end + added], **options)
    after = cache if table is None else cache[:, table].flatten(2, 3)
    torch.testing.assert_close(after, rows, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("length", [None, 9])
def test_one_length_for_the_whole_cache(device, length):
    q, (k, v) = randn(2, 3, 4, 64), randn(2, 2, 20, 2, 64)
    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, return_softmax_lse=True)
    assert_same_bits(flash_attn_with_kvcache(q, k, v, cache_seqlens=length), out)
    for own in zip(out, lse, q, k[:, :length], v[:, :length], strict=True):
        assert_attends(*own)


def test_the_comparison_can_fail():
    q, k, v = randn(3, 1, 9, 2, 64)
    out, lse, _ = flash_attn_func(q, k, v, window_size=(3, 0), return_attn_probs=True)
    with pytest.raises(AssertionError, match="are wrong"):
        assert_attends(out[0], lse[0], q[0], k[0], v[0], window_size=(4, 0))


def calls():
    """Arguments that each function takes."""
    (q, k, v), starts, angles = randn(3, 2, 5, 2, 64), torch.arange(3, dtype=torch.int32) * 5, randn(32, 16)
    return {
        flash_attn_func: {"q": q, "k": k, "v": v},
        flash_attn_varlen_func: {
            "q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1), "cu_seqlens_q": starts,
            "cu_seqlens_k": starts, "max_seqlen_q": 5, "max_seqlen_k": 5,
        },
        flash_attn_with_kvcache: {
            "q": q, "k_cache": randn(2, 32, 2, 64), "v_cache": randn(2, 32, 2, 64), "k": k, "v": v,
            "cache_seqlens": starts[1:].clone(), "rotary_cos": angles, "rotary_sin": angles,
        },
    }  # fmt: skip


@pytest.mark.parametrize("function", SIGNATURES)
def test_options_that_wootz_lacks_are_refused_by_name(device, function):
    for name, value in {"alibi_slopes": torch.ones(2), "window_size": (3, 3), "dropout_p": 0.1}.items():
        if name in SIGNATURES[function]:
            with pytest.raises(ValueError, match=f"{function.__name__}: {name} is"):
                function(**calls()[function] | {name: value})


MISTAKES = {
    "k is given, expected it only with v and cache_seqlens": lambda: {"cache_seqlens": None},
    "rotary_cos is given": lambda: {"k": None, "v": None},
    "rotary_sin has shape": lambda: {"rotary_sin": randn(32, 8)},
    "cache_seqlens is torch.int64": lambda: {"cache_seqlens": torch.tensor([1, 2])},
    "cache_leftpad is given": lambda: {"cache_leftpad": int32([0, 0]), "block_table": int32([[0], [1]])},
    "block_table has shape": lambda: {"block_table": int32([[0]])},
    "block_table has 2": lambda: {"block_table": int32([[0], [2]])},
    "new key at position 32": lambda: {"cache_seqlens": int32([0, 28]), "rotary_cos": None, "rotary_sin": None},
    "rotary_cos at row 12": lambda: {"rotary_cos": randn(12, 16), "rotary_sin": randn(12, 16)},
    "q has 3 heads": lambda: {"q": randn(2, 5, 3, 64)},
    "v has shape": lambda: {"v": randn(2, 4, 2, 64)},
    "k_cache has 2 rows": lambda: {"q": randn(3, 5, 2, 64)},
    "num_splits is -1": lambda: {"num_splits": -1},
    "scale is nan": lambda: {"softmax_scale": float("nan")},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_before_the_cache_is_written(message):
    arguments = calls()[flash_attn_with_kvcache] | MISTAKES[message]()
    before = arguments["k_cache"].clone()
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(**arguments)
    assert arguments["k_cache"].equal(before)


def test_a_key_without_room_stays_out_of_the_next_request(gpu):
    arguments = calls()[flash_attn_with_kvcache] | {"cache_seqlens": int32([30, 9])}
    before = arguments["k_cache"][1, :9].clone()
    flash_attn_with_kvcache(**arguments)
    assert arguments["k_cache"][1, :9].equal(before)


@pytest.mark.parametrize("function", SIGNATURES)
def test_a_backward_pass_raises(function):
    arguments = calls()[function]
    out = function(**arguments | {"q": arguments["q"].clone().requires_grad_()})
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("function", SIGNATURES)
def test_compiles_as_one_graph(device, function):
    """So no value goes to the host."""
    arguments = calls()[function] | {"causal": True}
    twins = {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}
    assert_same_bits(torch.compile(function, fullgraph=True, backend="aot_eager")(**twins), function(**arguments))
    torch.testing.assert_close(twins, arguments, rtol=0, atol=0)


@pytest.mark.graphs
@pytest.mark.parametrize("function", SIGNATURES)
def test_a_graph_follows_its_inputs(gpu, function):
    arguments = calls()[function] | {"causal": True}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = function(**arguments)
    arguments["q"].normal_()
    for name in arguments.keys() & {"cache_seqlens", "cu_seqlens_k"}:
        arguments[name][1] = 3
    graph.replay()
    assert_same_bits(out, function(**arguments))
