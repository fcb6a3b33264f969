"""The rules that every op keeps."""

import subprocess
import sys
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import wootz
from examples import EXAMPLES, after, copies
from wootz.check.tensors import assert_same_bits, int32, randn
from wootz.graphs import capture
from wootz.runtime import current_settings

every_example = pytest.mark.parametrize("name", EXAMPLES)


def assert_all_same(got, expected):
    for name in expected:
        assert_same_bits(got[name], expected[name])


def test_a_capture_frees_the_pools_of_earlier_graphs_if_memory_is_short(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 20, 1 << 30))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(4):
        capture(lambda: torch.zeros(1 << 26, dtype=torch.uint8), gpu)
    assert torch.cuda.memory_reserved() - before < 1 << 27


def test_every_op_has_an_example():
    """`step` is a list of the others, and no op of torch's. `test_persistent.py` holds it to the rules."""
    assert {name.partition("-")[0] for name in EXAMPLES} == set(wootz.info("cpu")["ops"]) - {"step"}


@every_example
def test_every_kernel_can_be_forced_and_repeats_its_bits(device, name):
    call, tensors = EXAMPLES[name]()
    default, ran = after(call, tensors), 0
    for kernel in wootz.info(device)["ops"][name.partition("-")[0]]:
        with wootz.settings(kernel=kernel):
            try:
                forced = after(call, tensors)
            except RuntimeError as error:
                assert "was forced, but it takes only" in str(error)
                continue
            assert_all_same(after(call, tensors), forced)
        for key, tensor in forced.items():
            torch.testing.assert_close(tensor.float(), default[key].float(), atol=2**-5, rtol=2**-7)
        ran += 1
    assert ran


@pytest.mark.slow
@every_example
def test_passes_opcheck(name):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "wootz":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    (call, tensors), calls = EXAMPLES[name](), []
    with Recorder():
        call(**tensors)
    [(op, args)] = calls
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if not any(getattr(arg, "dtype", None) == torch.float8_e4m3fn for arg in args):
        checks.append("test_schema")  # It compares tensors with operators that float8 lacks.
    assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.slow
@every_example
def test_compiles_as_one_graph(name):
    call, tensors = EXAMPLES[name]()
    torch.compiler.reset()
    compiled = torch.compile(lambda **tensors: call(**tensors), fullgraph=True, backend="aot_eager", dynamic=True)
    assert_all_same(after(compiled, tensors), after(call, tensors))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", "fp8-block", "nvfp4"])
def test_one_graph_serves_any_number_of_tokens(format):
    """vLLM traces once and drops the guards, so nothing may rest on that number, as on its needing no padding."""
    w = wootz.pack(randn(256, 256), format, activations=format.partition("-")[0])

    def layer(x):
        y = wootz.linear(wootz.rms_norm(x, None, 1e-6, quantize=format), w)
        return wootz.linear(y, w, residual=x)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=False, backend="aot_eager")
    torch._dynamo.mark_dynamic(first := randn(128, 256), 0)
    compiled(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (randn(tokens, 256) for tokens in (2, 7, 300)):
            assert_same_bits(compiled(x), layer(x))


@every_example
def test_waits_for_the_kernel_before_it(gpu, name):
    """That kernel lets this one start, sleeps, and only then writes its inputs and, with old values, its outputs."""
    call, tensors = EXAMPLES[name]()
    for kernel in wootz.info()["ops"][name.partition("-")[0]]:
        with wootz.settings(kernel=kernel):
            try:
                expected = after(call, tensors)
            except RuntimeError as error:
                assert "was forced, but it takes only" in str(error)
                continue
            late = {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}
            torch.ops.wootz._late_copy(list(late.values()), list(tensors.values()))
            call(**late)
            assert_all_same(late, expected)


@pytest.mark.graphs
def test_the_late_kernel_does_expose_an_early_read(gpu):
    if "pdl" not in wootz.info()["features"]:
        pytest.skip("kernels do not overlap on this card")
    x, weight, later = randn(1, 512), torch.zeros(256, 512).bfloat16(), randn(256, 512)
    w = wootz.pack(weight, copy=False)
    wootz.linear(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ops.wootz._late_copy([weight], [later])
        out = wootz.linear(x, w)
    graph.replay()
    assert out.eq(0).all()


@every_example
@pytest.mark.graphs
def test_a_graph_replays_after_other_work(gpu, name):
    call, tensors = EXAMPLES[name]()
    expected, captured = after(call, tensors), {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call(**captured)
    wootz.linear(randn(4096, 64), randn(64, 64))
    bystanders = [torch.zeros(size) for size in (100, 10_000, 1_000_000)]
    for key, tensor in tensors.items():
        captured[key].copy_(tensor)
    graph.replay()
    assert_all_same(captured, expected)
    assert not any(tensor.any() for tensor in bystanders)


@every_example
def test_runs_on_a_new_thread(device, name):
    call, tensors = EXAMPLES[name]()
    expected = after(call, tensors)
    (thread := threading.Thread(target=wootz.settings(**current_settings())(call), kwargs=tensors)).start()
    thread.join()
    assert_all_same(tensors, expected)


@every_example
def test_runs_on_its_tensors_gpu(gpu, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.device("cuda:1"):
        call, tensors = EXAMPLES[name]()
    with torch.cuda.device(1):
        expected = after(call, tensors)
    assert_all_same(after(call, tensors), expected)


@every_example
def test_a_bad_tensor_is_named_and_nothing_is_written(device, name):
    call, tensors = EXAMPLES[name]()
    for key, tensor in tensors.items():
        spoilt = [tensor.double(), tensor[None, None, None]]
        for bad in spoilt + [tensor.cpu()] * (device.type == "cuda"):
            given = copies(tensors) | {key: bad.clone()}
            with pytest.raises(ValueError, match=r"^[a-z_4]+: \w+ (has|is) .*, expected "):
                call(**given)
            assert_all_same(given, tensors | {key: bad})


def test_more_rows_than_a_grid_has_layers(device):
    x, w = randn(1, 64), randn(2, 64)
    for op in (
        wootz.silu_and_mul,
        lambda x: wootz.rms_norm(x, None, 1e-6),
        lambda x: wootz.linear(x, w),
        lambda x: wootz.linear(x, wootz.pack(w, "nvfp4")),
        lambda x: wootz.sample(x, temperature=0),
        lambda x: wootz.rope(torch.ones(len(x), dtype=torch.int32), x[:, None], None, w) or x,
    ):
        out = op(x.repeat(70_000, 1))
        assert out.eq(out[0]).all()
        torch.testing.assert_close(out[:1], op(x.clone()))


def test_offsets_past_2_to_the_31(device):
    memory = torch.empty(2**31 + 256, dtype=torch.bfloat16)  # Only the pages that are touched take any on the CPU.

    def far_apart(x):
        return memory.as_strided(x.shape, (2**30, 1)).copy_(x)

    x, w, cos_sin = randn(3, 256), randn(256, 256), randn(3, 64)
    for op in (
        wootz.silu_and_mul,
        lambda x: wootz.rms_norm(x, None, 1e-6, out=x),
        lambda x: wootz.linear(x, w),
        lambda x: wootz.linear(w, x),
        lambda x: wootz.linear(w[:3], w, residual=x, out=x),
        lambda x: wootz.pack(x, "nvfp4").dequantize(),
        lambda x: wootz.sample(x, seeds=3),
        lambda x: wootz.rope(int32([0, 1, 2]), x.view(3, 4, 64), None, cos_sin) or x,
        lambda x: wootz.attention(x.view(3, 4, 64), *[x.view(3, 4, 1, 64)] * 2, int32([[2]] * 3), int32([4] * 3)),
    ):
        assert_same_bits(op(far_apart(x)), op(x.clone()))


def test_import_does_not_start_cuda_or_need_the_runners_packages():
    code = "import sys, torch, wootz; print(torch.cuda.is_initialized(), 'transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]
