"""The installed C++ package, through its example. `WOOTZ_TEST_PACKAGE` names one, in place of build/local's."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import wootz

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def output_of(*command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(command, text=True, env=os.environ | {"PATH": path} | variables)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    if given := os.environ.get("WOOTZ_TEST_PACKAGE"):
        return Path(given)
    if not (ROOT / "build/local/libwootz.so").exists():
        pytest.skip("run scripts/setup, or set WOOTZ_TEST_PACKAGE")
    output_of("cmake", "--install", ROOT / "build/local", "--prefix", first := tmp_path_factory.mktemp("installed"))
    return first.rename(first.with_name("moved"))


@pytest.fixture(scope="module")
def example(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    warnings = "-DCMAKE_CXX_FLAGS=-Wall -Werror"
    output_of("cmake", "-S", ROOT / "examples/decoder_layer", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", warnings)
    output_of("cmake", "--build", folder)
    return folder / "decoder_layer"


def test_the_library_is_versioned_exports_its_api_and_needs_only_the_system(prefix):
    [library] = prefix.glob(f"lib*/libwootz.so.{wootz.__version__}")
    dynamic = output_of("readelf", "--dynamic", library)
    assert re.findall(r"SONAME.*\[(.*)\]", dynamic) == [library.name]
    assert not re.search("torch|c10|python|cuda|cublas|PATH", dynamic)
    symbols = output_of("nm", "-DC", "--defined-only", "--just-symbols", library).splitlines()
    assert symbols and all(re.match(r"((typeinfo|typeinfo name|vtable) for )?wootz::", name) for name in symbols)
    assert not [path for path in prefix.rglob("*") if re.search("torch|python", path.name)]


def expected():
    """The example's layer, in plain torch."""
    numbers = np.random.RandomState(1)  # As std::mt19937.

    def random(rows, columns, most):
        raw = numbers.randint(2**32, size=(rows, columns), dtype=np.uint32)
        return torch.tensor(most * (raw % 257 - 128.0) / 128, dtype=torch.float32, device="cpu")

    def rotated(x):
        angles = torch.arange(4, device="cpu")[:, None] * 1e4 ** (torch.arange(32, device="cpu") / -32)
        turned = torch.complex(*x.chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag], -1)

    shapes = [(768, 512), (512, 512), (2048, 512), (512, 1024)]
    qkv, output, gate_up, down = (wootz.pack(random(*shape, 1 / 16), "nvfp4").dequantize() for shape in shapes)
    hidden = random(4, 512, 1)
    q, k, v = F.linear(F.rms_norm(hidden, [512]), qkv).view(4, 12, 64).transpose(0, 1).split([8, 2, 2])
    attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    hidden += F.linear(attended.transpose(0, 1).flatten(1), output)
    gate, up = F.linear(F.rms_norm(hidden, [512]), gate_up).chunk(2, -1)
    return (hidden + F.linear(F.silu(gate) * up, down))[:, :8]


def assert_decodes(printed, where):
    heading, *lines = printed.splitlines()
    assert heading == f"Wootz {wootz.__version__} on the {where}"
    got = torch.tensor([[float(word) for word in line.split()[2:]] for line in lines], device="cpu")
    torch.testing.assert_close(got, expected(), rtol=2**-6, atol=2**-6)


def test_the_example_decodes_on_the_cpu(example):
    assert_decodes(output_of(example, CUDA_VISIBLE_DEVICES=""), "CPU")


def test_the_example_decodes_in_a_graph(gpu, example):
    assert_decodes(output_of(example), "GPU")
