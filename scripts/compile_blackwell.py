"""Compiles Blackwell's kernels and the code that names them, with warnings as errors. It needs nvcc and micromamba.

Each kernel takes about two minutes and 6 GiB, so by default it takes one for each family, in rotation by commit.
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path

import toolchain
from toolchain import ROOT

FOLDER, TOOLS = ROOT / "build/blackwell", Path(sys.executable).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="compile every kernel")
    args = parser.parse_args()
    settings = {"WOOTZ_CUDA": 1, "TORCH_CUDA_ARCH_LIST": "10.0 12.0", "WOOTZ_CUTLASS": toolchain.cutlass()}
    settings |= {"WOOTZ_WERROR": 1, "CMAKE_MAKE_PROGRAM": TOOLS / "ninja"}
    definitions = [f"-D{key}={value}" for key, value in settings.items()]
    subprocess.run([TOOLS / "cmake", "-S", ROOT, "-B", FOLDER, "-GNinja", *definitions], check=True)

    listing = subprocess.check_output([TOOLS / "ninja", "-C", FOLDER, "-t", "targets", "all"], text=True)
    objects = sorted(line.partition(":")[0] for line in listing.splitlines() if ".o:" in line)
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, check=False).stdout
    chosen = [own for own in objects if "blackwell" in own or own.endswith(("/linear.cpp.o", "/moe.cpp.o"))]
    for family in "sm100", "sm120":
        rows = [own for own in objects if f"/rows/{family}_" in own]
        chosen += rows if args.all else [random.Random(commit).choice(rows)]
    subprocess.run([TOOLS / "ninja", "-C", FOLDER, "-j", str(toolchain.jobs()), *chosen], check=True)


if __name__ == "__main__":
    main()
