"""The sizes of the stress tests, their workloads, and what a process holds. TERCET_TEST_FULL=1 gives the full sizes."""

import ctypes
import gc
import os
import sys
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.devices.runtime.launch import LaunchPlan
from tercet.kernels.update import rules
from tests.backends import on

IS_FULL = os.environ.get("TERCET_TEST_FULL") == "1"
BACK_ENDS = ("cpu", "numpy", "pocl", "cuda", *["rusticl"] * IS_FULL)
on_each_back_end = on(*BACK_ENDS)
needs_glibc = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs /proc and glibc 2.33"
)


class _Heap(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2),
                ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))  # fmt: skip


class Footprint(NamedTuple):
    objects: int
    #: What malloc has given out, which includes the memory of the OpenCL drivers for the CPU.
    heap: int
    cuda: int
    threads: int
    files: int


def footprint(device):
    device.synchronize()
    # How many commands a plan keeps at the moment depends on the addresses that it has seen.
    for plan in [item for item in gc.get_objects() if type(item) is LaunchPlan]:
        assert len(plan.commands) <= 16
        plan.commands.clear()
    # Two caches that fill slowly, up to 1,024 bias corrections and 4,096 attribute names.
    rules._one_minus_power.cache_clear()
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Heap
    heap, cuda = mallinfo(), device._pool.used_bytes() if device.info.dialect == "cuda" else 0
    threads, files = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return Footprint(sys.getallocatedblocks(), heap.used + heap.mapped, cuda, threads, files)


def assert_flat(device, work, count, *, objects=150, heap=1 << 18):
    """`work(count)` must leave nothing behind, but for an allowance that does not depend on the count."""
    work(min(count, 50))
    before = footprint(device)
    work(count)
    growth = Footprint(*(now - was for now, was in zip(footprint(device), before)))
    print(f"{count:,} on {device}: {growth}")
    assert all(grown <= most for grown, most in zip(growth, Footprint(objects, heap, 0, 0, 0))), growth


@contextmanager
def no_collections():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def matrices(device, sizes, seed=0):
    random = np.random.default_rng(seed)
    return [Matrix(random.standard_normal(size, np.float32), device=device) for size in sizes]


def guarded_adam(params):
    return tercet.optim.Adam(params, max_grad_norm=1.0, skip_nonfinite=True)
