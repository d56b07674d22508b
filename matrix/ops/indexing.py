"""Views by slicing and reshaping, the check of indices, and joining arrays."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...devices.interop.foreign import view_of
from ...devices.protocol import Device
from ...devices.runtime import recording
from ...devices.runtime.checks import check_same_device
from ...devices.runtime.launch import launch
from ...devices.runtime.listening import primitive
from ...devices.runtime.memory import copy, dense_copy, from_host, reader
from ...devices.runtime.view import View, ViewOwner, allocate
from ...kernels.dtypes import INT64, INTEGERS, promote
from ...kernels.layout import Layout, Shape, reshaped
from ...kernels.skeletons import basic
from . import reductions
from .operands import check_dtype, result_device
from .values import MAX_AXES, as_shape, is_whole

_BASIC = frozenset({int, slice, type(None), type(...)})
_new = tuple.__new__


def is_basic(index: object) -> bool:
    """Whether an index gives a view. Any other has an array, a list or a bool in it."""
    if type(index) in _BASIC:
        return True
    if isinstance(index, ViewOwner):
        return False
    for item in index if isinstance(index, tuple) else (index,):
        if type(item) not in _BASIC and is_array_index(item):
            return False
    return True


def with_ellipsis(index: Any) -> tuple[Any, ...]:
    """A basic index that gives a view even of a single element."""
    items = index if isinstance(index, tuple) else (index,)
    return items if any(item is ... for item in items) else (*items, ...)


def is_array_index(item: object) -> bool:
    return isinstance(item, list | tuple | range | bool) or (hasattr(item, "shape") and not _is_integer(item))


def _is_integer(index: object) -> bool:
    if isinstance(index, np.ndarray):
        return index.ndim == 0 and index.dtype.kind in "iu"
    return not isinstance(index, ViewOwner) and is_whole(index)


def _entries(index: Any, shape: Shape) -> Sequence[Any]:
    """A checked index as Python's integers, slices and None, with slices in place of `...`."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses, spare = [], len(shape)
    for position, item in enumerate(items):
        if item is Ellipsis:
            ellipses.append(position)
        elif item is not None:
            spare -= 1
            if type(item) is not slice and type(item) is not int:
                if not _is_integer(item):
                    raise IndexError(
                        f"index: got {type(item).__name__}, expected integers, slices, None, ... or arrays"
                    )
                items[position] = operator.index(item)
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"index: got {index!r} for shape {shape}, expected at most one entry an axis and one ...")
    for at in ellipses:
        items[at : at + 1] = [slice(None)] * spare
    return items


def sliced(view: View, index: Any) -> View:
    """NumPy's basic indexing."""
    if index is Ellipsis:
        return view
    dtype, lengths, steps = view.layout
    is_plain = lengths and (type(index) is int or type(index) is slice)
    shape: Shape = ()
    strides: Shape = ()
    offset = axis = 0
    for item in (index,) if is_plain else _entries(index, lengths):
        if item is None:
            shape, strides = (*shape, 1), (*strides, 0)
            continue
        length, stride = lengths[axis], steps[axis]
        if type(item) is slice:
            start, stop, step = item.indices(length)
            length = len(range(start, stop, step))
            shape += (length,)
            strides += (stride * step if length > 1 else stride,)
            offset += start * stride
        elif -length <= item < length:
            offset += item % length * stride
        else:
            raise IndexError(f"index: got {item} for axis {axis}, which has length {length}")
        axis += 1
    shape += lengths[axis:]
    if len(shape) > MAX_AXES:
        raise ValueError(f"index: got {len(shape)} axes, expected at most {MAX_AXES}")
    layout = _new(Layout, (dtype, shape, strides + steps[axis:]))
    return view.reshaped(layout, 0 if 0 in shape else offset * dtype.itemsize)


def reshape(view: View, wanted: Any) -> View:
    """A view where the strides allow one, and otherwise a copy."""
    shape, size = as_shape(wanted, lowest=-1), view.layout.size
    known = math.prod(length for length in shape if length != -1)
    if shape.count(-1) == 1 and known and size % known == 0:
        shape = tuple(size // known if length == -1 else length for length in shape)
    if -1 in shape or math.prod(shape) != size:
        raise ValueError(f"shape: got {wanted!r}, which cannot hold the {size} elements of shape {view.layout.shape}")
    layout = reshaped(view.layout, shape)
    return view.reshaped(layout) if layout else dense_copy(view).reshaped(Layout.dense(view.layout.dtype, shape))


def without_leading_ones(values: View, rank: int) -> View:
    """NumPy assigns values with more axes than their target, if those have length 1."""
    while len(values.layout.shape) > rank and values.layout.shape[0] == 1:
        values = sliced(values, 0)
    return values


def broadcast_to(view: View, shape: Shape, argument: str) -> View:
    if (own := view.layout.shape) == shape:
        return view
    if len(own) > len(shape) or any(n not in (1, wanted) for n, wanted in zip(reversed(own), reversed(shape))):
        raise ValueError(f"{argument}: got shape {own}, which does not broadcast to {shape}")
    return view.reshaped(view.layout.broadcast(shape))


def whole_numbers(index: Any, near: View | None, low: int, end: int, argument: str) -> View:
    """Integers from `low` to below `end`, on the device. Checking ones that are already there waits for it."""
    if near is not None and isinstance(index, list | np.ndarray):
        values = np.asarray(index, None if len(np.shape(index)) == 0 or np.size(index) else INT64)
        if values.dtype.kind not in "iu":
            raise IndexError(f"{argument}: got {values.dtype} values, expected integers")
        if values.size:
            _check_range(int(values.min()), int(values.max()), low, end, argument)
        return from_host(near.device, values.astype(INT64))
    view = index if type(index) is View else view_of(index, argument, near and near.device)
    check_same_device(view, argument, near or view, "the Matrix")
    if view.layout.dtype not in INTEGERS:
        raise IndexError(f"{argument}: got dtype {view.layout.dtype}, expected {INTEGERS}")
    if view.layout.size and (recorder := recording.current.recorder) is not None:
        recorder.check(recording.HostCall(_range_check, (low, end, argument)), *reductions.limits_on_device(view))
    elif view.layout.size:
        _check_range(*reductions.limits(view), low, end, argument)
    return view


def _range_check(views: Sequence[View], low: int, end: int, argument: str) -> Callable[[], None]:
    least, most = map(reader, views)
    return lambda: _check_range(least(), most(), low, end, argument)


def _check_range(least: int, most: int, low: int, end: int, argument: str) -> None:
    if least < low or most >= end:
        raise IndexError(f"{argument}: got {least if least < low else most}, expected values from {low} to {end - 1}")


def counting(device: Device, count: int, step: int = 1) -> View:
    """0, step, 2 step, ..."""
    result = allocate(device, Layout.dense(INT64, (count,)))
    launch(basic.multiples(), [result], [step])
    return result


def index_along(view: View, indices: Any, axis: int) -> tuple[Any, ...]:
    """The index of `take_along_axis`: the given one on its axis, and each element's own position on the others."""
    shape = view.layout.shape
    return tuple(
        indices if at == axis else sliced(counting(view.device, length), (..., *[None] * (len(shape) - 1 - at)))
        for at, length in enumerate(shape)
    )


def diagonal(view: View, offset: int, first: int, second: int) -> View:
    """The elements whose index on the second axis is `offset` more than on the first, along a new last axis."""
    dtype, shape, strides = view.layout
    rest = view.layout.permuted([axis for axis in range(len(shape)) if axis not in (first, second)])
    down, across = max(-offset, 0), max(offset, 0)
    length = max(min(shape[first] - down, shape[second] - across), 0)
    layout = Layout(dtype, (*rest.shape, length), (*rest.strides, strides[first] + strides[second]))
    return view.reshaped(
        layout, (down * strides[first] + across * strides[second]) * dtype.itemsize if layout.size else 0
    )


@primitive
def concatenate(views: Sequence[View], axis: Any) -> View:
    shapes = [view.layout.shape for view in views]
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"axis: got {axis!r}, expected a whole number")
    (along,) = reductions.as_axes(axis, len(shapes[0]))
    for position, shape in enumerate(shapes):
        if len(shape) != len(shapes[0]) or any(
            n != m for at, (n, m) in enumerate(zip(shape, shapes[0])) if at != along
        ):
            raise ValueError(
                f"concatenate: got shape {shape} at position {position}, expected {shapes[0]} except along axis {along}"
            )
    dtype, device = promote(*{view.layout.dtype for view in views}), result_device(views)
    check_dtype(device, dtype, "concatenate")
    shape = (*shapes[0][:along], sum(shape[along] for shape in shapes), *shapes[0][along + 1 :])
    out, start = allocate(device, Layout.dense(dtype, shape)), 0
    for view in views:
        copy(sliced(out, (*[slice(None)] * along, slice(start, start + view.layout.shape[along]))), view)
        start += view.layout.shape[along]
    return out
