"""The CUDA back end, through CuPy."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ..kernels.dtypes import FLOATS, Array, DType
from ..kernels.kernel import ENTRY, GROUP_SIZE, Kernel, Launch
from ..kernels.layout import Layout
from . import nvrtc
from .forks import ForkGuard
from .probe import is_exact
from .protocol import Buffer, Command, Device, DeviceError, DeviceInfo, addresses_and_handles, out_of_memory
from .registry import open_device
from .strides import layout_of
from .view import View

_BLOCK = (GROUP_SIZE["gpu"],)
_fork = ForkGuard("CUDA")


def devices() -> list[Callable[[], Device]]:
    _fork.check()
    try:
        count = runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(f"CuPy finds no GPU ({error}); it needs an NVIDIA GPU and its driver") from None
    return [partial(_open, index) for index in range(count)]


def _open(index: int) -> Device:
    try:
        return CudaDevice(index)
    except (RuntimeError, OSError, ImportError) as error:
        raise DeviceError(
            f"the GPU cannot run a kernel ({error}); Tercet's 'cuda12' or 'cuda13' extra, "
            f"whichever matches the driver, installs CuPy and NVRTC"
        ) from None


class _ForeignStream:
    """Another library's stream, as `Stream.from_external` takes it."""

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


class _Turn:
    """Entered around all work on one GPU. It makes the GPU current, and gives the stream to use.

    That is CuPy's current stream or, while that is the default one, PyTorch's. When it differs from the last one
    used it first waits for that, so that Tercet's own memory is always used in order.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._lock = threading.RLock()
        self._callers: list[int] = []
        self._last: Any = None
        #: Gives PyTorch's current stream, once one of its tensors has been seen.
        self.other_stream: Callable[[], int] | None = None

    def __enter__(self) -> Any:
        _fork.check()
        self._lock.acquire()
        self._callers.append(self._index)
        try:
            self._callers[-1] = runtime.getDevice()
            if self._callers[-1] != self._index:
                runtime.setDevice(self._index)
            stream, last = cupy.cuda.get_current_stream(), self._last
            if not stream.ptr and self.other_stream is not None and (pointer := self.other_stream()):
                is_known = last is not None and last.ptr == pointer
                stream = last if is_known else cupy.cuda.Stream.from_external(_ForeignStream(pointer))
            if stream.ptr and stream.is_capturing():
                raise DeviceError("the current CUDA stream is being captured into a graph, which Tercet cannot join")
            if last is not None and last.ptr != stream.ptr:
                stream.wait_event(last.record())
            self._last = stream
        except BaseException:
            self.__exit__()
            raise
        return stream

    def __exit__(self, *_: object) -> None:
        try:
            if (caller := self._callers.pop()) != self._index:
                runtime.setDevice(caller)
        finally:
            self._lock.release()


class _KernelCall:
    __slots__ = ("arguments", "function", "grid", "held", "turn")

    def __init__(self, turn: _Turn, function: Any, groups: int, table: Any, held: object) -> None:
        self.turn = turn
        self.function = function
        self.grid = (groups,)
        # CuPy checks no argument: this must be exactly one 64-bit pointer.
        self.arguments = (np.uint64(table.ptr),)
        self.held = table, held

    def enqueue(self, stream: Any) -> None:
        self.function(self.grid, _BLOCK, self.arguments, stream=stream)

    def __call__(self) -> None:
        with self.turn as stream:
            self.enqueue(stream)


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self.turn = _Turn(index)
        # A pool of its own: CuPy's would hand memory to other code while another stream still uses it.
        self._pool = cupy.cuda.MemoryPool()
        with self.turn:
            properties = runtime.getDeviceProperties(index)
        self._target = nvrtc.target_for(10 * properties["major"] + properties["minor"])
        description = f"{properties['name'].decode()}, NVRTC {nvrtc.version()}"
        memory = properties["totalGlobalMem"]
        self.info = DeviceInfo(
            f"cuda:{index}",
            description,
            memory="device",
            schedule="gpu",
            exact=False,
            max_buffer=memory,
            dialect="cuda",
        )
        self.info = replace(self.info, exact=is_exact(self))

    def allocate(self, nbytes: int) -> Buffer:
        with self.turn:
            for _ in range(2 if nbytes <= self.info.max_buffer else 0):
                try:
                    memory = self._pool.malloc(nbytes)
                    return Buffer(memory, memory.ptr)
                except MemoryError:
                    cupy.get_default_memory_pool().free_all_blocks()
        raise out_of_memory(self, nbytes)

    def write(self, buffer: Buffer, data: bytes | Array) -> None:
        with self.turn as stream:
            if isinstance(data, bytes):
                _send(buffer.address, data, stream)
            else:
                runtime.memcpyAsync(buffer.address, data.ctypes.data, len(data), runtime.memcpyHostToDevice, stream.ptr)
                # The array may be pinned, and then the copy has not even started.
                stream.synchronize()

    def read(self, buffer: Buffer, out: Array) -> None:
        with self.turn as stream:
            runtime.memcpyAsync(out.ctypes.data, buffer.address, len(out), runtime.memcpyDeviceToHost, stream.ptr)
            stream.synchronize()

    def compile(self, kernel: Kernel) -> Any:
        binary = nvrtc.cached_build(kernel.source("cuda", "gpu"), self._target)
        with self.turn:
            module = cupy.cuda.Module()
            module.load(binary)
            return module.get_function(ENTRY)

    def bind(self, program: Any, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        addresses, held = addresses_and_handles(buffers)
        words = launch.table(addresses, scalars)
        with self.turn as stream:
            try:
                table = self._pool.malloc(len(words))
            except MemoryError:
                raise out_of_memory(self, len(words)) from None
            _send(table.ptr, words, stream)
        return _KernelCall(self.turn, program, launch.groups, table, held)

    def batch(self, commands: Sequence[Command]) -> Command:
        """A CUDA graph for each run of kernels; CuPy cannot capture the cuBLAS calls between them."""
        parts: list[Command] = []
        for is_kernel, group in groupby(commands, lambda command: isinstance(command, _KernelCall)):
            run: list[Any] = list(group)
            parts += [self._graph(run)] if is_kernel and len(run) > 1 else run
        return parts[0] if len(parts) == 1 else super().batch(parts)

    def _graph(self, calls: Sequence[_KernelCall]) -> Command:
        with self.turn:
            recorder = cupy.cuda.Stream(non_blocking=True)
            recorder.begin_capture()
            try:
                for call in calls:
                    call.enqueue(recorder)
            finally:
                graph = recorder.end_capture()

        def run(held: object = calls) -> None:
            with self.turn as stream:
                graph.launch(stream)

        return run

    def gemm(self, out: tuple[Buffer, Layout], a: tuple[Buffer, Layout], b: tuple[Buffer, Layout]) -> Command | None:
        if not _suits_cublas(out[1].dtype, a[1], b[1]):
            return None

        def run() -> None:
            with self.turn as stream, stream:
                multiply = cupy.dot if len(out[1].shape) == 2 else cupy.matmul
                multiply(self._array(*a), self._array(*b), out=self._array(*out))

        return run

    def synchronize(self) -> None:
        with self.turn as stream:
            stream.synchronize()

    def release_memory(self) -> None:
        with self.turn as stream:
            stream.synchronize()
            self._pool.free_all_blocks()

    def adopt(self, array: Any) -> tuple[Buffer, Layout, bool] | None:
        if not isinstance(array, cupy.ndarray) or array.data.device_id != self.index:
            return None
        address = array.data.ptr
        return Buffer(array, address), layout_of(array.dtype, array.shape, array.strides, address), True

    def export(self, buffer: Buffer, layout: Layout) -> Any:
        with self.turn:
            return self._array(buffer, layout)

    def _array(self, buffer: Buffer, layout: Layout) -> Any:
        low, high, strides = _in_bytes(layout)
        memory = cupy.cuda.UnownedMemory(buffer.address + low, high - low, buffer.handle, self.index)
        return cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.MemoryPointer(memory, -low), strides)


@lru_cache(maxsize=256)
def _in_bytes(layout: Layout) -> tuple[int, int, tuple[int, ...]]:
    return *layout.extent, tuple(stride * layout.dtype.itemsize for stride in layout.strides)


@lru_cache(maxsize=256)
def _suits_cublas(dtype: DType, a: Layout, b: Layout) -> bool:
    """Whether CuPy passes these operands on without copying one."""
    if dtype not in FLOATS or a.dtype != dtype or b.dtype != dtype:
        return False
    is_plain = all(len(x.shape) == 2 and (x.is_dense or x.permuted((1, 0)).is_dense) for x in (a, b))
    is_batch = a.shape[:-2] == b.shape[:-2] and all(len(x.shape) > 2 and x.is_dense for x in (a, b))
    return is_plain or (is_batch and dtype.itemsize >= 4)


def adopt_interface(array: Any) -> View:
    """The memory of an object that offers only `__cuda_array_interface__`."""
    _fork.check()
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("got a masked array, whose mask would be ignored; expected a plain one")
    address, is_read_only = interface["data"]
    layout = layout_of(np.dtype(interface["typestr"]), interface["shape"], interface.get("strides"), address)
    device = open_device("cuda", runtime.pointerGetAttributes(address).device if address else runtime.getDevice())
    if interface.get("stream") is not None:
        runtime.streamSynchronize(interface["stream"])
    return View(device, Buffer(array, address), layout, not is_read_only)


def _send(address: int, data: bytes, stream: Any) -> None:
    """The driver stages pageable memory before it returns, so `data` need not outlive the call."""
    source = ctypes.cast(data, ctypes.c_void_p).value  # type: ignore[arg-type]
    runtime.memcpyAsync(address, source, len(data), runtime.memcpyHostToDevice, stream.ptr)
