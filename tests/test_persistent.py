"""A step's layers as one launch, against float64 and against the chain of launches."""

import contextlib
import functools
import random
from dataclasses import replace

import pytest
import torch

import families
import wootz
from checkpoints import DEEPSEEK, GPT_OSS, QWEN3_MOE, write_tiny
from wootz import record
from wootz.check.steps import Layers, Shape
from wootz.check.tensors import assert_same_bits, int32, randn
from wootz.graphs import capture
from wootz.layers import block
from wootz.ops.step import deferred, fuses_steps, op_by_op
from wootz.runner.generation import Generation
from wootz.runner.sampling import Sampling
from wootz.tune.samples import collect
from wootz.tune.work import of_model

MOE = Shape(width=192, experts=12)
HYBRID = Shape(hybrid=True, dim=256)
FP8 = Shape("blocks fp8", hidden=512, width=640, layers=2)
ALL_PHASES = replace(FP8, experts=6, extras=True, hybrid=True)
SHAPES = {
    "one key": Shape(length=1),
    "a whole step of keys": Shape(length=32, page=1),
    "long": Shape(length=32768, layers=2, page=64),
    "a window": Shape(length=5000, window=2100, page=7),
    "narrow heads": Shape("int4", torch.float16, dim=64, heads=8, kv_heads=1, window=70, extras=True),
    "the most heads of a group": Shape("int4-32", heads=16, kv_heads=1, length=2500, extras=True),
    "more pieces than blocks": Shape("int4-sym", layers=2, heads=48, kv_heads=48, length=700),
    "wide": Shape("int4-32-sym", layers=2, hidden=4160, width=128),
    "a wide MLP": Shape("mxfp4", torch.float16, layers=2, width=17024),
    "lossless": Shape("lossless", hidden=2112, layers=2, extras=True),
    "experts": MOE,
    "a shared expert": Shape("mxfp4", width=1088, experts=8, extras=True),
    "many experts": Shape("lossless", layers=2, hidden=64, width=64, experts=300, top_k=10),
    "several launches": Shape(dtype=torch.float16, layers=40, hidden=128, width=64, heads=2, length=40),
    "16-bit weights": Shape("dense", torch.float16, extras=True),
    "16-bit experts": replace(MOE, format="dense", extras=True),
    "FP8 weights alone, by rows": replace(FP8, format="rows", dtype=torch.float16, extras=True),
    "FP8 weights alone, by blocks": replace(FP8, format="blocks", hidden=1664, heads=8, width=512),
    "FP8 experts alone, by rows": replace(FP8, format="rows", experts=5),
    "FP8 experts alone, by blocks": replace(FP8, format="blocks", experts=5, extras=True),
    "FP8 by blocks": FP8,
    "FP8 by tokens": replace(FP8, format="rows fp8", width=4224),
    "static FP8": replace(FP8, format="rows static", dtype=torch.float16),
    "FP8 experts by blocks": ALL_PHASES,
    "FP8 experts by tokens": replace(FP8, format="rows fp8", experts=6),
    "static FP8 experts": replace(FP8, format="rows static", experts=6, hybrid=True),
    "the delta rule": HYBRID,
    "its first token": replace(HYBRID, length=1),
    "16-bit states": replace(HYBRID, dtype=torch.float16, heads=8, kv_heads=1, length=2100, extras=True),
    "many heads with states": replace(HYBRID, heads=72, kv_heads=24, layers=2),
    "the widest heads": Shape(dim=512, heads=16, kv_heads=2, length=4300, layers=2),
    "the widest heads, partly rotated": Shape("int4", dim=512, length=1, extras=True),
    "branches": Shape(branches=True, dim=256, window=40),
    "wide branches": Shape("int4", torch.float16, layers=2, hidden=4160, width=128, branches=True),
}


@contextlib.contextmanager
def launches(count):
    """Of the persistent kernel, where it is on."""
    with record.watching():
        yield
        kernels = [call.kernel for call in record.take_calls()]
    assert kernels.count("sm90a_step") == count * fuses_steps(torch.get_default_device())


@pytest.fixture
def persistent(gpu):
    if not fuses_steps(torch.get_default_device()):
        pytest.skip("this card runs the chain")


@pytest.mark.parametrize("name", SHAPES)
def test_layers_match_float64(persistent, name):
    layers = Layers(SHAPES[name])
    with launches(1 + (name == "several launches")):
        layers.check()


@pytest.mark.parametrize("shape", [Shape(extras=True), MOE, ALL_PHASES], ids=["dense", "experts", "FP8 hybrid"])
def test_every_target_takes_a_step(device, shape):
    with launches(1):
        Layers(shape).check()


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_on_any_part_of_the_card(persistent, seed):
    """The SMs decide which results are left over, and how they are split."""
    pick = random.Random(seed).choice
    kv_heads, experts, hybrid = pick([1, 2, 3]), pick([0, 0, 4, 20]), pick([False, False, True])
    format = pick(["nvfp4", "int4", "mxfp4", "dense", "rows", "blocks", "blocks fp8", "rows static"])
    unit = 128 if format.startswith(("rows", "blocks")) else 64
    hidden = pick(range(512, 2048, 512) if format.startswith("blocks") else range(unit, 14 * unit, unit))
    shape = Shape(
        format, hidden=hidden, width=unit * pick(range(1, 14)), kv_heads=kv_heads,
        heads=kv_heads * pick(range(1, 9 if hybrid else 17)), dim=pick([unit, 128, 256, 512]), experts=experts,
        length=pick(range(1, 3000)), page=pick([1, 5, 16, 256]), window=pick([None, 1, 33, 500]), hybrid=hybrid,
        extras=pick([False, True]), branches=not (experts or hybrid) and pick([False, True]),
    )  # fmt: skip
    with wootz.settings(max_sms=pick([3, 7, 13, 50, 0]), max_shared_memory=pick([130 << 10, 0])), launches(1):
        Layers(shape).check()


def test_x_is_rounded_as_its_weight_asks(persistent):
    """Its scale is so small that all codes saturate, which nothing but that rounding would do."""
    layers = Layers(replace(FP8, format="rows static"))
    unsaturated = layers.run()
    for own in layers.sublayers[1::2]:
        own.gate_up.weight.input_scales.fill_(1e-3)
    with launches(1):
        got = layers.run()
    layers.assert_near(got, layers.add_to(layers.x.clone()).double(), "the result")
    assert (got - unsaturated).norm() > 0.15 * got.norm()


@pytest.mark.parametrize("fault", ["sinks", "written", "bias"])
def test_the_reference_would_show_a_fault(fault):
    layers = Layers(Shape(length=3, extras=True))
    attention, exact = layers.sublayers[2], layers.sublayers[2].exact

    def planted(x):
        if fault == "sinks":
            attention.sinks = None
        elif fault == "bias":
            attention.out.bias = None
        result = exact(x)
        attention.written = attention.written.flip(2) if fault == "written" else attention.written
        return result

    attention.exact = planted
    with pytest.raises(AssertionError, match="is off by"):
        layers.check()


@pytest.mark.parametrize(
    "shape",
    [Shape(dim=96), Shape(hidden=328), replace(FP8, width=576), replace(FP8, hidden=384), Shape(layers=1)],
    ids=["heads of 96", "a ragged tile", "a ragged block", "scales that end within a vector", "one layer"],
)
def test_what_it_does_not_cover_is_the_chain(device, shape):
    layers = Layers(shape)
    with launches(0):
        assert_same_bits(layers.run(), layers.add_to(layers.x.clone()))


def test_batch_invariance_takes_the_chain(device):
    layers = Layers(Shape())
    with wootz.settings(batch_invariant=True):
        assert not fuses_steps(torch.get_default_device())
        assert_same_bits(layers.run(), layers.add_to(layers.x.clone()))


def test_another_op_comes_in_its_turn(device):
    first, second = Layers(Shape()), Layers(MOE)
    second.x = wootz.rms_norm(first.run(), None, 1e-6)
    expected = second.run()
    with launches(2), deferred(hidden := first.x.clone()):
        second.add_to(wootz.rms_norm(first.add_to(hidden), None, 1e-6, out=hidden))
    assert_same_bits(hidden, expected)


def test_a_bad_op_stops_the_whole_step(device):
    layers = Layers(Shape())
    hidden, good = layers.x.clone(), layers.sublayers[4].lengths
    layers.sublayers[4].lengths = good.float()
    with pytest.raises(ValueError, match="attention: kv_lens"), deferred(hidden):
        layers.add_to(hidden)
    assert_same_bits(hidden, layers.x)
    assert layers.sublayers[0].cache.flatten(0, 1)[layers.sublayers[0].slots[-1]].isnan().all()
    layers.sublayers[4].lengths = good
    layers.check()


@pytest.mark.parametrize("length", [0, 100, 1 << 30])
def test_a_token_without_a_slot_writes_nothing(persistent, length):
    layers = Layers(Shape())
    for own in layers.sublayers[::2]:
        own.slots[-1], own.lengths = -1, int32([length])
        own.table[0, 1] = -7
        own.cache.nan_to_num_()
    before = layers.sublayers[2].cache.clone()
    with launches(1):
        layers.assert_near(layers.run(), layers.add_to(layers.x.clone()).double(), "the result")
    assert_same_bits(layers.sublayers[2].cache, before)


@pytest.mark.parametrize(
    "options",
    [{"slots": [[-1]]}, {"slots": [[3]]}, {"checkpoints": [[1, 2]]}, {"slots": [[2, 1]], "accepted": [2]}],
    ids=["padding", "a wild slot", "a checkpoint", "after drafts"],
)
def test_the_delta_rule_keeps_its_slots_as_the_op_does(persistent, options, monkeypatch):
    layers, delta_rule, written = Layers(HYBRID), wootz.delta_rule, []

    def with_options(q, k, v, a, b, states, slots, lengths, conv_states, **others):
        given = {name: torch.tensor(own, dtype=torch.int32) for name, own in options.items()}
        written.append((states := states.nan_to_num(0.1), histories := conv_states.nan_to_num(0.1).repeat(1, 2, 1)))
        slots = given.pop("slots", slots)
        return delta_rule(q, k, v, a, b, states, slots, lengths, conv_states=histories, **given, **others)

    monkeypatch.setattr(wootz, "delta_rule", with_options)
    with launches(1):
        layers.assert_near(layers.run(), layers.add_to(layers.x.clone()).double(), "the result")
    for got, expected in zip(written[1], written[3], strict=True):
        for slot in range(3):
            layers.assert_near(got[slot], expected[slot].double(), f"slot {slot}")


def test_padding_takes_no_expert(persistent, monkeypatch):
    monkeypatch.setattr(wootz, "route", functools.partial(wootz.route, padding=torch.ones(1, dtype=torch.bool)))
    layers = Layers(replace(MOE, extras=True))
    with launches(1):
        layers.assert_near(layers.run(), layers.add_to(layers.x.clone()).double(), "the result")


def test_the_hidden_states_are_rounded_once_by_each_sublayer(persistent):
    """They are so large that little else shows. If each part of K rounded them, most would differ from the chain's."""
    layers = Layers(Shape(layers=2))
    layers.x *= 64
    assert (layers.run() != layers.add_to(layers.x.clone())).float().mean() < 0.3


@pytest.mark.parametrize(
    "shape",
    [Shape(), replace(MOE, dtype=torch.float16), ALL_PHASES, Shape("lossless", branches=True)],
    ids=["dense", "experts", "FP8 hybrid", "lossless branches"],
)
@pytest.mark.parametrize("place", ["x", "norm", "cache"])
def test_no_value_can_stall_it(persistent, shape, place):
    """All ones is the NaN that marks a word which has still to come."""
    layers = Layers(shape)
    {"x": layers.x, "norm": layers.norms[1], "cache": layers.sublayers[2].cache}[place].view(torch.int16).fill_(-1)
    assert layers.run().isnan().all()


@pytest.mark.parametrize(
    "shape", [Shape(length=2000, branches=True), MOE, ALL_PHASES], ids=["branches", "experts", "FP8 hybrid"]
)
def test_many_steps_have_the_same_bits_beside_other_work(persistent, shape, pytestconfig):
    """The other stream takes SMs for times of all lengths. In some steps, warps sleep for up to 8 us at a time."""
    layers, changed, other = Layers(shape), torch.zeros((), dtype=torch.int64), torch.cuda.Stream()
    first, square = layers.run(), randn(4096, 4096)

    def steps():
        for step in range(50):
            with wootz.settings(variant=step // 5 if step % 5 == 0 and step < 45 else 0):
                changed.add_((layers.run() != first).any())

    replay = capture(steps, first.device)
    torch.cuda.synchronize()
    for turn in range(2 if pytestconfig.getoption("--brief") else 700):
        replay()
        if turn % 2:
            with torch.cuda.stream(other):
                torch.cuda._sleep(turn * 997 % 300_000)
                square[: turn * 61 % 4096] @ square
    assert changed.item() == 0


# Models

ROUND = {"head_dim": 64, "hidden_size": 256, "intermediate_size": 320, "moe_intermediate_size": 128}
COVERED = {name: {"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3")}
COVERED |= {"qwen3_moe": QWEN3_MOE, "gpt_oss": GPT_OSS}
COVERED |= {name: families.CONFIGS[name] for name in ("mixtral", "qwen2_moe", "glm4_moe", "phi3", "granite", "smollm3")}
COVERED = {name: own | ROUND for name, own in COVERED.items()}
WIDE = ROUND | {"head_dim": 256, "hidden_size": 512, "intermediate_size": 384}
STATES = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
COVERED |= {name: families.CONFIGS[name] | WIDE | STATES for name in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")}
COVERED["qwen3_next"]["shared_expert_intermediate_size"] = 128
COVERED |= {name: families.CONFIGS[name] | WIDE for name in ("gemma3_text", "gemma4_text")}
ALL = families.CONFIGS | {"deepseek_v3": DEEPSEEK} | COVERED
QUANTIZED = [(kind, "nvfp4") for kind in ALL]
QUANTIZED += [(kind, own) for kind in ("gemma3_text", "qwen3_5_moe_text") for own in ("fp8", "fp8-block", None)]


def decoded(model, length):
    """The logits of a step after so many random keys."""
    torch.manual_seed(length)
    state = Generation(model, [length], 2, Sampling())
    for own in (tensor for cache in state.cache.layers for tensor in cache):
        own.normal_()
    batch = state.cache.following(state.batch.positions.new_full((1,), length - 1), 1)
    return model.logits(state.hidden_states(state.tokens.fill_(5), batch))


@pytest.mark.parametrize(("kind", "quantize"), QUANTIZED)
def test_deferring_changes_nothing_in_any_family(tmp_path, kind, quantize, monkeypatch):
    """An op of torch's among those that wait would read what they have not written."""
    model = wootz.load(write_tiny(tmp_path, **ALL[kind]), device="cpu", dtype="bfloat16", quantize=quantize).network
    expected = decoded(model, 60)
    monkeypatch.setattr(block, "fuses_steps", lambda device: True)
    assert_same_bits(decoded(model, 60), expected)
    assert kind not in COVERED or all(layer.defers for layer in model.layers)


@pytest.mark.parametrize(("kind", "quantize"), [own for own in QUANTIZED if own[0] in COVERED])
def test_a_family_has_the_chains_logits(persistent, tmp_path, kind, quantize):
    folder = write_tiny(tmp_path, **ALL[kind] | {"max_position_embeddings": 1 << 16})
    model = wootz.load(folder, dtype="float16", quantize=quantize).network
    # Each of the two has about ten roundings in a layer, or four to FP8.
    step, roundings = (2**-4, 4) if "fp8" in str(quantize) else (2**-11, 10)
    lengths = 1, 2, 33, 1000, 32768
    with launches(len(lengths)):
        got = [decoded(model, length) for length in lengths]
    for own, length in zip(got, lengths, strict=True):
        with op_by_op(), launches(0):
            expected = decoded(model, length)
        assert (own - expected).norm() <= step * (2 * roundings * len(model.layers)) ** 0.5 * expected.norm()


def test_tuning_sees_the_gemms_of_one_token(persistent, tmp_path):
    model = wootz.load(write_tiny(tmp_path, **ALL["llama"]), quantize="nvfp4")
    assert len(collect(lambda: of_model(model)(1))) == 5
