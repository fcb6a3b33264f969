"""Defaults on cards that the tests cannot have, from descriptions of them."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import wootz
from wootz import runtime
from wootz.check import oracles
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


def vllm_layer(scheme, name, dtype):
    layer = torch.nn.Module()
    layer.register_parameter(name, torch.nn.Parameter(torch.zeros(2, 2).to(dtype), requires_grad=False))
    layer.quant_method = type(scheme, (), {})()
    return layer


def taken_from_vllm(about):
    from wootz.integrations.vllm.takeover import Left, leave_unless_native

    experts = vllm_layer("ModelOptNvFp4FusedMoE", "w13_weight", torch.uint8)
    modules = {
        "attention": torch.nn.Module(),
        "norms": vllm_layer("None", "weight", torch.bfloat16),
        "linear 16-bit": vllm_layer("UnquantizedLinearMethod", "weight", torch.bfloat16),
        "linear fp8": vllm_layer("ModelOptFp8LinearMethod", "weight", torch.float8_e4m3fn),
        "linear nvfp4": vllm_layer("ModelOptNvFp4LinearMethod", "weight", torch.uint8),
        "linear w4a16": vllm_layer("ModelOptNvFp4W4A16LinearMethod", "weight", torch.uint8),
        "moe nvfp4": SimpleNamespace(routed_experts=experts),
    }
    for name, module in list(modules.items()):
        try:
            leave_unless_native(name.split()[0], module, about)
        except Left as reason:
            assert about["arch"] in str(reason)
            del modules[name]
    return set(modules)


def test_the_plugin_leaves_a_part_to_vllm_unless_a_native_kernel_is_on(pretend, monkeypatch):
    everything = taken_from_vllm(wootz.info("cpu"))
    assert len(everything) == 7 and taken_from_vllm(pretend(90)) == everything
    assert not any(taken_from_vllm(pretend(arch)) for arch in (80, 89, 100, 120))
    checked = pretend(100, "sm100_nvfp4_wide_linear", "sm100_nvfp4_wide_moe")
    assert taken_from_vllm(checked) == {"linear nvfp4", "moe nvfp4"}
    monkeypatch.setenv("WOOTZ_VLLM", "force")
    assert taken_from_vllm(pretend(100)) == everything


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
