"""The generated CUDA source: what it computes, what the real NVRTC makes of it, and that it needs its barriers."""

import re
import subprocess
from contextlib import nullcontext
from functools import cache, partial

import pytest

import tercet
from tests import emulation, real_cupy
from tests.backends import emulated_gpu, missing, open_backend
from tests.kernels.catalogue import WORKLOADS, run_on_cuda, same_bits

TARGETS = ("sm_75", "sm_90", "sm_120")
BARRIER = "__syncthreads()"
WARP_OR_ATOMIC_SOURCE = (
    r"__shfl|__ballot|__syncwarp|__activemask|__(all|any|match\w*|reduce\w*)_sync|warpSize|atomic[A-Z]"
)
WARP_OR_ATOMIC_PTX = r"\b(shfl|vote|match|redux|activemask|bar\.warp|atom|red|mma|wmma)\.|%laneid|WARP_SZ"
each_workload = pytest.mark.parametrize("name", WORKLOADS)
each_target = pytest.mark.parametrize("target", TARGETS)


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


def wide_accesses(ptx, verb):
    return len(re.findall(rf"\b{verb}\.global(\.nc)?\.v4\.[fbus]32\b", ptx))


@each_workload
def test_cuda_gives_the_bits_of_the_cpu(name):
    assert same_bits(ran(name)[0], WORKLOADS[name].run(tercet.get_device(open_backend("cpu"), reproducible=True)))


@each_workload
def test_no_source_uses_warp_intrinsics_or_atomics(name):
    assert not re.findall(WARP_OR_ATOMIC_SOURCE, "".join(ran(name)[1]))


@each_target
@each_workload
def test_nvrtc_compiles_to_exact_arithmetic(in_child, name, target):
    barriers = 0
    for source in ran(name)[1]:
        ptx, cubin, _ = in_child(real_cupy.assemble, source, target)
        assert cubin
        assert f".target {target}" in ptx
        assert not re.findall(r".*\.(?:ftz|approx|full)\b.*", ptx)
        # Without a rounding mode, the assembler may fuse a product into a sum.
        assert not re.findall(r"\b(?:mul|add|sub)\.f(?:32|64)\b.*", ptx)
        assert not re.findall(WARP_OR_ATOMIC_PTX, ptx)
        assert WORKLOADS[name].float64 or not re.findall(r".*\.f64\b.*", ptx)
        for verb, macro in (("ld", "READ"), ("st", "WRITE")):
            assert wide_accesses(ptx, verb) >= len(re.findall(rf"{macro}_(?:DENSE|STRIDED)\([fiu]32, \d", source))
        barriers += len(re.findall(r"\bbar(?:rier)?\.sync", ptx))
    assert bool(barriers) == WORKLOADS[name].barriers


@each_target
@each_workload
def test_kernels_stay_in_registers(in_child, name, target):
    for source in ran(name)[1]:
        ptx, _, report = in_child(real_cupy.assemble, source, target)
        assert ".local" not in ptx
        # Spills go to the stack.
        assert real_cupy.usage(report).stack <= WORKLOADS[name].stack, report


@each_target
def test_float32_adam_moves_16_bytes_at_a_time(in_child, target):
    ptx, _, _ = in_child(real_cupy.assemble, open_backend("cuda").adam_kernel("float32").source, target)
    assert wide_accesses(ptx, "ld") >= 4
    assert wide_accesses(ptx, "st") >= 3
    assert ".f64" not in ptx


def test_the_back_end_builds_a_cubin_or_for_a_newer_gpu_ptx(in_child):
    source, back_end = ran("fills")[1][0], partial(in_child, real_cupy.back_end)
    assert back_end("build", source, back_end("target_for", 90)).startswith(b"\x7fELF")
    assert b".entry tercet_kernel" in back_end("build", source, back_end("target_for", 990))


def test_an_nvrtc_error_shows_the_log_and_the_numbered_source(in_child):
    with pytest.raises(tercet.DeviceError, match=r'(?s)"nonsense" is undefined.*\n +2 int b = nonsense;'):
        in_child(real_cupy.back_end, "build", "int a;\nint b = nonsense;", "sm_90")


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


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if workload.barriers])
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
