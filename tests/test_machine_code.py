"""Faults of the compiler that show in the disassembly, and so need no GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import wootz


@pytest.mark.slow
def test_no_copy_with_an_eviction_has_a_uniform_term():
    """See `copy_or_zero`. Such a copy names its descriptor by an odd register, and is an illegal instruction."""
    triton = importlib.util.find_spec("triton")
    tools = Path(triton.origin).parent / "backends/nvidia/bin" if triton else ""
    path = f"{os.environ['PATH']}{os.pathsep}{tools}"
    if "sm_90a" not in wootz.info()["targets"] or not (cuobjdump := shutil.which("cuobjdump", path=path)):
        pytest.skip("needs cuobjdump and a build for Hopper")
    [library] = [file for folder in wootz.__path__ for file in Path(folder).glob("libwootz_torch.so")][:1]
    command = [cuobjdump, "-sass", "-arch", "sm_90a", library]
    code = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True).stdout
    copies = re.findall(r"LDGSTS.*desc\[UR\d+\]", code)
    assert copies
    assert not [copy for copy in copies if re.search(r"[13579]\]$", copy)]
