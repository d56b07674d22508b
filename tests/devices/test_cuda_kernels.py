"""The generated CUDA source: what it computes, what the real NVRTC makes of it, and that it needs its barriers."""

import re
import subprocess
import time
from contextlib import nullcontext
from functools import cache, partial

import pytest

import tercet
from tercet.devices.backends.probe import is_exact
from tests import emulation, real_cupy
from tests.backends import emulated_gpu, missing, open_backend
from tests.cuda_sources import cuda_sources
from tests.kernels.catalogue import WORKLOADS, Workload, run_on_cuda, same_bits

#: Those that the installed NVRTC lacks are skipped, unless TERCET_REQUIRE names them. The first two need CUDA 12.
TARGETS = ("sm_61", "sm_70", "sm_75", "sm_90", "sm_120")
#: The probe runs whenever a device is opened.
COMPILED = WORKLOADS | {"probe": Workload(is_exact)}
#: A quick run keeps to these. They have each skeleton with its barriers, strides, gathers, narrow types and float64.
QUICK = {"adam-float32", "adam-int8-state", "copy-strided", "sum", "gather", "product-float64", "probe", "sm_90"}
BARRIER = "__syncthreads()"
WARP_OR_ATOMIC_SOURCE = (
    r"__shfl|__ballot|__syncwarp|__activemask|__(all|any|match\w*|reduce\w*)_sync|warpSize|atomic[A-Z]"
)
WARP_OR_ATOMIC_PTX = r"\b(shfl|vote|match|redux|activemask|bar\.warp|atom|red|mma|wmma)\.|%laneid|WARP_SZ"


def each(argument, names, quick=QUICK):
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize(argument, cases)


@cache
def sources(name):
    return cuda_sources(COMPILED[name].run)


@cache
def ran(name):
    open_backend("cuda")
    results, kernels = run_on_cuda(WORKLOADS[name])
    assert kernels
    return results, [kernel.source("cuda", "gpu") for kernel in kernels]


@pytest.fixture(scope="module")
def in_child():
    with real_cupy.child() as call:
        if obstacle := call(real_cupy.obstacle, True):
            missing("nvrtc", obstacle)
        yield cache(call)


@pytest.fixture
def assemble(in_child, target):
    if int(target.removeprefix("sm_")) not in in_child(real_cupy.back_end, "capabilities"):
        missing(target, f"NVRTC {in_child(real_cupy.back_end, 'version')} does not build for it")
    return lambda source: in_child(real_cupy.assemble, source, target)


def wide_accesses(ptx, verb):
    return len(re.findall(rf"\b{verb}\.global(\.nc)?\.v4\.[fbus]32\b", ptx))


@each("name", WORKLOADS)
def test_cuda_gives_the_bits_of_the_cpu(name):
    assert same_bits(ran(name)[0], WORKLOADS[name].run(tercet.get_device(open_backend("cpu"), reproducible=True)))
    # So the tests below, which build nothing but with NVRTC, see the very source that runs.
    assert ran(name)[1] == sources(name)


@pytest.mark.parametrize("name", COMPILED)
def test_no_source_uses_warp_intrinsics_or_atomics(name):
    assert sources(name)
    assert not re.findall(WARP_OR_ATOMIC_SOURCE, "".join(sources(name)))


@each("target", TARGETS)
@each("name", COMPILED)
def test_nvrtc_compiles_to_exact_arithmetic_in_registers(assemble, name, target):
    workload, barriers = COMPILED[name], 0
    for source in sources(name):
        ptx, cubin, report = assemble(source)
        assert cubin
        assert f".target {target}" in ptx
        assert not re.findall(r".*\.(?:ftz|approx|full)\b.*", ptx)
        # Without a rounding mode, the assembler may fuse a product into a sum.
        assert not re.findall(r"\b(?:mul|add|sub)\.f(?:32|64)\b.*", ptx)
        assert not re.findall(WARP_OR_ATOMIC_PTX, ptx)
        assert workload.float64 or not re.findall(r".*\.f64\b.*", ptx)
        # An access that names no address space makes the GPU find it out each time.
        assert not re.findall(r"\b(?:ld|st)\.(?:v\d\.)?[fbus]\d.*", ptx)
        for verb, macro in (("ld", "READ"), ("st", "WRITE")):
            assert wide_accesses(ptx, verb) >= len(re.findall(rf"{macro}_(?:DENSE|STRIDED)\([fiu]32, \d", source))
        assert ".local" not in ptx
        # Spills go to the stack.
        assert real_cupy.usage(report).stack <= workload.stack, report
        barriers += len(re.findall(r"\bbar(?:rier)?\.sync", ptx))
    assert bool(barriers) == workload.barriers


@each("target", TARGETS)
def test_nvrtc_moves_float32_adam_16_bytes_at_a_time(assemble):
    ptx, _, _ = assemble(open_backend("cuda").adam_kernel("float32").source)
    assert wide_accesses(ptx, "ld") >= 4
    assert wide_accesses(ptx, "st") >= 3
    assert ".f64" not in ptx


def test_the_back_end_builds_a_cubin_or_for_a_newer_gpu_ptx(in_child):
    source, back_end = sources("fills")[0], partial(in_child, real_cupy.back_end)
    assert back_end("build", source, back_end("target_for", 90)).startswith(b"\x7fELF")
    assert b".entry tercet_kernel" in back_end("build", source, back_end("target_for", 990))


def test_an_nvrtc_error_shows_the_log_and_the_numbered_source(in_child):
    with pytest.raises(tercet.DeviceError, match=r'(?s)"nonsense" is undefined.*\n +2 int b = nonsense;'):
        in_child(real_cupy.back_end, "build", "int a;\nint b = nonsense;", "sm_90")


def test_nvrtc_is_of_cupys_own_release_even_where_a_newer_one_is_installed_too(in_child):
    assert in_child(real_cupy.back_end, "version").startswith(f"{in_child(real_cupy.cuda_release)}.")


def test_a_call_that_hangs_fails_and_so_do_later_ones():
    with real_cupy.child(seconds=0.1) as call:
        for seconds in (600, 0):
            with pytest.raises(TimeoutError, match="did not return"):
                call(time.sleep, seconds)


def without_each_barrier(source):
    # Preprocessed first, since a barrier may be inside a macro or switched off.
    flat = subprocess.run(["g++", "-E", "-P", "-xc++", "-"], input=source, capture_output=True, text=True, check=True)
    parts = flat.stdout.split(BARRIER)
    return [BARRIER.join(parts[:at]) + "(void)0" + BARRIER.join(parts[at:]) for at in range(1, len(parts))]


def is_right_in_both_thread_orders(name, source=None, replacement=None):
    import cupy

    for order in (nullcontext, emulation.reversed_threads):
        try:
            with order():
                results, _ = run_on_cuda(WORKLOADS[name], lambda found: replacement if found == source else found)
        except cupy.cuda.runtime.CUDARuntimeError:
            finish_despite_faults()
            return False
        if not same_bits(results, ran(name)[0]):
            return False
    return True


def finish_despite_faults():
    import cupy

    while True:
        try:
            return emulation.finish_all()
        except cupy.cuda.runtime.CUDARuntimeError:
            continue


@each("name", [name for name, workload in WORKLOADS.items() if workload.barriers], quick={"sum", "product-float64"})
def test_removing_any_barrier_spoils_the_result(name):
    emulated_gpu()
    assert is_right_in_both_thread_orders(name)
    is_needed = {
        (kernel, barrier): not is_right_in_both_thread_orders(name, source, replacement)
        for kernel, source in enumerate(ran(name)[1])
        for barrier, replacement in enumerate(without_each_barrier(source))
    }
    assert is_needed
    assert [place for place, needed in is_needed.items() if not needed] == []
