"""Copies between a view and the host's sequences, buffers and binary streams. Bytes are in C order, little-endian."""

from __future__ import annotations

import io
from collections.abc import MutableSequence
from typing import Any

import numpy as np

from ..devices.view import View, download, upload
from ..kernels.dtypes import BOOL, Array
from .values import convert_on_host, host_values

_PIECE = 1 << 24


def _raw_bytes(candidate: object) -> memoryview | None:
    """A buffer of plain bytes; one with typed elements, such as a NumPy array, holds values instead."""
    if isinstance(candidate, np.ndarray | np.generic) or hasattr(candidate, "typecode"):
        return None
    try:
        memory = memoryview(candidate)  # type: ignore[arg-type]
    except TypeError:
        return None
    return memory if memory.format in ("B", "c") else None


def _wrong_length(argument: str, came: object, view: View) -> ValueError:
    dtype, shape, _ = view.layout
    return ValueError(f"{argument}: got {came} bytes, expected {view.layout.nbytes:,} for {dtype} of shape {shape}")


def _check_binary(stream: object, argument: str) -> None:
    if isinstance(stream, io.TextIOBase):
        raise TypeError(f"{argument}: got a text stream, expected a binary one; open the file with 'rb' or 'wb'")


def _check_fit(shape: tuple[int, ...], view: View, argument: str) -> None:
    if shape not in (view.layout.shape, (view.layout.size,)):
        raise ValueError(
            f"{argument}: got shape {shape}, expected {view.layout.shape} or {view.layout.size} flat values"
        )


def _read(stream: Any, view: View, more: bool) -> Array:
    _check_binary(stream, "source")
    data, filled = np.empty(view.layout.nbytes, np.uint8), 0
    while filled < data.size:
        piece = stream.read(min(data.size - filled, _PIECE))
        if not piece:
            raise _wrong_length("source", f"a stream that ended after {filled:,}", view)
        data[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
        filled += len(piece)
    if not more and stream.read(1):
        raise ValueError(f"{_wrong_length('source', f'a stream of more than {filled:,}', view)}; or pass more=True")
    return data


def copy_from(view: View, source: Any, more: bool) -> None:
    dtype, shape, _ = view.layout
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
    if (memory := _raw_bytes(target)) is not None:
        if memory.readonly or not memory.contiguous:
            raise ValueError(f"target: got a read-only or strided {type(target).__name__}, expected one to write to")
        if memory.nbytes != view.layout.nbytes:
            raise _wrong_length("target", f"{memory.nbytes:,}", view)
        if memory.nbytes:
            memory.cast("B")[:] = download(view).tobytes()
    elif hasattr(target, "write"):
        _check_binary(target, "target")
        left = download(view).reshape(-1).view(np.uint8).data
        while left:
            written = target.write(left)
            if written == 0 or (written is None and isinstance(target, io.RawIOBase)):
                raise OSError(f"target: the stream took no more, with {len(left):,} bytes still to write")
            left = left[len(left) if written is None else written :]
    elif isinstance(target, list):
        _check_fit((len(target),), view, "target")
        target[:] = download(view).reshape(-1).tolist()
    elif isinstance(target, np.ndarray | MutableSequence | memoryview):
        array = target if isinstance(target, np.ndarray) else np.asarray(memoryview(target))  # type: ignore[arg-type]
        _check_fit(array.shape, view, "target")
        if not array.flags.writeable:
            raise ValueError("target: got a read-only array, expected one to write to")
        array[...] = convert_on_host(download(view), array.dtype).reshape(array.shape)
    else:
        raise TypeError(f"target: got {type(target).__name__}, expected a list, an array, a buffer or a binary stream")
