"""Runs the generated C and the thread pool under the address, undefined-behaviour and thread sanitizers.

Run it as `python -m scripts.sanitize`, on Linux with gcc. Each sanitizer must first report a planted fault.
"""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import tercet
import tercet.numpy as tnp
from tercet import Matrix, nn
from tercet.devices.backends.cpu import CpuDevice
from tercet.devices.protocol import Buffer
from tercet.kernels.kernel import Job, Launch


class Build(NamedTuple):
    flags: str
    runtime: str
    #: A kernel's body, for each report that it must cause. `x` points to 8 ints.
    faults: dict[str, str]


BUILDS = {
    "address": Build(
        "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
        "libasan.so",
        {"heap-buffer-overflow": "if (group == 8) x[0] = x[group];", "signed integer overflow": "*x = 1e9; *x *= 3;"},
    ),
    "thread": Build("-fsanitize=thread", "libtsan.so", {"data race": "x[0]++; usleep(1000);"}),
}
_PLANTED = """#include <stdint.h>
#include <unistd.h>
void tercet_kernel(const int64_t *table, int64_t group) { volatile int *x = (int *)table[3]; %s }
"""


def runtime_of(build):
    """The sanitizer's library, or None. Python is not built with it, so it has to be preloaded."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        return None
    path = subprocess.check_output(["gcc", f"-print-file-name={build.runtime}"], text=True).strip()
    return path if os.path.isabs(path) else None


def sanitized(build, call, **options):
    """Make a call to a function of this module in a new process."""
    variables = {
        "CC": f"gcc -g1 {build.flags}",
        "LD_PRELOAD": runtime_of(build),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "TSAN_OPTIONS": "halt_on_error=1:allocator_may_return_null=1:ignore_noninstrumented_modules=1",
        "PYTHONMALLOC": "malloc",
        "TERCET_DEVICE": "cpu",
        "TERCET_NUM_THREADS": "4",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # The compiler need not run under the sanitizer.
    code = f"import os; del os.environ['LD_PRELOAD']; from scripts import sanitize; sanitize.{call}"
    # Older runtimes crash where the kernel randomizes addresses widely.
    fixed = ["setarch", "-R"] if shutil.which("setarch") and not subprocess.call(["setarch", "-R", "true"]) else []
    return subprocess.run([*fixed, sys.executable, "-c", code], env=os.environ | variables, text=True, **options)


def exact_device():
    """The cpu device with no pool and no rounding, which would hide an overrun."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes, libc.free.argtypes = (
        ctypes.c_void_p,
        [ctypes.c_size_t],
        [ctypes.c_void_p],
    )
    pooled = CpuDevice.allocate

    def allocate(device, nbytes):
        if nbytes > 1 << 32:
            return pooled(device, nbytes)
        handle = (ctypes.c_char * 0).from_address(address := libc.malloc(nbytes))
        weakref.finalize(handle, libc.free, address).atexit = False
        return Buffer(handle, address)

    CpuDevice.allocate = allocate
    return tercet.get_device("cpu")


def plant(body):
    device = exact_device()
    kernel = argparse.Namespace(source=lambda *_: _PLANTED % body)
    device.bind(device.compile(kernel), Launch([Job(256, (), ())], 1, 1 << 30), [device.allocate(32)], b"")()


def values(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def pool(device, rounds):
    """Callers that compete for the pool, while its size changes and its workers fall asleep."""

    def call(seed):
        ones = Matrix(np.ones(70_001 + 9_000 * seed, np.float32), device=device)
        for turn in range(rounds):
            assert float(ones.sum()) == ones.size
            if turn % 7 == seed:
                device.set_threads(2 + turn % 5)
                threading.Event().wait(0.001)

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(call, range(3)))
    device.set_threads(4)


def odd_shapes(device):
    """Sizes on both sides of each vector, tile and chunk, in views that end where their memory does."""
    sizes = (1, 2, 3, 7, 15, 16, 17, 31, 33, 63, 65, 127, 255, 257, 1025, 2049, 4097)
    rng = np.random.default_rng(0)
    views = (lambda x: x, lambda x: x.T.copy().T, lambda x: x[::-1, ::-1], lambda x: x[:, ::-2], lambda x: x[::3])

    def matrix(*shape):
        return views[rng.integers(len(views))](Matrix(values(shape), device=device))

    for _ in range(400):
        a = matrix(*map(int, rng.choice(sizes[:-2], 2)))
        b = Matrix(values((int(rng.choice(sizes)), a.shape[1])), device=device)
        for result in (a @ b.T, b @ a.T, b.T @ b, a * a, a.sum(axis=0), a.argmax(axis=1), tercet.softmax(a)):
            assert np.isfinite(result.numpy()).all()
        rows = Matrix(rng.integers(-len(b), len(b), int(rng.choice(sizes[:-4]))), device=device)
        tnp.add.at(b, rows, b[rows])
        for result in (tnp.sin(a), a.cumsum(0), a.argsort(), a[a > 0], a[::-1, [0, -1]], a - a.max(1, keepdims=True)):
            assert np.isfinite(result.numpy()).all()
        for options in ({"max_grad_norm": 1.0}, {"state_dtype": "int8"}):
            tercet.optim.Adam([a], **options).step([a.copy()])
    for _ in range(60):
        batch, inputs, outputs, height, width = map(int, rng.choice((3, 4, 5, 9, 17, 33), 5))
        stride, padding = int(rng.integers(1, 3)), int(rng.integers(1, 3))
        x = Matrix(values((batch, inputs, height, width)), device=device)
        for layer in (nn.Conv2d(inputs, outputs, 3, stride=stride, padding=padding, device=device), nn.MaxPool2d(2)):
            assert np.isfinite(layer.backward(layer.initialize(0)(x)).numpy()).all()


def work(depth):
    device = exact_device()
    pool(device, 100 if depth == "quick" else 3000)
    params = [Matrix(values(size), device=device) for size in (70_001, 3)]
    tercet.optim.Adam(params).step(params)
    print("the pool and a step passed", flush=True)
    if depth == "quick":
        return
    # These take seconds to import under a sanitizer.
    from tercet import conformance
    from tests.kernels.catalogue import WORKLOADS

    for name, workload in WORKLOADS.items():
        assert not any(np.isnan(result).any() for result in workload.run(device)), name
    odd_shapes(device)
    print("the catalogue and odd shapes passed", flush=True)
    # The suite's own guard zones would hide a stray read.
    conformance.guarded._GUARD_BYTES = 0
    results = conformance.run(device, full=depth == "full")
    failures = {str(result.case): result.failure for result in results if not result.passed}
    assert not failures, failures
    print(f"{len(results)} conformance cases passed", flush=True)


def check(name, depth):
    """What went wrong, or None."""
    build = BUILDS[name]
    if runtime_of(build) is None:
        return f"{name}: needs Linux, gcc and its {build.runtime}"
    for report, body in build.faults.items():
        done = sanitized(build, f"plant({body!r})", capture_output=True)
        if not done.returncode or report not in done.stderr:
            return f"{name}: a planted {report} was not reported (status {done.returncode})\n{done.stderr}"
        print(f"{name}: a planted {report} was reported", flush=True)
    status = sanitized(build, f"work({depth!r})").returncode
    return f"{name}: failed with status {status}" if status else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BUILDS, help="'address' includes undefined behaviour")
    parser.add_argument(
        "--depth", choices=("quick", "usual", "full"), default="usual", help="'full' runs every conformance case"
    )
    arguments = parser.parse_args()
    failures = [check(name, arguments.depth) for name in BUILDS if arguments.only in (None, name)]
    sys.exit("\n".join(filter(None, failures)) or None)


if __name__ == "__main__":
    main()
