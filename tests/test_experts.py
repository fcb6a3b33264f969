"""`pack_experts`."""

import pytest
import torch

import wootz
from support import on_every_kernel
from wootz.check import oracles
from wootz.check.moe_layers import random_layer, random_moe, random_routing
from wootz.check.tensors import assert_rounded, assert_same_bits, randn

FORMATS = [None, "fp8", "fp8-tensor", "fp8-block", "nvfp4", "mxfp4", "int4", "lossless"]


def stacked(layers):
    return {name: torch.stack([layer[name] for layer in layers]) for name in layers[0]}


@pytest.mark.parametrize("format", FORMATS)
def test_floats_are_quantised_expert_by_expert_and_half_by_half(device, format):
    sizes = torch.tensor([1, 100, 0.01])[:, None, None]
    gate_up = (torch.cat([randn(3, 192, 256), randn(3, 192, 256, scale=50)], 1) * sizes).bfloat16()
    down = (randn(3, 256, 192) * sizes).bfloat16()
    first, second = wootz.pack_experts(gate_up, down, format).dequantize()
    for expert in range(3):
        assert_same_bits(first[expert], wootz.pack(gate_up[expert].chunk(2), format).dequantize())
        assert_same_bits(second[expert], wootz.pack(down[expert], format).dequantize())


@pytest.mark.parametrize("format", ["nvfp4", "rows", "blocks"])
def test_a_checkpoints_values_are_kept(device, format):
    mixture = random_moe(format, 3, 160, 96, shared=True)
    for got, parts in zip(mixture.packed.dequantize(), (mixture.gate_ups, mixture.downs), strict=True):
        assert_rounded(got, torch.stack([part.values for part in parts]), roundings=2)


def test_stacked_tensors_may_have_a_scale_for_each_half(device):
    gates, ups, downs = ([oracles.random_nvfp4(32, 32, 0.1 * (i + e)) for e in range(3)] for i in (1, 4, 7))
    fused = {name: torch.cat([stacked(gates)[name], stacked(ups)[name]], 1) for name in ("weight", "weight_scale")}
    fused["weight_scale_2"] = torch.stack([stacked(half)["weight_scale_2"] for half in (gates, ups)], 1)
    by_list = wootz.pack_experts(list(zip(gates, ups, strict=True)), downs)
    for got, wanted in zip(wootz.pack_experts(fused, stacked(downs)).tensors, by_list.tensors, strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_experts_are_outermost_and_can_be_moved_and_overwritten(device, format):
    def weights():
        return randn(4, 128, 128, scale=0.1), randn(4, 128, 64, scale=0.1)

    experts, x, (shares, ids) = wootz.pack_experts(*weights(), format), randn(5, 128), random_routing(5, 4, 2)
    assert all(len(t) == 4 and t.dtype == (torch.uint8 if format else torch.bfloat16) for t in experts.tensors)
    backwards = wootz.PackedExperts([tensor.flip(0) for tensor in experts.tensors], experts.spec)
    wootz.fence(device)
    assert_same_bits(wootz.moe(x, backwards, shares, 3 - ids), wootz.moe(x, experts, shares, ids))

    others, addresses = weights(), [tensor.data_ptr() for tensor in experts.tensors]
    assert wootz.pack_experts(*others, format, out=experts) is experts
    assert [tensor.data_ptr() for tensor in experts.tensors] == addresses
    assert_same_bits(wootz.moe(x, experts, shares, ids), wootz.moe(x, wootz.pack_experts(*others, format), shares, ids))


@pytest.mark.parametrize("copy", [False, True])
def test_16_bit_stacks_are_aliased_only_if_asked(device, copy):
    given = randn(2, 16, 8), randn(2, 8, 8)
    packed = wootz.pack_experts(*given, copy=copy).tensors
    assert [own.data_ptr() != t.data_ptr() for own, t in zip(packed, given, strict=True)] == [copy, copy]


@pytest.mark.parametrize("format", ["dense", "nvfp4", "rows", "blocks"])
def test_a_wide_shared_expert_is_cut_without_changing_a_value(device, format):
    def layers(width):
        return [random_layer(format, *shape, torch.bfloat16) for shape in ((2 * width, 128), (128, width))]

    ((gate_up, _), (down, _)), ((wide_gate_up, first), (wide_down, second)) = layers(128), layers(384)
    experts = wootz.pack_experts([gate_up], [down], shared=(wide_gate_up, wide_down))
    gate_ups, downs = (stack[1:] for stack in experts.dequantize())
    assert experts.spec.shared == 3
    assert_rounded(gate_ups.unflatten(1, (2, 128)).transpose(0, 1).flatten(0, 2), first.values, roundings=2)
    assert_rounded(downs.transpose(0, 1).flatten(1), second.values, roundings=2)


@pytest.mark.parametrize(("format", "width"), [("blocks", 464), ("nvfp4", 232)])
def test_a_cut_through_a_block_of_scales_is_refused(format, width):
    small, wide = (
        [random_layer(format, *shape, None)[0] for shape in ((2 * own, 128), (128, own))] for own in (width, 1856)
    )
    with pytest.raises(ValueError, match="splits a block"):
        wootz.pack_experts(small[:1], small[1:], shared=wide)


@pytest.mark.parametrize("width", [464, 232])
@pytest.mark.parametrize("format", [None, "nvfp4", "fp8-block"])
def test_shards_of_any_width_add_up_to_the_whole(device, format, width):
    gate, up, down = randn(2, 1856, 64, scale=0.1), randn(2, 1856, 64, scale=0.1), randn(2, 64, 1856, scale=0.02)
    shards = [
        wootz.pack_experts(torch.cat([g, u], 1), d, format, activations="16bit")
        for g, u, d in zip(gate.split(width, 1), up.split(width, 1), down.split(width, 2), strict=True)
    ]
    firsts, seconds = zip(*(shard.dequantize() for shard in shards), strict=True)
    gate, up = (torch.cat([first.chunk(2, 1)[half] for first in firsts], 1).double() for half in range(2))
    x, routing = randn(3, 64), (torch.ones(3, 1), torch.ones(3, 1, dtype=torch.int32))
    hidden, down = torch.nn.functional.silu(x.double() @ gate[1].T) * (x.double() @ up[1].T), torch.cat(seconds, 2)[1]
    for parts in on_every_kernel(lambda: [wootz.moe(x, shard, *routing).double() for shard in shards]).values():
        slack = 2**-8 * (hidden.abs() @ down.abs().double().T + sum(part.abs() for part in parts))
        assert_rounded(sum(parts), hidden @ down.double().T, slack)


@pytest.mark.parametrize("bad", [None, 0.0])
def test_an_absent_input_scale_is_named_and_with_none_the_weights_serve_alone(device, bad):
    gate_ups, downs = (
        [random_layer("nvfp4 static", *shape, None)[0] for _ in range(2)] for shape in ((64, 32), (32, 32))
    )
    downs[1]["input_scale"] = torch.tensor(bad or 0.0)
    if bad is None:
        del downs[1]["input_scale"]
    with pytest.raises(ValueError, match=f"input_scale is {bad} in down of expert 1"):
        wootz.pack_experts(gate_ups, downs)
    assert wootz.pack_experts(gate_ups, downs, activations="16bit").quantizer is None

    for layer in gate_ups + downs:
        layer.pop("input_scale", None)
    experts = wootz.pack_experts(gate_ups, downs)
    assert experts.quantizer is None
    assert wootz.moe(randn(3, 32), experts, *random_routing(3, 2, 2)).abs().sum(1).gt(0).all()


def test_bad_arguments_leave_out_as_it_was(device):
    gate_up, down = randn(2, 64, 32), randn(2, 32, 32)
    out = wootz.pack_experts(gate_up, down, "fp8")
    before = [tensor.clone() for tensor in out.tensors]
    for arguments, options, message in (
        ((gate_up, down[:1]), {}, "gate_up has 2 experts and down 1"),
        ((gate_up[0], down), {}, r"gate_up has shape \[64, 32\]"),
        ((gate_up[:, :32], down), {}, r"gate_up is \[32, 32\] for each expert, expected \[64, 32\]"),
        ((gate_up * 2, [down[0], down[1, :, :16]]), {}, "entry 1 has"),
        ((gate_up[:1], down[:1]), {}, r"out has shape \[2, 64, 32\], expected \[1, 64, 32\]"),
        ((gate_up * 2, down * torch.nan), {}, "NaN"),
        ((gate_up, down), {"shared": (randn(96, 32), randn(32, 48))}, "the shared expert has width 48"),
        ((gate_up, down), {"shared": (gate_up[0], down[0])}, "out has 0 shared experts"),
    ):
        with pytest.raises(ValueError, match=message):
            wootz.pack_experts(*arguments, "fp8", out=out, **options)
    for tensor, old in zip(out.tensors, before, strict=True):
        assert_same_bits(tensor, old)
