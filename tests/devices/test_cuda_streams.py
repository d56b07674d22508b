"""Tercet leaves the caller's GPU and stream current, and touches no GPU that the program does not use."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tercet
from tercet import Matrix
from tercet.train.mpi.collectives import MpiRanks
from tests.backends import emulated_gpu, need, open_backend
from tests.devices.test_cuda import delay
from tests.emulation import driver
from tests.kernels.catalogue import SIZE, same_bits, values

#: The smallest product that goes to cuBLAS.
LARGE = (512, 1024)


@pytest.fixture
def cupy():
    open_backend("cuda")
    return need("cupy")


@pytest.fixture
def far(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    return tercet.get_device("cuda:1")


def in_new_thread(function):
    """A new thread has no context, and what it makes current reaches no other test."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def run_child(script, **variables):
    script = f"from tests.backends import choose_cuda\nchoose_cuda()\n{script}"
    root, environment = Path(__file__).parents[2], os.environ | variables
    done = subprocess.run([sys.executable, "-c", script], cwd=root, env=environment, capture_output=True, timeout=300)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout.decode().strip()


def large_product(matrix):
    return matrix @ matrix.T


def export(matrix):
    return matrix.__dlpack__(stream=1)


def refused_export(matrix):
    with pytest.raises(ValueError, match="stream"):
        matrix.__dlpack__(stream=-2)


ONLY_GPU_1 = """
import atexit, gc, threading, types
from tests.emulation import driver

@atexit.register
def report():
    # As the pool does when Python frees it.
    driver.gpu()
    print([gpu.index for gpu in driver.GPUS if gpu.has_context])

import tercet

def work():
    x = tercet.Matrix([[1.0, 2.0]], "float32", "cuda:1")
    tercet.optim.Adam([x]).step([x.copy()])
    replay = tercet.jit(lambda: (x + 1).sum() * x)
    replay()
    del replay
    gc.collect()
    for shared in (x, x[:0]):
        offered = types.SimpleNamespace(__cuda_array_interface__=shared.__cuda_array_interface__ | {"stream": 1})
        assert tercet.asmatrix(offered).device is x.device
    x.__dlpack__(stream=2)
    x.native()
    x.device.release_memory()

def multiply():
    x = tercet.Matrix.zeros((512, 1024), "float32", "cuda:1")
    assert not (x @ x.T).numpy().any()

work()
for target in (work, multiply):
    thread = threading.Thread(target=target)
    thread.start()
    thread.join()
"""


def test_a_program_on_gpu_1_makes_no_context_on_gpu_0():
    emulated_gpu()
    assert run_child(ONLY_GPU_1) == "[1]"


@pytest.mark.parametrize("action", [Matrix.copy, large_product, export])
@pytest.mark.parametrize(("current", "used"), [(0, 1), (1, 0)])
def test_the_gpu_that_the_program_uses_stays_current(cupy, far, action, current, used):
    def work():
        cupy.cuda.Device(current).use()
        action(Matrix.zeros(LARGE, "float32", f"cuda:{used}"))
        return cupy.empty(1).device.id

    assert in_new_thread(work) == current


def test_a_thread_that_turns_to_cupy_later_starts_on_gpu_0(cupy, far):
    def work():
        Matrix.zeros(3, device=far).numpy()
        return cupy.empty(1).device.id

    assert in_new_thread(work) == 0


def test_after_cublas_a_threads_context_is_that_of_its_current_gpu(cupy, far):
    """CuPy makes sure of that only once for each thread and GPU, and launches its own kernels on trust."""

    def work():
        large_product(Matrix.zeros(LARGE, "float32", far))
        context = cupy.cuda.driver.ctxGetCurrent()
        cupy.cuda.Device().use()
        return context == cupy.cuda.driver.ctxGetCurrent()

    assert in_new_thread(work)


def test_gpu_aware_mpi_is_called_with_the_arrays_gpu_current_and_free_for_other_threads(cupy, far):
    seen, matrix = [], Matrix.zeros(6, "float32", far)

    def collective(*_):
        seen.append(cupy.cuda.Device().id)
        others.submit(matrix.numpy).result(timeout=60)

    ranks = MpiRanks.__new__(MpiRanks)
    mpi = SimpleNamespace(buffer=SimpleNamespace(fromaddress=lambda *_: None), FLOAT=0, BYTE=0, IN_PLACE=0)
    data = SimpleNamespace(**dict.fromkeys(["Allreduce", "Reduce_scatter_block", "Allgather", "Bcast"], collective))
    vars(ranks).update(rank=0, size=2, _is_gpu_aware=True, _mpi=mpi, _data=data)
    with ThreadPoolExecutor(1) as others, cupy.cuda.Device(0):
        for transfer in (
            ranks.all_reduce,
            ranks.reduce_scatter,
            ranks.all_gather,
            lambda view: ranks.broadcast([view]),
        ):
            transfer(matrix._view)
        assert (seen, cupy.cuda.Device().id) == ([1] * 4, 0)


def test_an_array_interfaces_default_stream_is_that_of_the_arrays_gpu(cupy, far):
    emulated_gpu()
    with cupy.cuda.Device(1):
        source, array = cupy.asarray(start := values(SIZE, "float32")), cupy.zeros(SIZE, "float32")
        side = cupy.cuda.Stream(non_blocking=True)
        with side:
            far.synchronize()
        array[...] = source
        offered = SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
    with cupy.cuda.Device(0):
        matrix = tercet.asmatrix(offered)
    with cupy.cuda.Device(1), side:
        assert same_bits([matrix.numpy()], [start])


def test_an_array_interface_with_a_host_address_is_refused():
    emulated_gpu()
    host = np.zeros(3, np.float32)
    with pytest.raises(ValueError, match="no GPU knows"):
        tercet.asmatrix(SimpleNamespace(__cuda_array_interface__=host.__array_interface__))


@pytest.mark.parametrize("action", [large_product, export, refused_export])
@pytest.mark.parametrize("kind", ["non_blocking", "ptds"])
def test_a_stream_chosen_with_use_stays_current(cupy, action, kind):
    def work():
        stream = cupy.cuda.Stream(**{kind: True}).use()
        action(Matrix.zeros(LARGE, "float32", "cuda"))
        return cupy.cuda.get_current_stream() is stream

    assert in_new_thread(work)


@pytest.mark.parametrize("action", [large_product, export])
def test_use_inside_a_with_lasts_until_the_with_ends(cupy, action):
    with cupy.cuda.Stream():
        inner = cupy.cuda.Stream().use()
        action(Matrix.zeros(LARGE, "float32", "cuda"))
        assert cupy.cuda.get_current_stream() is inner
    assert cupy.cuda.get_current_stream() == cupy.cuda.Stream.null


@pytest.mark.parametrize("default", ["null", "ptds"])
def test_a_product_follows_pytorchs_stream_and_leaves_cupys_default_one_current(cupy, monkeypatch, default):
    gpu, start = emulated_gpu(), np.sign(values(LARGE, "float32"))
    source, array, side = cupy.asarray(start), cupy.zeros(LARGE, "float32"), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    monkeypatch.setattr(gpu.guard, "other_stream", lambda: side.ptr)

    def work():
        with side:
            array[...] = source
        stream = getattr(cupy.cuda.Stream, default).use()
        result = large_product(tercet.asmatrix(array))
        assert cupy.cuda.get_current_stream() is stream
        return result.numpy()

    try:
        assert same_bits([in_new_thread(work)], [start @ start.T])
    finally:
        # The device must not be left waiting for a stream that is gone.
        monkeypatch.undo()
        gpu.synchronize()


@pytest.mark.parametrize("kind", ["ptds", "non_blocking"])
def test_work_on_a_per_thread_stream_is_waited_for_by_other_threads(cupy, kind):
    source = Matrix(start := values(SIZE, "float32"), device="cuda")

    def write():
        delay(cupy.cuda.Stream.ptds.use())
        return source.copy()

    def read():
        cupy.cuda.Stream(**{kind: True}).use()
        return result.numpy()

    result = in_new_thread(write)
    assert same_bits([in_new_thread(read)], [start])


PER_THREAD_BY_DEFAULT = """
import cupy, tercet
from concurrent.futures import ThreadPoolExecutor

x = tercet.Matrix.ones((512, 1024), "float32", "cuda")
stream = cupy.cuda.Stream().use()
x @ x.T
assert cupy.cuda.get_current_stream() is stream
with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
    result = first.submit(lambda: x @ x.T).result()
    print(second.submit(result.numpy).result().min(), first.submit(cupy.cuda.get_current_stream).result().ptr)
"""


def test_cupys_switch_for_per_thread_default_streams(cupy):
    assert run_child(PER_THREAD_BY_DEFAULT, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1") == f"1024.0 {driver.PER_THREAD}"
