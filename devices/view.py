"""A strided array on a device, and running map kernels over such arrays."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..kernels import basic
from ..kernels.dtypes import FLOAT32, FLOAT64, Array
from ..kernels.evaluate import host_array
from ..kernels.kernel import Kernel, Launch
from ..kernels.layout import Layout
from ..kernels.map import Map, Operands
from . import recording
from .host import HostDevice
from .protocol import Buffer, Command, Device, out_of_memory

_ARENA_ALIGNMENT = 64
_REMEMBERED_COMMANDS = 16
_C_FLOATS: dict[Any, Any] = {FLOAT32: ctypes.c_float, FLOAT64: ctypes.c_double}
_new = tuple.__new__


class View(NamedTuple):
    device: Device
    #: The place of the element whose indices are all zero.
    buffer: Buffer
    layout: Layout
    writeable: bool = True

    def reshaped(self, layout: Layout, offset: int = 0) -> View:
        """Another view of the same memory, which starts `offset` bytes further on."""
        return View(self.device, self.buffer.at(offset) if offset else self.buffer, layout, self.writeable)


def program(device: Device, kernel: Kernel) -> Any:
    """The kernel compiled for the device, once."""
    programs = kernel._programs
    try:
        return programs[device.info]
    except KeyError:
        if kernel.needs_float64 and not device.info.float64:
            raise no_float64(device) from None
        return programs.setdefault(device.info, device.compile(kernel))


class Call:
    """A launch that runs again and again. Loops tend to use the same addresses, so it remembers its commands.

    Those hold no handles, so that memory can still be freed; as ever, the device frees it only after queued work.
    """

    __slots__ = ("_device", "_is_flat", "_launch", "_program", "commands")

    def __init__(self, device: Device, kernel: Kernel, launch: Launch) -> None:
        self._device = device
        self._program = program(device, kernel)
        self._launch = launch
        self._is_flat = device.info.memory != "opaque"
        #: By the addresses followed by the scalars.
        self.commands: dict[tuple[Any, ...], Command] = {}

    def run(self, buffers: Sequence[Buffer], scalars: bytes = b"") -> None:
        if not self._is_flat or recording.current.commands is not None:
            recording.submit(self._device, self._device.bind(self._program, self._launch, buffers, scalars))
            return
        key = (*[buffer[1] for buffer in buffers], scalars)
        command = self.commands.get(key)
        if command is None:
            if len(self.commands) >= _REMEMBERED_COMMANDS:
                self.commands.clear()
            bare = [_new(Buffer, (None, buffer[1])) for buffer in buffers]
            command = self.commands[key] = self._device.bind(self._program, self._launch, bare, scalars)
        command()


def no_float64(device: Device, argument: str = "this operation") -> TypeError:
    return TypeError(
        f"{argument} needs float64, which device {device} ({device.info.description}) does not have; "
        f"use float32, or another device"
    )


def allocate(device: Device, layout: Layout) -> View:
    """Uninitialised memory for a layout without gaps."""
    nbytes = layout.nbytes
    if nbytes > device.info.max_buffer:
        raise out_of_memory(device, nbytes)
    return View(device, device.allocate(nbytes or 1), layout)


def allocate_arena(device: Device, layouts: Sequence[Layout]) -> list[View]:
    """Zeroed views that share as few buffers as the device's limit allows."""
    runs: list[list[tuple[Layout, int]]] = [[]]
    end = 0
    for layout in layouts:
        start = -(-end // _ARENA_ALIGNMENT) * _ARENA_ALIGNMENT
        if runs[-1] and start + layout.nbytes > device.info.max_buffer - 8:
            runs.append([])
            start = 0
        runs[-1].append((layout, start))
        end = start + layout.nbytes
    views = []
    for run in filter(None, runs):
        words = -(-(run[-1][1] + run[-1][0].nbytes) // 8)
        arena = allocate(device, Layout.dense(np.dtype(np.uint64), (words,)))
        fill(arena, 0)
        views += [arena.reshaped(layout, start) for layout, start in run]
    return views


def bind_map(definition: Map, arrays: Sequence[View], scalars: Sequence[Any] = ()) -> Command | None:
    """A command for one map over arrays given in the order of its slots, or None if they are empty."""
    device = arrays[0].device
    for kernel, launch, _ in definition.plan([Operands([arrays[s.index].layout for s in definition.streams])]):
        return device.bind(program(device, kernel), launch, [a.buffer for a in arrays], definition.pack(scalars))
    return None


def run_map(definition: Map, arrays: Sequence[View], scalars: Sequence[Any] = ()) -> None:
    if command := bind_map(definition, arrays, scalars):
        recording.submit(arrays[0].device, command)


def fill(target: View, bits: int) -> None:
    run_map(basic.fill(target.layout.dtype.itemsize), [target], [bits])


def copy(target: View, source: View) -> None:
    """Copy and convert between views of one shape on one device that do not overlap."""
    run_map(basic.copy(target.layout.dtype, source.layout.dtype), [target, source])


def dense_copy(source: View, dtype: np.dtype[Any] | None = None) -> View:
    target = allocate(source.device, Layout.dense(source.layout.dtype if dtype is None else dtype, source.layout.shape))
    copy(target, source)
    return target


def as_host_array(view: View) -> Array:
    """A NumPy array that shares a view of host memory."""
    recording.forbid("sharing memory with NumPy")
    view.device.synchronize()
    array = host_array(view.buffer.address, view.layout, view.buffer.handle)
    array.flags.writeable = view.writeable
    return array


def writer(device: Device, buffer: Buffer, nbytes: int) -> Callable[[bytes], object]:
    """`device.write` for one place that is filled again and again. The caller keeps the buffer."""
    if device.info.memory == "host" and type(device).write is HostDevice.write:
        memory = memoryview((ctypes.c_char * nbytes).from_address(buffer.address)).cast("B")
        return partial(memory.__setitem__, slice(None))
    return partial(device.write, buffer)


def download(view: View) -> Array:
    recording.forbid("reading to the host")
    out = np.empty(view.layout.shape, view.layout.dtype)
    if out.size > 1 and view.device.info.memory == "host":
        out[...] = as_host_array(view)
    elif out.size:
        dense = view if out.size == 1 or view.layout.is_dense else dense_copy(view)
        view.device.read(dense.buffer, out.reshape(-1).view(np.uint8))
    return out


def read_number(view: View) -> Any:
    """The only element. A training step reads its loss, for which going through NumPy takes five times as long."""
    kind = _C_FLOATS.get(view.layout.dtype)
    if kind and type(view.device).read is HostDevice.read and recording.current.commands is None:
        view.device.synchronize()
        return kind.from_address(view.buffer.address).value
    return download(view).item()


def upload(target: View, array: Array) -> None:
    """Copy a host array of the view's shape and dtype into it."""
    recording.forbid("copying from the host")
    if array.size == 0:
        return
    if not target.layout.is_dense and target.device.info.memory == "host":
        as_host_array(target)[...] = array
        return
    dense = target if target.layout.is_dense else allocate(target.device, Layout.dense(array.dtype, array.shape))
    target.device.write(dense.buffer, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    if dense is not target:
        copy(target, dense)


def from_host(device: Device, array: Array) -> View:
    view = allocate(device, Layout.dense(array.dtype, array.shape))
    upload(view, array)
    return view
