"""Faults that show in the disassembly, and so need no GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import wootz

pytestmark = pytest.mark.slow

WAIT = "ACQBULK"
ACCESS = re.compile(r"(LDG|LDGSTS|STG|ATOMG|REDG|LD|ST|ATOM|RED|CCTL\.E|UBLK\w+|UTMA(LDG|STG|REDG|PF))\b")
# They load weights early, or are the exception in `moe`. Names follow their length when mangled.
EARLY = re.compile(r"\d(streaming|stacked|tiled|down|round)_kernel")


@pytest.fixture(scope="module")
def kernels():
    """Hopper's instructions, by the kernel's mangled name and their address."""
    triton = importlib.util.find_spec("triton")
    tools = Path(triton.origin).parent / "backends/nvidia/bin" if triton else ""
    path = f"{os.environ['PATH']}{os.pathsep}{tools}"
    if "sm_90a" not in wootz.info()["targets"] or not (cuobjdump := shutil.which("cuobjdump", path=path)):
        pytest.skip("needs cuobjdump and a build for Hopper")
    [library] = [file for folder in wootz.__path__ for file in Path(folder).glob("libwootz_torch.so")][:1]
    command = [cuobjdump, "-sass", "-arch", "sm_90a", library]
    code = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True).stdout
    return {
        text.split()[0]: {int(at, 16): line for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) *;", text)}
        for text in code.split("Function : ")[1:]
    }


def before_wait(code):
    """The instructions, without their predicates, that some path reaches before the dependency wait."""
    found, pending = {}, [0]
    while pending:
        if (at := pending.pop()) in found or at not in code:
            continue
        guard, line = re.fullmatch(r"(@\S+ +)?(.*)", code[at]).groups()
        found[at] = line
        pending += [int(target, 16) for target in re.findall(r"^(?:BRA|CALL).* (0x\w+)$", line)]
        if guard or not re.fullmatch(rf"{WAIT}|EXIT|RET.*|BRA 0x\w+", line):
            pending.append(at + 16)
    return found.values()


def test_every_kernel_but_the_fence_has_a_wait(kernels):
    [fence] = [name for name, code in kernels.items() if not any(WAIT in line for line in code.values())]
    assert "empty_kernel" in fence


def test_other_kernels_leave_memory_alone_before_the_wait(kernels):
    """Even a read that is checked afterwards, which no test of results can see."""
    early = {name for name, code in kernels.items() if any(map(ACCESS.match, before_wait(code)))}
    assert any("streaming_kernel" in name for name in early)
    assert not [name for name in early if not EARLY.search(name)]


def test_no_copy_with_an_eviction_has_a_uniform_term(kernels):
    """See `copy_or_zero`. Such a copy names its descriptor by an odd register, and is an illegal instruction."""
    lines = "\n".join(line for code in kernels.values() for line in code.values())
    copies = re.findall(r"LDGSTS.*desc\[UR\d+\]", lines)
    assert copies
    assert not [copy for copy in copies if re.search(r"[13579]\]$", copy)]
