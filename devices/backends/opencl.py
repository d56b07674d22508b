"""The OpenCL back end, through PyOpenCL."""

from __future__ import annotations

import atexit
import ctypes
import os
import re
import struct
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from ...kernels.codegen.joining import joined
from ...kernels.dtypes import Array
from ...kernels.kernel import BUFFER_SHIFT, ENTRY, GROUP_SIZE, MAX_ARRAYS, Kernel, Launch, Schedule
from ...kernels.layout import Layout
from ..protocol import Buffer, Command, Device, DeviceError, DeviceInfo, compile_error, out_of_memory
from ..runtime.view import layout_of
from . import progress
from .compiling import BuildsAhead
from .forks import ForkGuard
from .probe import is_exact

_POOL_BYTES = 1 << 28
_LLVMPIPE_DEPTH = 4096
_POCL = "Portable Computing Language"
_EXACT_FLAGS = cl.device_fp_config.DENORM | cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
_OUT_OF_MEMORY = ("MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES", "OUT_OF_HOST_MEMORY", "INVALID_BUFFER_SIZE")

_fork = ForkGuard("OpenCL")
_by_queue: weakref.WeakValueDictionary[int, OpenCLDevice] = weakref.WeakValueDictionary()
# Devices for users' queues would otherwise be rebuilt, kernels and all, between one call and the next.
_recent: deque[OpenCLDevice] = deque(maxlen=8)
_opening = threading.Lock()

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _uses_driver(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Refuses a call that would hang after a fork, and turns PyOpenCL's errors into those of every other device."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        _fork.check()
        try:
            return function(*arguments, **options)
        except cl.Error as error:
            # A driver may put off an allocation until the memory is used.
            kind = MemoryError if isinstance(error, cl.MemoryError) else DeviceError
            raise kind(f"the OpenCL driver failed: {str(error).strip().splitlines()[0]}") from None

    return call


@_uses_driver
def _hardware() -> list[Any]:
    """GPUs first, and among equals those that can be exact."""
    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            found += [device for device in platform.get_devices() if device.available and device.compiler_available]
        except cl.Error:
            continue
    return sorted(found, key=lambda d: (not _is_gpu(d), not _may_be_exact(d)))


def _is_gpu(hardware: Any) -> bool:
    return bool(hardware.type & cl.device_type.GPU)


def _may_be_exact(hardware: Any) -> bool:
    """Whether it keeps subnormals, and rounds divide and square root correctly. The probe has the last word."""
    flags = hardware.single_fp_config
    # Intel's runtime for processors does not claim the rounding, but uses their own instructions, which have it.
    if hardware.type & cl.device_type.CPU and hardware.platform.name.startswith("Intel"):
        flags |= cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return bool(flags & _EXACT_FLAGS == _EXACT_FLAGS)


def devices() -> list[Callable[[], Device]]:
    found = _hardware()
    if not found:
        raise DeviceError(
            "no OpenCL driver offers a device; install your GPU's driver, or PoCL for the CPU "
            "(pocl-opencl-icd on Debian, or pip install 'pyopencl[pocl]')"
        )
    return [partial(_open, hardware, f"opencl:{index}") for index, hardware in enumerate(found)]


def gpu_count() -> int:
    return sum(map(_is_gpu, _hardware()))


@_uses_driver
def _open(hardware: Any, name: str) -> Device:
    # Intel's runtime invalidates a context when its last holder lets go, and does not count a queue as one.
    context = cl.Context([hardware])
    try:
        return OpenCLDevice(cl.CommandQueue(context), name)
    except OSError as error:
        raise DeviceError(f"PyOpenCL cannot use its cache ({error}); set PYOPENCL_NO_CACHE=1") from None


@_uses_driver
def owner_of(array: Any) -> Device:
    """The device that works in a PyOpenCL array's own context and queue."""
    queue = array.queue
    if queue is None:
        raise ValueError("got a PyOpenCL array with no queue, expected one with a queue; use array.with_queue(queue)")
    with _opening:
        device = _by_queue.get(queue.int_ptr)
        if device is None:
            _recent.append(device := OpenCLDevice(queue, f"opencl (queue {queue.int_ptr:#x})"))
    return device


def _check_version(hardware: Any) -> None:
    if re.match(r"OpenCL C 1\.[01]\b", version := hardware.opencl_c_version):
        raise DeviceError(f"the driver of {hardware.name.strip()} has {version.strip()}, expected 1.2 or later")


def _schedule_for(hardware: Any) -> Schedule:
    # Mesa's llvmpipe is a GPU in software: its SIMD runs across work-items.
    is_wide = _is_gpu(hardware) or not hardware.type & cl.device_type.CPU or "llvmpipe" in hardware.name
    return "gpu" if is_wide and hardware.max_work_group_size >= GROUP_SIZE["gpu"] else "cpu"


class _Program(NamedTuple):
    #: Kept, because Intel's runtime invalidates a program at its last release, even while its kernels live.
    built: Any
    kernel: Any
    entry: str
    #: Not empty while its first run is to be waited for, with progress shown. Some drivers finish compiling only then.
    is_new: list[bool]


class _KernelCalls:
    """A kernel object holds its arguments. A first run borrows the shared one; later runs have their own, ready set."""

    def __init__(
        self, queue: Any, lock: Any, program: _Program, group: int, calls: list[tuple[int, Any]], held: object
    ) -> None:
        self._queue = queue
        self._lock = lock
        self._program = program
        self._group = (group,)
        self._calls = calls
        self._held = held
        self._has_run = False
        self._own: list[Any] = []

    @_uses_driver
    def __call__(self) -> None:
        with self._lock:
            if self._has_run and not self._own:
                self._own = [
                    _with(cl.Kernel(self._program.built, self._program.entry), arguments)
                    for _, arguments in self._calls
                ]
            self._has_run = True
            for number, (items, arguments) in enumerate(self._calls):
                kernel = self._own[number] if self._own else _with(self._program.kernel, arguments)
                cl.enqueue_nd_range_kernel(self._queue, kernel, (items,), self._group)
        self._queue.flush()
        if self._program.is_new:
            self._program.is_new.clear()
            with progress.compiling():
                self._queue.finish()


def _with(kernel: Any, arguments: Sequence[Any]) -> Any:
    for position, argument in enumerate(arguments):
        kernel.set_arg(position, argument)
    return kernel


class OpenCLDevice(Device, BuildsAhead):
    @_uses_driver
    def __init__(self, queue: Any, name: str, schedule: Schedule | None = None) -> None:
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ValueError("got an out-of-order OpenCL queue, expected an in-order one, which is the default")
        hardware = queue.device
        _check_version(hardware)
        #: The `pyopencl.CommandQueue` on which all of this device's work is queued.
        self.queue = queue
        self._context = queue.context
        self._allocator = pyopencl.tools.ImmediateAllocator(queue)
        self._pool = pyopencl.tools.MemoryPool(self._allocator)
        # Dropping the event of a write waits for it, so a few are kept.
        self._writes: deque[Any] = deque(maxlen=64)
        self._lock = threading.Lock()
        #: For sources that have been built together, the program and each one's entry point in it.
        self._joined: dict[str, tuple[Any, str]] = {}
        self._options = ["-cl-std=CL1.2", "-w"]
        if hardware.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self.info = DeviceInfo(
            name,
            f"{hardware.name.strip()}, {hardware.platform.name.strip()}",
            memory="opaque",
            schedule=schedule or _schedule_for(hardware),
            exact=False,
            float64="cl_khr_fp64" in hardware.extensions.split(),
            max_buffer=hardware.max_mem_alloc_size,
            dialect="opencl",
        )
        self._unused = self._allocator(16)
        # The probe runs whatever the flags say, so that a driver which cannot run kernels is never chosen.
        self.info = replace(self.info, exact=is_exact(self) and _may_be_exact(hardware))
        _by_queue[queue.int_ptr] = self

    @_uses_driver
    def allocate(self, nbytes: int) -> Buffer:
        if self._pool.managed_bytes - self._pool.active_bytes > 2 * _POOL_BYTES:
            self._pool.free_held()
        # The pool rounds sizes up, which a large buffer cannot afford.
        allocator = self._pool if nbytes <= min(_POOL_BYTES, self.info.max_buffer // 2) else self._allocator
        return Buffer(self._obtain(allocator, max(nbytes, 1)), 0)

    def _obtain(self, allocator: Callable[[int], Any], nbytes: int) -> Any:
        for _ in range(2 if nbytes <= self.info.max_buffer else 0):
            try:
                return allocator(nbytes)
            except cl.Error as error:
                if not any(status in str(error) for status in _OUT_OF_MEMORY):
                    raise
                self.synchronize()
                self.release_memory()
        raise out_of_memory(self, nbytes)

    @_uses_driver
    def write(self, buffer: Buffer, data: bytes | Array) -> None:
        is_immutable = isinstance(data, bytes)
        event = cl.enqueue_copy(
            self.queue, buffer.handle, data, dst_offset=buffer.address, is_blocking=not is_immutable
        )
        if is_immutable:
            self._writes.append(event)

    @_uses_driver
    def read(self, buffer: Buffer, out: Array) -> None:
        cl.enqueue_copy(self.queue, out, buffer.handle, src_offset=buffer.address)

    def builds(self, kernels: Sequence[Kernel]) -> list[Callable[[], object]]:
        """PoCL parses its own headers for every program, which takes longer than most kernels do."""
        if len(kernels) < 2 or self.queue.device.platform.name != _POCL:
            return []
        return [partial(self._build_together, [kernel.source("opencl", self.info.schedule) for kernel in kernels])]

    @_uses_driver
    def _build_together(self, sources: Sequence[str]) -> None:
        named = {f"_{number}": source for number, source in enumerate(sources)}
        built = self._build(joined(named))
        self._joined = {source: (built, ENTRY + suffix) for suffix, source in named.items()}

    @_uses_driver
    def compile(self, kernel: Kernel) -> _Program:
        source = kernel.source("opencl", self.info.schedule)
        try:
            built, name = self._joined.get(source) or (self._build(source), ENTRY)
        except cl.Error as error:
            raise compile_error(self.info.name, str(error), source) from None
        entry, size = cl.Kernel(built, name), GROUP_SIZE[self.info.schedule]
        # A kernel that needs many registers can have a lower limit than its device. Mesa 22 answers with its SIMD
        # width instead and runs whole groups all the same, so there it is left to the launch to fail.
        limit = entry.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.queue.device)
        if limit < size and "rusticl" not in self.info.description:
            raise DeviceError(
                f"device {self} ({self.info.description}) runs this kernel in groups of at most {limit} work-items, "
                f"and Tercet needs {size}; use another device"
            )
        return _Program(built, entry, name, [True] * (self.info.name.startswith("opencl:") and progress.is_shown()))

    def _build(self, source: str) -> Any:
        with warnings.catch_warnings(), progress.compiling():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            try:
                return cl.Program(self._context, source).build(self._options, [self.queue.device])
            except KeyError:
                # PyOpenCL 2026.1 raises this when its cache cannot be written, or holds another processor's binary.
                return cl.Program(self._context, source).build(self._options, [self.queue.device], cache_dir=False)

    @_uses_driver
    def bind(self, program: _Program, launch: Launch, buffers: Sequence[Buffer], scalars: bytes) -> Command:
        if launch.depth > _LLVMPIPE_DEPTH and "llvmpipe" in self.info.description:
            raise DeviceError(
                f"a product this large sums {launch.depth:,} terms in one loop, and llvmpipe silently cuts long loops "
                f"short, so device {self} allows {_LLVMPIPE_DEPTH:,}; use another device"
            )
        addresses: list[int] = []
        runs = list(_share_arguments(launch, buffers, addresses))
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        words = launch.table(addresses, scalars)
        table = self._obtain(partial(cl.Buffer, self._context, flags, hostbuf=words), len(words))
        size = GROUP_SIZE[self.info.schedule]
        ends = [first for first, _ in runs[1:]] + [launch.groups]
        calls = [
            (
                (end - first) * size,
                (table, struct.pack("q", first), *handles, *[self._unused] * (MAX_ARRAYS - len(handles))),
            )
            for (first, handles), end in zip(runs, ends)
        ]

        return _KernelCalls(self.queue, self._lock, program, size, calls, tuple(buffers))

    @_uses_driver
    def synchronize(self) -> None:
        self.queue.finish()
        self._writes.clear()

    @_uses_driver
    def release_memory(self) -> None:
        self._pool.free_held()

    def adopt(self, array: Any) -> tuple[Buffer, Layout, bool] | None:
        if not isinstance(array, cl.array.Array) or array.queue != self.queue:
            return None
        return self._adopt(array)

    @_uses_driver
    def _adopt(self, array: Any) -> tuple[Buffer, Layout, bool]:
        layout = layout_of(array.dtype, array.shape, array.strides, array.offset)
        memory, offset = array.base_data, array.offset
        if memory is None:
            return Buffer(self._unused, 0), layout, True
        if not isinstance(memory, cl.MemoryObjectHolder):
            raise TypeError("got a PyOpenCL array in shared virtual memory, expected one in a buffer")
        # Work on the array may still be pending on another queue.
        if pending := [event for event in array.events if event.command_queue != self.queue]:
            cl.enqueue_barrier(self.queue, wait_for=pending)
        writeable = not memory.flags & cl.mem_flags.READ_ONLY
        # Using a sub-buffer beside its parent is undefined, so the parent is used.
        if (parent := memory.associated_memobject) is not None:
            memory, offset = parent, offset + memory.offset
        return Buffer(memory, offset), layout, writeable

    def export(self, buffer: Buffer, layout: Layout) -> Any:
        strides = tuple(stride * layout.dtype.itemsize for stride in layout.strides)
        return cl.array.Array(
            self.queue, layout.shape, np.dtype(layout.dtype), data=buffer.handle, offset=buffer.address, strides=strides
        )


def _share_arguments(
    launch: Launch, buffers: Sequence[Buffer], addresses: list[int]
) -> Iterator[tuple[int, list[Any]]]:
    """Split the jobs into runs whose memory fits the kernel's buffer arguments, and append their addresses.

    Gives each run's first group and its handles.
    """
    numbers: dict[Any, int] = {}
    first = 0
    for job, first_group in enumerate(launch.first_groups):
        own = buffers[job * launch.arrays : (job + 1) * launch.arrays]
        if len(numbers) + len({handle for handle, _ in own if handle not in numbers}) > MAX_ARRAYS:
            yield first, list(numbers)
            numbers, first = {}, first_group
        addresses += [(numbers.setdefault(handle, len(numbers)) << BUFFER_SHIFT) + offset for handle, offset in own]
    yield first, list(numbers)


def _abandon() -> None:
    """In a forked child, freeing an event would wait for a driver thread that is not there."""
    for device in list(_by_queue.values()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon)


@atexit.register
def _finish() -> None:
    """Some drivers crash if they are unloaded while they still compile or run."""
    if _fork.is_broken:
        return
    # Python ends a daemon thread by unwinding its stack, and inside PyOpenCL that aborts the process.
    _fork.close_to_other_threads()
    while _is_in_use_elsewhere():
        time.sleep(0.001)
    for device in list(_by_queue.values()):
        with suppress(DeviceError, MemoryError):
            device.synchronize()


def _is_in_use_elsewhere() -> bool:
    stacks = (
        traceback.walk_stack(top) for thread, top in sys._current_frames().items() if thread != threading.get_ident()
    )
    return any(frame.f_globals is globals() for stack in stacks for frame, _ in stack)
