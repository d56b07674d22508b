"""Copies to and from other arrays, sequences, buffers and binary streams. Bytes are in C order, little-endian."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...devices.interop.foreign import is_device_array, is_instance, mark_written, view_of
from ...devices.protocol import Device
from ...devices.runtime import listening, recording
from ...devices.runtime.checks import check_same_device, check_writeable
from ...devices.runtime.listening import primitive
from ...devices.runtime.memory import copy, dense_copy, download, fill, from_host, upload
from ...devices.runtime.overlap import same_elements
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import BOOL, Array, DType, as_dtype
from ...kernels.layout import Layout
from ..ops import indexing
from ..ops.operands import check_dtype, from_values, safe_from
from ..ops.values import check_real, convert_on_host, host_values
from .streams import check_binary, read_pieces, write_all


def from_view(device: Device, source: View, dtype: DType | None) -> View:
    """A dense copy. It passes through the host only on its way to another device."""
    _check_readable(source, "data", is_converted=dtype is not None)
    if device.info is not source.device.info:
        return move(device, source, dtype)
    check_dtype(device, source.layout.dtype if dtype is None else dtype, "data" if dtype is None else "dtype")
    return dense_copy(source._replace(device=device), dtype)


@primitive
def move(device: Device, source: View, dtype: DType | None) -> View:
    if recording.current.recorder is None:
        return from_values(device, download(source), dtype)
    check_dtype(device, dtype := source.layout.dtype if dtype is None else dtype, "dtype")
    _copy_between(target := allocate(device, Layout.dense(dtype, source.layout.shape)), source)
    return target


def _check_readable(source: View, argument: str, *, is_converted: bool) -> None:
    """Kernels can convert from integers of any width."""
    if not (is_converted and source.layout.dtype.kind in "iu"):
        as_dtype(source.layout.dtype, argument=argument)


def as_values(value: Any, target: View) -> View:
    """What is to be assigned, on the target's device. Host values take its dtype; a single one is not uploaded."""
    if is_device_array(value):
        source = view_of(value, "value", target.device)
        check_same_device(source, "the value", target, "the Matrix")
        as_dtype(source.layout.dtype, argument="value")
        return source
    values = host_values(value, target.layout.dtype, "value")
    if values.ndim:
        return from_host(target.device, values)
    source = allocate(target.device, Layout.dense(values.dtype, ()))
    fill(source, int.from_bytes(values.tobytes(), "little"))
    return source


def assign(target: View, source: View) -> None:
    """Broadcast, convert and copy within one device. The two may overlap."""
    source = indexing.without_leading_ones(source, len(target.layout.shape))
    is_alike = source.buffer.handle is target.buffer.handle and source.layout.dtype == target.layout.dtype
    # `m[i] += x` ends by assigning the view to itself.
    if not (is_alike and same_elements(source, target)):
        copy(target, indexing.broadcast_to(safe_from(source, [target]), target.layout.shape, "value"))


def _copy_between(target: View, source: View) -> None:
    """Between views of one size, on any devices."""
    if target.device.info is source.device.info:
        assign(target, indexing.reshape(source, target.layout.shape))
    elif recording.current.recorder is not None:
        listening.before_leaving(source, "copying it to the host")
        listening.before_writing(target)
        recording.current.recorder.defer(recording.HostCall(_transfer), [source], [target])
    else:
        upload(target, convert_on_host(download(source), target.layout.dtype).reshape(target.layout.shape))


def _transfer(views: Sequence[View]) -> Callable[[], None]:
    return partial(_copy_between, *views[::-1])


def _raw_bytes(candidate: object) -> memoryview | None:
    """A buffer of plain bytes; one with typed elements, such as a NumPy array, holds values instead."""
    if isinstance(candidate, np.ndarray | np.generic) or hasattr(candidate, "typecode"):
        return None
    try:
        memory = memoryview(candidate)  # type: ignore[arg-type]
    except TypeError:
        return None
    return memory if memory.format in ("B", "c", "<c") else None


def _wrong_length(argument: str, came: object, view: View) -> ValueError:
    dtype, shape, _ = view.layout
    return ValueError(f"{argument}: got {came} bytes, expected {view.layout.nbytes:,} for {dtype} of shape {shape}")


def _check_fit(shape: tuple[int, ...], view: View, argument: str) -> None:
    if shape not in (view.layout.shape, (view.layout.size,)):
        raise ValueError(
            f"{argument}: got shape {shape}, expected {view.layout.shape} or {view.layout.size} flat values"
        )


def _read(stream: Any, view: View, more: bool) -> Array:
    check_binary(stream, "source")
    data, filled = np.empty(view.layout.nbytes, np.uint8), 0
    for piece in read_pieces(stream, data.size, "source"):
        data[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
        filled += len(piece)
    if filled < data.size:
        raise _wrong_length("source", f"a stream that ended after {filled:,}", view)
    if not more and stream.read(1):
        raise ValueError(f"{_wrong_length('source', f'a stream of more than {filled:,}', view)}; or pass more=True")
    return data


def copy_from(view: View, source: Any, more: bool) -> None:
    dtype, shape, _ = view.layout
    if is_device_array(source):
        other = view_of(source, "source", view.device)
        _check_readable(other, "source", is_converted=True)
        _check_fit(other.layout.shape, view, "source")
        _copy_between(view, other)
        return
    if (memory := _raw_bytes(source)) is not None:
        if memory.nbytes != view.layout.nbytes:
            raise _wrong_length("source", f"{memory.nbytes:,}", view)
        values = np.frombuffer(memory.tobytes(), np.uint8)
    elif hasattr(source, "read"):
        values = _read(source, view, more)
    else:
        values = host_values(source, dtype, "source")
        _check_fit(values.shape, view, "source")
        upload(view, values.reshape(shape))
        return
    upload(view, (values != 0 if dtype == BOOL else values.view(dtype)).reshape(shape))


def copy_to(view: View, target: Any) -> None:
    if is_device_array(target):
        other = view_of(target, "target", view.device)
        as_dtype(other.layout.dtype, argument="target")
        check_writeable(other, "target")
        _check_fit(other.layout.shape, view, "target")
        _copy_between(other, view)
        mark_written([target] if is_instance(target, "torch", "Tensor") else [])
    elif (memory := _raw_bytes(target)) is not None:
        if memory.readonly or not memory.c_contiguous:
            raise ValueError(f"target: got a read-only or strided {type(target).__name__}, expected one to write to")
        if memory.nbytes != view.layout.nbytes:
            raise _wrong_length("target", f"{memory.nbytes:,}", view)
        if memory.nbytes:
            memory.cast("B")[:] = download(view).tobytes()
    elif hasattr(target, "write"):
        check_binary(target, "target")
        write_all(target, download(view).reshape(-1).view(np.uint8).data, "target")
    elif isinstance(target, list):
        _check_fit((len(target),), view, "target")
        target[:] = download(view).reshape(-1).tolist()
    else:
        array = target if isinstance(target, np.ndarray) else _typed_buffer(target)
        check_real(array.dtype, "target")
        _check_fit(array.shape, view, "target")
        if not array.flags.writeable:
            raise ValueError("target: got a read-only array, expected one to write to")
        array[...] = convert_on_host(download(view), array.dtype).reshape(array.shape)


def _typed_buffer(target: Any) -> Array:
    try:
        return np.asarray(memoryview(target))
    except TypeError:
        raise TypeError(
            f"target: got {type(target).__name__}, expected a list, an array, a buffer or a binary stream"
        ) from None
