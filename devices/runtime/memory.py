"""Filling and copying views, within a device and to and from the host."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOAT32, FLOAT64, Array
from ...kernels.ir.evaluate import host_array
from ...kernels.layout import Layout
from ...kernels.skeletons import basic
from ..protocol import Buffer, Device
from . import listening, recording
from .host import HostDevice
from .launch import launch
from .listening import primitive, unheard
from .view import View, allocate

_ARENA_ALIGNMENT = 64
_READING = "reading a value to the host (to choose by a value, write np.where; to see one, return it)"
_C_FLOATS: dict[Any, Any] = {FLOAT32: ctypes.c_float, FLOAT64: ctypes.c_double}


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


@primitive
def fill(target: View, bits: int) -> None:
    launch(basic.fill(target.layout.dtype.itemsize), [target], [bits])


@primitive
def copy(target: View, source: View) -> None:
    """Copy and convert between views of one shape on one device that do not overlap."""
    launch(basic.copy(target.layout.dtype, source.layout.dtype), [target, source])


def dense_copy(source: View, dtype: np.dtype[Any] | None = None) -> View:
    own = source.layout.dtype
    target = allocate(source.device, Layout.dense(own if dtype is None else dtype, source.layout.shape))
    copy(target, source)
    return target


def _before_reading(view: View, action: str) -> None:
    if recording.active:
        recording.forbid(action)
        recording.check_written([view])


def as_host_array(view: View) -> Array:
    """A NumPy array that shares a view of host memory."""
    _before_reading(view, "handing an array to NumPy (keep to what tercet.numpy has, and join a list with np.stack)")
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
    listening.before_leaving(view, "copying it to the host")
    _before_reading(view, _READING)
    out = np.empty(view.layout.shape, view.layout.dtype)
    if out.size > 1 and view.device.info.memory == "host":
        out[...] = as_host_array(view)
    elif out.size:
        dense = view if out.size == 1 or view.layout.is_dense else dense_copy(view)
        view.device.read(dense.buffer, out.reshape(-1).view(np.uint8))
    return out


def read_number(view: View) -> Any:
    """The only element. A training step reads its loss, for which going through NumPy takes five times as long."""
    _before_reading(view, _READING)
    kind = _C_FLOATS.get(view.layout.dtype)
    if kind and type(view.device).read is HostDevice.read:
        view.device.synchronize()
        return kind.from_address(view.buffer.address).value
    return unheard(download, view).item()


def reader(view: View) -> Callable[[], Any]:
    """`read_number` for one place that is read again and again."""
    if type(view.device).read is HostDevice.read:
        return host_array(view.buffer.address, view.layout, view.buffer.handle).item
    return partial(read_number, view)


@primitive
def upload(target: View, array: Array) -> None:
    """Copy a host array of the view's shape and dtype into it."""
    if array.size == 0:
        return
    if recording.active and recording.current.recorder is not None:
        recording.current.recorder.upload(target, array)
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
