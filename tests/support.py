"""What the tests share, beyond the oracles and comparisons in `wootz.check`."""

import sys

import torch
from hypothesis import strategies as st

import wootz

layouts = st.sampled_from(["dense", "dense", "padded", "odd"])


decodes = st.lists(st.tuples(st.just(1), st.integers(0, 700)), min_size=1, max_size=5)
drafts = st.lists(st.tuples(st.integers(0, 8), st.integers(0, 500)), min_size=1, max_size=4)
ragged = st.lists(st.tuples(st.integers(0, 3) | st.integers(4, 90), st.integers(0, 400)), min_size=1, max_size=4)
crowds = st.lists(st.tuples(st.sampled_from([1, 1, 1, 2, 0, 11]), st.integers(0, 150)), min_size=31, max_size=45)
BATCHES = {"decodes": decodes, "drafts": drafts, "ragged": ragged, "crowds": crowds}


def assert_surroundings_untouched(x):
    """For a float tensor from `laid_out`."""
    if x._base is not None:
        assert int(x._base.isnan().sum() - x.isnan().sum()) == x._base.numel() - x.numel()


def continuations(model, prompts, *args, **settings):
    new = [[] for _ in prompts]
    for request, token in model.stream_tokens(prompts, *args, **settings):
        new[request].append(token)
    return new


def launcher(count, python=sys.executable):
    """Stands for Python, on so many ranks. NCCL lets them share a card if it takes them for different machines."""
    settings = "GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo OMP_NUM_THREADS=1"
    if torch.cuda.device_count() < count:
        settings += " NCCL_HOSTID=$RANK LOCAL_RANK=0 TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1"
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*torchrun, "--nproc-per-node", str(count), "--no-python", "sh", "-c", f'{settings} exec "$@"', "sh", python]


def on_every_kernel(call):
    """Its result from each kernel of `moe` that takes its arguments."""
    results = {}
    for kernel in wootz.info(torch.get_default_device())["ops"]["moe"]:
        with wootz.settings(kernel=kernel):
            try:
                results[kernel] = call()
            except RuntimeError as error:
                assert "was forced, but it takes only" in str(error)
    assert results
    return results
