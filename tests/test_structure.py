"""The layers that docs/architecture.md describes. Each only looks down."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

from wootz.formats import FORMATS
from wootz.models import FAMILIES

ROOT = Path(__file__).parents[1]
SRC, PACKAGE = ROOT / "src", ROOT / "python/wootz"

# From the bottom up. Those of one line do not see each other.
NATIVE_LAYERS = ["core", "device", "formats", "epilogue", "collective", "gemm attention", "ops torch", "step"]
PYTHON_LAYERS = [
    "_autograd _tensors graphs", "_library", "runtime formats", "memory record ranks", "ops", "checkpoint", "layers",
    "models", "runner", "integrations check", "bench", "tune", "cli", "__init__ __main__",
]  # fmt: skip


def sources(root, *patterns):
    """By their paths from `root`."""
    found = {path.relative_to(root): path.read_text() for pattern in patterns for path in root.rglob(pattern)}
    assert found
    return found


NATIVE = {path: re.sub("//.*", "", text) for path, text in sources(SRC, "*.h", "*.cpp", "*.cu", "*.cuh").items()}
PYTHON = sources(PACKAGE, "*.py")


def sees(layers, upper, lower):
    [above], [below] = ([i for i, line in enumerate(layers) if own in line.split()] for own in (upper, lower))
    return upper == lower or above > below


def includes():
    for path, text in NATIVE.items():
        for included in map(Path, re.findall(r'#include "(\w+/.*)"', text)):
            if included in NATIVE:
                yield path, included


def test_native_layers_only_look_down():
    assert not [pair for pair in includes() if not sees(NATIVE_LAYERS, *(path.parts[0] for path in pair))]


def test_an_op_sees_another_only_through_the_public_headers():
    assert not [
        (path, own) for path, own in includes() if own.parts[0] == path.parts[0] == "ops" and own.parent != path.parent
    ]


def test_python_layers_only_look_down():
    wrong = [
        (path, node.module)
        for path, text in PYTHON.items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("wootz.")
        if not sees(PYTHON_LAYERS, Path(path.parts[0]).stem, node.module.split(".")[1])
    ]
    assert not wrong


def test_only_formats_branch_on_a_native_format():
    """Others may name one in a table's row, or to instantiate a kernel."""
    names = re.findall(r"[A-Z]\w+", re.search(r"= FormatList<([^;]*);", NATIVE[Path("formats/formats.h")])[1])
    assert "Nvfp4" in names
    mention = re.compile(rf"WeightFormat::|\b({'|'.join(names)})\b")
    lines = [(path, line) for path, text in NATIVE.items() if path.parts[0] != "formats" for line in text.splitlines()]
    assert not [own for own in lines if mention.search(own[1]) and not re.search(r"::row\w*<|^template void", own[1])]


def test_only_formats_branch_on_a_python_format():
    """The benchmark picks formats by their public names, and the references keep their own decoding."""
    classes = "|".join(type(format).__name__ for format in FORMATS.values())
    branch = re.compile(rf"\b({classes})\b|\b(spec|part|layer)\.(format|stored) (==|!=|in|is|not in) ")
    outside = {path: text for path, text in PYTHON.items() if path.parts[0] not in ("formats", "bench", "check")}
    assert not [path for path, text in outside.items() if branch.search(text)]


def test_only_models_name_a_family():
    """But for the benchmark, which has shapes of some."""
    naming = re.compile(rf"\b({'|'.join(f'{name}|{own.__name__}' for name, own in FAMILIES.items())})\b")
    assert {path.parts[0] for path, text in PYTHON.items() if naming.search(text)} == {"models", "bench"}


@pytest.mark.parametrize("folder", ["gemm/small_m", "gemm/decode_moe", "attention"])
def test_decode_kernels_leave_their_launch_to_a_cta(folder):
    """So that they can be phases of one kernel. Attention's kernels on `wgmma` are not for that."""
    headers = [text for path, text in NATIVE.items() if path.parent == Path(folder) and path.suffix == ".cuh"]
    portable = [text for text in headers if "device/wgmma.cuh" not in text]
    assert portable and not re.findall(r"blockIdx|gridDim|pdl::|dynamic_shared_memory|__syncthreads", "".join(portable))


def test_no_two_headers_define_one_type():
    """Even if no file includes both, the linker would mix their members up."""
    defined = Counter(
        (re.search(r"^namespace (\S+)", text, re.MULTILINE)[1], name)
        for path, text in NATIVE.items()
        if path.suffix in (".h", ".cuh")
        for name in re.findall(r"^(?:struct|class|enum class) (?:alignas\S+ )?(\w+)(?: :.*)? \{", text, re.MULTILINE)
    )
    assert len(defined) > 100 and not [name for name, count in defined.items() if count > 1]
