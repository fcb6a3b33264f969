"""The bounds that `wootz check` and the tests share can fail: a result that is 2% too large does."""

import pytest
import torch

import wootz
from wootz.check import cases, gemms, moe_layers, steps
from wootz.check.cases import CASES
from wootz.check.oracles import ACTIVATIONS
from wootz.check.tensors import randn

pytestmark = pytest.mark.slow


def enlarge(result):
    """The first tensor of floats that an op gives."""
    tensor = next(own for own in ([result] if isinstance(result, torch.Tensor) else result) if own.is_floating_point())
    tensor.copy_(tensor.float() * 1.02)
    return result


def plant(monkeypatch, holder, name, result_of=lambda result, *args: result):
    def spoilt(*args, **options):
        result = op(*args, **options)
        enlarge(result_of(result, *args))
        return result

    op = getattr(holder, name)
    monkeypatch.setattr(holder, name, spoilt)


def fails(case):
    try:
        case()
    except AssertionError:
        return True
    return False


def outermost_scales(quantized, *args):
    """FP8 codes are too coarse for 2%."""
    return quantized.scales if quantized.global_scale is None else quantized.global_scale


PLANTS = {
    "activation": [(wootz, name) for name in ACTIVATIONS],
    "dequantize": [(wootz.PackedWeight, "dequantize")],
    "linear_per_head": [(wootz, "linear")],
    "quantize": [(wootz, "quantize", outermost_scales)],
    "rope": [(wootz, "rope", lambda result, positions, q, *args: q)],
    "step": [(steps.Layers, "run")],
    "tensor_scale": [(wootz, "quantize", outermost_scales)],
    "widen_nvfp4": [(cases, "widen")],
}
# These give no floats. Mixtures, and sums that are made behind other ops, have tests of their own.
OTHERS = {"attention_plan", "pack", "sample", "moe", "all_reduce"}


@pytest.mark.parametrize("op", sorted(CASES.keys() - OTHERS))
def test_every_case_of_an_op_fails(device, monkeypatch, op):
    for place in PLANTS.get(op, [(wootz, op)]):
        plant(monkeypatch, *place)
    assert [index for index, case in enumerate(CASES[op]()) if not fails(case)] == []


@pytest.mark.ranks
def test_every_all_reduce_fails(monkeypatch):
    for op in ("all_reduce", "linear", "moe"):
        plant(monkeypatch, wootz, op)
    assert [index for index, case in enumerate(CASES["all_reduce"]()) if not fails(case)] == []


def test_draws_at_another_temperature_fail(device, monkeypatch):
    sample = wootz.sample
    monkeypatch.setattr(wootz, "sample", lambda logits, **options: sample(1.02 * logits, **options))
    assert fails([*CASES["sample"]()][-1])


@pytest.mark.parametrize("format", moe_layers.FORMATS)
@pytest.mark.parametrize(
    ("hidden", "width", "tokens"), [(384, 128, 13), (384, 128, 200), (448, 1152, 333), (1792, 1664, 333)]
)
def test_a_mixture_fails(device, format, hidden, width, tokens):
    if device.type == "cpu" and width > 128:
        pytest.skip("only a GPU's FP8 sums widen the bound with the width")
    mixture, x = moe_layers.random_moe(format, 3, hidden, width, shared=True), randn(tokens, hidden)
    routing = moe_layers.random_routing(tokens, 3, 2)
    expectation, got = moe_layers.expected(x, mixture, *routing), wootz.moe(x, mixture.packed, *routing)
    expectation.check(got)
    assert fails(lambda: expectation.check(enlarge(got)))


@pytest.mark.parametrize("format", gemms.FORMATS)
def test_a_long_product_fails(device, monkeypatch, format):
    plant(monkeypatch, wootz, "linear")
    assert fails(lambda: gemms.check(randn(4, 16384), *gemms.make_weight(format, 128, 16384)))
