"""Builds Wootz for each kind of card and compiler, and tests what needs no GPU: loading, choices and machine code.

    .venv/bin/python scripts/matrix.py [--no-cutlass] [BUILD...]

It needs micromamba, for the compilers. Everything stays in build/matrix, so a run that was stopped goes on from there.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/matrix"

# The CUDA version and TORCH_CUDA_ARCH_LIST. A target that is built alone shows what it lacks without the others.
BUILDS = {
    "orin": ("13.0", "8.7"),
    "thor": ("13.0", "11.0"),
    "rtx50": ("13.0", "12.0a"),
    "spark": ("13.0", "12.1a"),
    "cuda12.8": ("12.8", "8.7 8.9 9.0 10.0+PTX"),
    "cuda12.9": ("12.9", "8.7 8.9 9.0 10.0+PTX"),
    "every": ("13.0", "8.0 8.6 8.7 8.9 9.0 10.0 10.3 11.0 12.0+PTX 12.1"),
}
TOOLKIT = ["cuda-nvcc-impl", "cuda-cudart-static", "cuda-cudart-dev", "libcublas-dev"]
TOOLKIT += ["cuda-cuobjdump", "cuda-nvdisasm"]
CUTLASS = "4.3.5"
GIB_A_JOB = 6  # What a CUTLASS kernel takes to compile.


def installed(name: str, *packages: str) -> Path:
    prefix = FOLDER / "tools" / name
    if not (done := prefix / ".complete").exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
        done.touch()
    return prefix


def build_and_test(name: str, with_cutlass: bool) -> None:
    version, arch_list = BUILDS[name]
    tools = installed(f"cuda-{version}", f"cuda-version={version}", *TOOLKIT) / "bin"
    cutlass = installed(f"cutlass-{CUTLASS}", f"cutlass={CUTLASS}") if with_cutlass else 0
    folder = FOLDER / (name if with_cutlass else f"{name}-portable")
    path = os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(*command: object, **variables: str) -> None:
        subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | {"PATH": path} | variables, check=True)

    settings = {"CMAKE_CUDA_COMPILER": tools / "nvcc", "Python_EXECUTABLE": sys.executable, "WOOTZ_CUTLASS": cutlass}
    settings |= {"TORCH_CUDA_ARCH_LIST": arch_list} | {f"WOOTZ_{on}": 1 for on in ("CUDA", "TORCH", "TESTS", "WERROR")}
    run("cmake", "-B", folder, "-GNinja", *(f"-D{key}={value}" for key, value in settings.items()))
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    run("cmake", "--build", folder, "-j", max(min(len(os.sched_getaffinity(0)), gib // GIB_A_JOB), 1))
    run("ctest", "--test-dir", folder, "--output-on-failure")
    tests = ("tests/test_cards.py", "tests/test_machine_code.py")
    run(sys.executable, "-m", "pytest", "-q", *tests, WOOTZ_LIBRARY=str(folder / "libwootz_torch.so"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builds", nargs="*", metavar="BUILD", help=f"of {', '.join(BUILDS)} (default: all)")
    parser.add_argument("--no-cutlass", action="store_true", help="leave out the kernels that are slowest to compile")
    args = parser.parse_args()
    if unknown := set(args.builds) - set(BUILDS):
        parser.error(f"there is no build named {', '.join(sorted(unknown))}")

    passed = {}
    for name in args.builds or BUILDS:
        try:
            build_and_test(name, not args.no_cutlass)
            passed[name] = True
        except subprocess.CalledProcessError:
            passed[name] = False
        except FileNotFoundError as error:
            parser.error(f"{error.filename} is not installed")
    for name, result in passed.items():
        print(f"{'passed' if result else 'FAILED'}: {name}, CUDA {' for '.join(BUILDS[name])}")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
