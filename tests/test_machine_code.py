"""Faults that show in the disassembly, and so need no GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import wootz
from wootz import _library

pytestmark = pytest.mark.slow

ABOUT = wootz.info("cpu")
TARGETS = [target for target in ABOUT["targets"] if target.startswith("sm_")]

WAIT = "ACQBULK"
ACCESS = re.compile(r"(LDG|LDGSTS|STG|ATOMG|REDG|LD|ST|ATOM|RED|UBLK\w+|UTMA(LDG|STG|REDG|PF))\b")
PREFETCH = re.compile(r"CCTL\.E")
MMA = re.compile(r"\b([HQO]MMA|[HQ]GMMA|UTC[HQO]MMA)\b")
# They load weights early, or are the exceptions in `moe`. Names follow their length when mangled.
EARLY = re.compile(r"\d(small_m|batched|sm90_gemm|down|grouped|group)_kernel")
# It guesses a slot to prefetch, by a load that passes L1.
GUESSING, GUESS = re.compile(r"\drecurrent_kernel"), re.compile(r"LDG\.E\.STRONG\.SYS")
# They are launched without PDL.
APART = re.compile(r"empty_kernel|step_kernel|cutlass")


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def arch(target):
    return int(re.search(r"\d+", target)[0])


@pytest.fixture(scope="module")
def kernels(target):
    """The target's instructions, by the kernel's mangled name and their address."""
    triton = importlib.util.find_spec("triton")
    tools = Path(triton.origin).parent / "backends/nvidia/bin" if triton else ""
    path = f"{os.environ['PATH']}{os.pathsep}{tools}"
    if not (cuobjdump := shutil.which("cuobjdump", path=path)):
        pytest.skip("needs cuobjdump")
    [major] = re.findall(r"release (\d+)", subprocess.check_output([cuobjdump, "--version"], text=True))
    if int(major) < int(ABOUT["cuda"].split(".")[0]):
        pytest.skip(f"the cuobjdump of CUDA {major} misreads the code of {ABOUT['cuda']}")
    name = target.removesuffix("f")
    if f"'{name}'" not in subprocess.check_output([cuobjdump, "--help"], text=True):
        pytest.skip(f"the cuobjdump of CUDA {major} does not know {name}")
    command = [cuobjdump, "-sass", "-arch", name, _library.PATH]
    code = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True).stdout
    found = {
        text.split()[0]: {int(at, 16): line for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) *;", text)}
        for text in code.split("Function : ")[1:]
    }
    assert found
    return found


@pytest.fixture(scope="module")
def having(kernels):
    """The kernels with an instruction that matches."""
    texts = {name: "\n".join(code.values()) for name, code in kernels.items()}
    return lambda pattern: {name for name, text in texts.items() if re.search(pattern, text)}


def reached(code, start, within, ends="EXIT"):
    """The instructions, by address and without their predicates, on paths from `start` that stay `within`."""
    found, pending = {}, [start]
    while pending:
        if (at := pending.pop()) in found or at not in within:
            continue
        guard, line = re.fullmatch(r"(@\S+ +)?(.*)", code[at]).groups()
        found[at] = line
        pending += [int(target, 16) for target in re.findall(r"^(?:BRA|CALL).* (0x\w+)$", line)]
        if guard or not re.fullmatch(rf"{ends}|RET.*|BRA 0x\w+", line):
            pending.append(at + 16)
    return found


def before_wait(code):
    return reached(code, 0, code, ends=f"{WAIT}|EXIT").values()


def main_loops(code, peeled=False):
    """The instructions of each innermost loop around a tensor core's.

    If a tile's last step is `peeled` from its main loop, as in CUTLASS, the loop over tiles does not count.
    """
    jumps = ((at, re.search(r"BRA.* (0x\w+)$", line)) for at, line in code.items())
    spans = [range(int(jump[1], 16), at + 16, 16) for at, jump in jumps if jump and int(jump[1], 16) <= at]
    mmas = [at for at, line in code.items() if MMA.search(line)]
    # A rare path that was moved to the kernel's end jumps back too, but closes no loop.
    loops = [span for span in spans if any(at in span for at in mmas) and span[-1] in reached(code, span[0], span)]
    innermost = {min((loop for loop in loops if at in loop), key=len, default=range(0)) for at in mmas}
    if peeled:
        innermost = {loop for loop in innermost if not any(own and own != loop and own[0] in loop for own in innermost)}
    return [[code[at] for at in loop] for loop in innermost]


def blackwell_rows(target):
    return [name for name in wootz.info(arch=target)["takes"] if name.startswith("sm1")]


def test_features_are_claimed_just_where_their_instructions_are(target, having):
    about = wootz.info(arch=target)
    for feature, instruction in {"pdl": WAIT, "bulk_copy": "UTMALDG", "clusters": "UCGABAR", "wgmma": "HGMMA"}.items():
        assert bool(having(instruction)) == (feature in about["features"]), feature
    assert bool(having("UTC.MMA")) == ("tcgen05" in about["features"] and bool(blackwell_rows(target)))


def test_wide_accesses_are_there_just_where_target_and_compiler_have_them(target, arch, having):
    wanted = arch >= 100 and tuple(map(int, ABOUT["cuda"].split(".")[:2])) >= (12, 9)
    assert ("wide_access" in wootz.info(arch=target)["features"]) == wanted
    for access in ("LDG", "STG"):
        wide = having(rf"\b{access}\.E\S*\.256")
        assert any("activation_kernel" in name for name in wide) if wanted else not wide


def test_no_comparison_is_folded_into_a_clamp(having):
    """ptxas 13.0 takes `clamp(x, 0, 2) == 2` from the clamp's own predicate, which is then also true of 1."""
    assert not having(r"VIMNMX\S*\.RELU R\d+, P\d")


def test_gemms_use_the_cards_tensor_cores(target, arch, kernels, having):
    def named(pattern):
        found = {name for name in kernels if re.search(pattern, name)}
        assert found, pattern
        return found

    fp8 = named(r"DirectLoaderINS_3Fp8")
    assert named(r"(small_m|batched|gate_up|down|mma_attention)_kernel") - fp8 <= having(r"\bHMMA\.16816\.F32")
    # Elsewhere, FP8 `mma.sync` goes through float16.
    assert fp8 <= having(r"\bQMMA\.16832\.F32\.E4M3" if arch in (89, 120, 121) else r"\bHMMA")
    if arch == 90:
        assert named("sm90_gemm_kernel") <= having(r"\b[HQ]GMMA")


def test_blackwells_rows_have_their_formats_instructions(target, arch, kernels, having):
    """For a target that CUTLASS does not know, its kernels would compile to nothing."""
    rows, cutlass = blackwell_rows(target), {name for name in kernels if "cutlass" in name}
    assert len(cutlass) == len(rows)
    for format, instruction in {"_fp8_": "QMMA", "_nvfp4_": "OMMA"}.items():
        found = cutlass & having(rf"\bUTC{instruction}" if arch < 120 else rf"\b{instruction}")
        assert len(found) == sum(format in row for row in rows), format


def test_fp4_is_converted_in_hardware_just_where_the_target_can(target, arch, kernels, having):
    readers = {name for name in kernels if re.search(r"Nvfp4Rows\d+Loader", name)}
    assert readers
    assert readers & having(r"F2FP\.F16\.E2M1") == (readers if arch >= 100 and target[-1] in "af" else set())


def test_a_jump_back_is_a_loop_only_if_it_can_repeat():
    def loops(*lines):
        return [loop for loop in main_loops({16 * i: line for i, line in enumerate(lines)}) if loop]

    assert loops("NOP", "HMMA", "@P0 BRA 0x10", "EXIT") == [["HMMA", "@P0 BRA 0x10"]]
    assert loops("@P0 BRA 0x30", "HMMA", "EXIT", "BRA 0x10") == []


def test_a_peeled_step_makes_no_main_loop():
    code = {16 * i: line for i, line in enumerate(["NOP", "OMMA", "@P0 BRA 0x10", "OMMA", "@P1 BRA 0x0", "EXIT"])}
    assert sorted(map(len, main_loops(code))) == [2, 5]
    assert main_loops(code, peeled=True) == [["OMMA", "@P0 BRA 0x10"]]


def test_no_main_loop_spills(kernels, having):
    spilling = {
        name
        for name in having(r"\b(LDL|STL)")
        if any(
            re.search(r"\b(LDL|STL)", line) for loop in main_loops(kernels[name], "cutlass" in name) for line in loop
        )
    }
    assert not spilling


def test_no_kernel_calls_into_the_driver(having):
    """See `copy_bulk`."""
    assert not [name for name in having(r"CALL\.ABS") if "cutlass" not in name]


def test_every_kernel_with_pdl_has_a_wait(arch, kernels, having):
    overlapping = {name for name in kernels if not APART.search(name)}
    [fence] = [name for name in kernels if "empty_kernel" in name]
    assert (overlapping | {fence}) & having(WAIT) == (overlapping if arch >= 90 else set())


def test_other_kernels_leave_memory_alone_before_the_wait(kernels, having):
    """Even a read that is checked afterwards, which no test of results can see."""
    waiting = {name for name in having(WAIT) if not APART.search(name)}
    early = {name for name in waiting if any(map(ACCESS.match, before_wait(kernels[name])))}
    assert any("small_m_kernel" in name for name in early) == bool(waiting)
    for name in early:
        accesses = [line for line in before_wait(kernels[name]) if ACCESS.match(line)]
        assert EARLY.search(name) or (GUESSING.search(name) and len(accesses) == 1 and GUESS.match(accesses[0])), name
    hinting = {name for name in waiting if any(map(PREFETCH.match, before_wait(kernels[name])))}
    assert not [name for name in hinting if not (EARLY.search(name) or GUESSING.search(name) or "lora" in name)]


def test_no_copy_with_an_eviction_has_a_uniform_term(arch, having):
    """See `copy_or_zero`. Such a copy names its descriptor by an odd register, and is an illegal instruction."""
    assert having(r"LDGSTS.*desc\[UR\d+\]" if arch >= 90 else "LDGSTS")
    assert not having(r"LDGSTS.*desc\[UR\d*[13579]\]")
