"""Defaults on cards that the tests cannot have, from descriptions of them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import wootz
from wootz import runtime
from wootz.check import oracles
from wootz.integrations.vllm import verdicts
from wootz.integrations.vllm.switch import Left
from wootz.ranks import group

FEATURES = {
    80: ["cuda"],
    89: ["cuda", "fp8_mma"],
    90: ["cuda", "fp8_mma", "wgmma"],
    100: ["cuda", "fp8_mma", "tcgen05"],
    120: ["cuda", "fp8_mma", "block_scaled_mma"],
}


@pytest.fixture
def pretend(monkeypatch):
    """Has the CPU describe itself as a card, on which these kernels have passed `wootz check`."""

    def as_card(arch, *passed):
        rows = [
            {"op": op, "name": (name := f"sm{arch}_{format}_wide_{op}"), "takes": "", "unproven": True}
            | {"check": "passed" * (name in passed)}
            for op in ("linear", "moe")
            for format in ("fp8", "nvfp4") * (arch >= 100)
        ]
        described = real | {"arch": arch, "features": FEATURES[arch], "kernels": rows}
        monkeypatch.setattr(runtime, "_describe", lambda index: described)
        return wootz.info("cpu")

    real = runtime._describe(-1)
    return as_card


def calibrated(format, n, k):
    layer = oracles.random_nvfp4(n, k) if format == "nvfp4" else oracles.random_fp8(n, k, blocks=False)[0]
    return layer | {"input_scale": torch.tensor(0.01)}


def quantised_by_default():
    packed = {}
    for format in ("fp8", "nvfp4"):
        packed[f"{format} linear"] = wootz.pack(calibrated(format, 32, 32))
        packed[f"{format} moe"] = wootz.pack_experts([calibrated(format, 64, 32)], [calibrated(format, 32, 32)])
    return {name for name, own in packed.items() if own.quantizer}


FP8 = {"fp8 linear", "fp8 moe"}


@pytest.mark.parametrize(
    ("arch", "passed", "expected"),
    [
        (80, [], set()),
        (90, [], FP8),
        (100, [], set()),
        (120, [], FP8),
        (100, ["sm100_nvfp4_wide_linear", "sm100_fp8_wide_moe"], {"nvfp4 linear", "fp8 moe"}),
        (120, ["sm120_nvfp4_wide_moe"], FP8 | {"nvfp4 moe"}),
    ],
)
def test_auto_quantises_activations_only_for_a_kernel_that_is_on(pretend, arch, passed, expected):
    pretend(arch, *passed)
    assert quantised_by_default() == expected


def test_batch_invariance_rules_out_the_fp4_kernels_and_so_fp4_activations(pretend):
    pretend(120, "sm120_nvfp4_wide_linear")
    with wootz.settings(batch_invariant=True):
        assert quantised_by_default() == FP8


def test_the_plugin_is_on_only_on_hopper_or_after_a_win(pretend, records):
    device = torch.device("cpu")
    pretend(90)
    assert verdicts.require_speed(device) == ""
    for arch in 80, 89, 100, 120:
        pretend(arch)
        verdicts.set_speed(device, False)
        with pytest.raises(Left, match="not known to be faster"):
            verdicts.require_speed(device)
        verdicts.set_speed(device, True)
        assert "has found it faster" in verdicts.require_speed(device)


@pytest.fixture
def faked(monkeypatch):
    """torch.distributed and CUDA, as `Group` sees them."""
    fakes = SimpleNamespace(dist=mock.MagicMock(), torch=mock.MagicMock())
    fakes.dist.get_process_group_ranks.return_value, fakes.dist.get_rank.return_value = [0, 1], 0
    fakes.torch.cuda.device_count.return_value = 0
    monkeypatch.setattr(group, "dist", fakes.dist)
    monkeypatch.setattr(group, "torch", fakes.torch)
    monkeypatch.setattr(group.Group, "gather", lambda self, value: [value] * 2)
    monkeypatch.setattr(group.Group, "_new_staging", lambda self: None)
    return fakes


def test_the_nccl_group_is_bound_to_the_ranks_own_gpu(faked):
    group.Group(None, device := torch.device("cuda", 5), 60, nccl=True)
    assert faked.dist.new_group.call_args.args[2] == "nccl"
    assert faked.dist.new_group.call_args.kwargs["device_id"] == device


@pytest.mark.parametrize(("offset", "multicast"), [(0, 0x9000), (0x100, 0)])
def test_multicast_is_used_only_at_the_start_of_a_segment(faked, monkeypatch, offset, multicast):
    memory = mock.MagicMock()
    memory.empty.return_value.data_ptr.return_value = 0x1000 + offset
    monkeypatch.setattr(dist, "_symmetric_memory", memory, raising=False)
    faked.dist._symmetric_memory.rendezvous.return_value = SimpleNamespace(
        buffer_ptrs=[0x1000, 0x5000], multicast_ptr=0x9000
    )
    mapping = group.Group(None, torch.device("cuda", 0), 60, nccl=False).map(64)
    assert (mapping.addresses, mapping.multicast) == ([0x1000 + offset, 0x5000 + offset], multicast)
