"""The CUDA back end, through CuPy."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from math import prod
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ....kernels.dtypes import FLOATS, Array, DType
from ....kernels.kernel import ENTRY, GROUP_SIZE, Kernel, Launch
from ....kernels.layout import Layout
from ...protocol import Buffer, Command, Device, DeviceError, DeviceInfo, addresses_and_handles, out_of_memory
from ...runtime.view import layout_of
from ..cache import cache_folder
from ..compiling import BuildsAhead
from ..probe import is_exact
from . import advice, nvrtc
from .streams import StreamGuard, fork

_BLOCK = (GROUP_SIZE["gpu"],)


def devices() -> list[Callable[[], Device]]:
    """It raises only where there is no GPU or no driver. A GPU that cannot be used says so when it is opened."""
    fork.check()
    try:
        count = runtime.getDeviceCount()
    except RuntimeError as error:
        if advice.is_driver_too_old():
            return [_refuse_old_driver]
        raise DeviceError(f"CuPy finds no GPU ({error}); it needs an NVIDIA GPU and its driver") from None
    return [partial(_open, index) for index in range(count)]


def _refuse_old_driver() -> Device:
    raise advice.old_driver_error()


def _identify(index: int) -> tuple[str, int, int]:
    """A GPU's name, its compute capability (90 for 9.0) and its bytes of memory. Asking makes no context on it."""
    properties = runtime.getDeviceProperties(index)
    return properties["name"].decode(), 10 * properties["major"] + properties["minor"], properties["totalGlobalMem"]


def _open(index: int) -> Device:
    try:
        name, capability, _ = _identify(index)
    except RuntimeError as error:
        raise DeviceError(f"the driver cannot describe GPU {index} ({error})") from None
    advice.check_compiler(name, capability)
    try:
        return CudaDevice(index)
    except (RuntimeError, OSError, ImportError) as error:
        raise advice.opening_error(error, capability) from None


class _KernelCall:
    __slots__ = ("arguments", "function", "grid", "guard", "held")

    def __init__(self, guard: StreamGuard, function: Any, groups: int, table: Any, held: object) -> None:
        self.guard = guard
        self.function = function
        self.grid = (groups,)
        # CuPy checks no argument: this must be exactly one 64-bit pointer.
        self.arguments = (np.uint64(table.ptr),)
        self.held = table, held

    def enqueue(self, stream: Any) -> None:
        self.function(self.grid, _BLOCK, self.arguments, stream=stream)

    def __call__(self) -> None:
        with self.guard as stream:
            self.enqueue(stream)


class CudaDevice(Device, BuildsAhead):
    def __init__(self, index: int) -> None:
        self.index = index
        self.guard = StreamGuard(index)
        # A pool of its own: CuPy's would hand memory to other code while another stream still uses it.
        self._pool = cupy.cuda.MemoryPool()
        self._cublas_works: dict[tuple[DType, int], bool] = {}
        name, capability, memory = _identify(index)
        self._target = nvrtc.target_for(capability)
        self.info = DeviceInfo(
            f"cuda:{index}",
            f"{name}, NVRTC {nvrtc.version()}",
            memory="device",
            schedule="gpu",
            exact=False,
            max_buffer=memory,
            dialect="cuda",
        )
        self.info = replace(self.info, exact=is_exact(self))

    def allocate(self, nbytes: int) -> Buffer:
        with self.guard:
            for _ in range(2 if nbytes <= self.info.max_buffer else 0):
                try:
                    memory = self._pool.malloc(nbytes)
                    return Buffer(memory, memory.ptr)
                except MemoryError:
                    cupy.get_default_memory_pool().free_all_blocks()
        raise out_of_memory(self, nbytes)

    def write(self, buffer: Buffer, data: bytes | Array) -> None:
        with self.guard as stream:
            if isinstance(data, bytes):
                _send(buffer.address, data, stream)
            else:
                runtime.memcpyAsync(buffer.address, data.ctypes.data, len(data), runtime.memcpyHostToDevice, stream.ptr)
                # The array may be pinned, and then the copy has not even started.
                stream.synchronize()

    def read(self, buffer: Buffer, out: Array) -> None:
        with self.guard as stream:
            runtime.memcpyAsync(out.ctypes.data, buffer.address, len(out), runtime.memcpyDeviceToHost, stream.ptr)
            stream.synchronize()

    def builds(self, kernels: Sequence[Kernel]) -> list[Callable[[], object]]:
        """They reach `compile` through the disk cache."""
        sources = [kernel.source("cuda", "gpu") for kernel in kernels if cache_folder()]
        return [partial(nvrtc.cached_build, source, self._target) for source in sources]

    def compile(self, kernel: Kernel) -> Any:
        binary = nvrtc.cached_build(kernel.source("cuda", "gpu"), self._target)
        with self.guard:
            module = cupy.cuda.Module()
            module.load(binary)
            return module.get_function(ENTRY)

    def bind(self, program: Any, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        addresses, held = addresses_and_handles(buffers)
        words = launch.table(addresses, scalars)
        with self.guard as stream:
            try:
                table = self._pool.malloc(len(words))
            except MemoryError:
                raise out_of_memory(self, len(words)) from None
            _send(table.ptr, words, stream)
        return _KernelCall(self.guard, program, launch.groups, table, held)

    def batch(self, commands: Sequence[Command]) -> Command:
        """A CUDA graph for each run of kernels; CuPy cannot capture the cuBLAS calls between them."""
        parts: list[Command] = []
        for is_kernel, group in groupby(commands, lambda command: isinstance(command, _KernelCall)):
            run: list[Any] = list(group)
            parts += [self._graph(run)] if is_kernel and len(run) > 1 else run
        return parts[0] if len(parts) == 1 else super().batch(parts)

    def _graph(self, calls: Sequence[_KernelCall]) -> Command:
        with self.guard:
            recorder = cupy.cuda.Stream(non_blocking=True)
            recorder.begin_capture()
            try:
                for call in calls:
                    call.enqueue(recorder)
            finally:
                graph = [recorder.end_capture()]
                del recorder

        def run(held: object = calls) -> None:
            with self.guard as stream:
                graph[0].launch(stream)

        weakref.finalize(run, self.guard.context.drop, graph).atexit = False
        return run

    def gemm(self, out: tuple[Buffer, Layout], a: tuple[Buffer, Layout], b: tuple[Buffer, Layout]) -> Command | None:
        if not _suits_cublas(out[1], a[1], b[1]) or not self._has_cublas(out[1].dtype, min(len(out[1].shape), 3)):
            return None

        def run() -> None:
            with self.guard.for_cupy():
                self._multiply(out, a, b)

        return run

    def _multiply(self, out: tuple[Buffer, Layout], a: tuple[Buffer, Layout], b: tuple[Buffer, Layout]) -> None:
        multiply = cupy.dot if len(out[1].shape) == 2 else cupy.matmul
        multiply(self._array(*a), self._array(*b), out=self._array(*out))

    def _has_cublas(self, dtype: DType, axes: int) -> bool:
        """Try a tiny product, once. The extras bring no cuBLAS, and one that is there may not suit the GPU or dtype."""
        if (dtype, axes) not in self._cublas_works:
            layout = Layout.dense(dtype, (8,) * axes)
            out, zeros = ((self.allocate(layout.nbytes), layout) for _ in range(2))
            self.write(zeros[0], bytes(layout.nbytes))
            with self.guard.for_cupy():
                try:
                    self._multiply(out, zeros, zeros)
                    self._cublas_works[dtype, axes] = True
                except MemoryError:
                    # There may be room the next time.
                    return False
                except Exception:
                    # Each library on the way has errors of its own, and the generated kernel needs none of them.
                    self._cublas_works[dtype, axes] = False
        return self._cublas_works[dtype, axes]

    def synchronize(self) -> None:
        with self.guard as stream:
            stream.synchronize()

    def release_memory(self) -> None:
        with self.guard as stream:
            stream.synchronize()
            self._pool.free_all_blocks()

    def adopt(self, array: Any) -> tuple[Buffer, Layout, bool] | None:
        if not isinstance(array, cupy.ndarray) or array.data.device_id != self.index:
            return None
        address = array.data.ptr
        return Buffer(array, address), layout_of(array.dtype, array.shape, array.strides, address), True

    def export(self, buffer: Buffer, layout: Layout) -> Any:
        with self.guard:
            return self._array(buffer, layout)

    def _array(self, buffer: Buffer, layout: Layout) -> Any:
        low, high, strides = _in_bytes(layout)
        memory = cupy.cuda.UnownedMemory(buffer.address + low, high - low, buffer.handle, self.index)
        return cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.MemoryPointer(memory, -low), strides)


@lru_cache(maxsize=256)
def _in_bytes(layout: Layout) -> tuple[int, int, tuple[int, ...]]:
    return *layout.extent, tuple(stride * layout.dtype.itemsize for stride in layout.strides)


@lru_cache(maxsize=256)
def _suits_cublas(out: Layout, a: Layout, b: Layout) -> bool:
    """Whether CuPy passes this product straight to cuBLAS, whose sizes have 32 bits.

    To copy an operand, or for a result of one element, it compiles a kernel, which needs the CUDA toolkit's headers.
    """
    dtype = out.dtype
    if dtype not in FLOATS or a.dtype != dtype or b.dtype != dtype:
        return False
    if not out.is_dense or out.size < 2 or not all(0 < n < 2**31 for n in (*a.shape, *b.shape, prod(a.shape[:-2]))):
        return False
    is_plain = all(len(x.shape) == 2 and (x.is_dense or x.permuted((1, 0)).is_dense) for x in (a, b))
    is_batch = a.shape[:-2] == b.shape[:-2] and all(len(x.shape) > 2 and x.is_dense for x in (a, b))
    return is_plain or (is_batch and dtype.itemsize >= 4)


def _send(address: int, data: bytes, stream: Any) -> None:
    """The driver stages pageable memory before it returns, so `data` need not outlive the call."""
    source = ctypes.cast(data, ctypes.c_void_p).value  # type: ignore[arg-type]
    runtime.memcpyAsync(address, source, len(data), runtime.memcpyHostToDevice, stream.ptr)
