"""Views by slicing and reshaping, and the copies that gather rows and join arrays."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ...devices.interop.foreign import view_of
from ...devices.runtime.checks import check_same_device
from ...devices.runtime.launch import launch
from ...devices.runtime.memory import copy, dense_copy, from_host
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import INT64, INTEGERS, RAW, DType, promote
from ...kernels.ir.graph import cast
from ...kernels.ir.trace import Trace
from ...kernels.layout import Layout, Shape
from ...kernels.skeletons import basic
from ...kernels.skeletons.map import Map
from . import reductions
from .operands import check_dtype, result_device
from .values import MAX_AXES, as_shape, is_whole

_BASIC = frozenset({int, slice, tuple, type(None), type(...)})
_new = tuple.__new__


def is_row_index(index: object) -> bool:
    if type(index) in _BASIC:
        return False
    return isinstance(index, list) or (hasattr(index, "shape") and not _is_integer(index))


def _is_integer(index: object) -> bool:
    if isinstance(index, np.ndarray):
        return index.ndim == 0 and index.dtype.kind in "iu"
    return is_whole(index)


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
                        f"index: got {type(item).__name__}, expected integers, slices, None and ...; an array of row "
                        f"numbers can only be the whole index of a read, and tercet.where takes the place of a mask"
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
    dense = Layout.dense(view.layout.dtype, shape)
    if view.layout.is_dense:
        return view.reshaped(dense)
    runs, strides = iter(view.layout.walk()), []
    left, stride = 1, 1
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = next(runs)
        if left % length:
            return dense_copy(view).reshaped(dense)
        strides.append(stride)
        left, stride = left // length, stride * length
    return view.reshaped(dense._replace(strides=tuple(reversed(strides))))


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
            raise IndexError(f"{argument}: got {values.dtype} values, expected integers; for a mask use tercet.where")
        least, most = (int(values.min()), int(values.max())) if values.size else (low, low - 1)
        view = from_host(near.device, values.astype(INT64))
    else:
        view = view_of(index, argument, near and near.device)
        check_same_device(view, argument, near or view, "the Matrix")
        if view.layout.dtype not in INTEGERS:
            raise IndexError(f"{argument}: got dtype {view.layout.dtype}, expected {INTEGERS}")
        least, most = reductions.limits(view) if view.layout.size else (low, low - 1)
    if least < low or most >= end:
        raise IndexError(f"{argument}: got {least if least < low else most}, expected values from {low} to {end - 1}")
    return view


def counting(like: View, count: int, step: int = 1) -> View:
    """0, step, 2 step, ... on the device of `like`."""
    result = allocate(like.device, Layout.dense(INT64, (count,)))
    launch(basic.multiples(), [result], [step])
    return result


@cache
def _gather(itemsize: int, index_dtype: DType) -> Map:
    trace = Trace()
    out, row, within = trace.stream(RAW[itemsize]), trace.stream(index_dtype), trace.stream(INT64)
    number, rows, stride = cast(row.load(), INT64), trace.scalar(INT64), trace.scalar(INT64)
    out.store(trace.table(RAW[itemsize]).load((number + (rows & number >> 63)) * stride + within.load()))
    return Map(trace)


def take_rows(view: View, index: Any) -> View:
    if not view.layout.shape:
        raise IndexError("index: got row numbers for a Matrix with no axes")
    rows, *row_shape = view.layout.shape
    numbers = whole_numbers(index, view, -rows, rows, "index")
    out = allocate(view.device, Layout.dense(view.layout.dtype, as_shape((*numbers.layout.shape, *row_shape), "index")))
    if out.layout.size:
        if len(view.layout.permuted(range(1, 1 + len(row_shape))).walk()) > 1:
            view = dense_copy(view)
        ((width, step),) = view.layout.permuted(range(1, 1 + len(row_shape))).walk()
        shape = (*numbers.layout.shape, width)
        columns = broadcast_to(counting(view, width, step), shape, "index")
        arrays = [reshape(out, shape), broadcast_to(sliced(numbers, (..., None)), shape, "index"), columns, view]
        launch(_gather(view.layout.dtype.itemsize, numbers.layout.dtype), arrays, [rows, view.layout.strides[0]])
    return out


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
