"""NumPy's advanced indexing: integer arrays and masks, to read and to write.

An index becomes an array of element offsets, each the start of a row of adjacent elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...devices.interop.foreign import is_device_array, view_of
from ...devices.runtime import recording
from ...devices.runtime.checks import check_same_device
from ...devices.runtime.launch import launch
from ...devices.runtime.listening import primitive
from ...devices.runtime.memory import dense_copy, from_host, read_number
from ...devices.runtime.overlap import overlaps
from ...devices.runtime.view import View, ViewOwner, allocate, unwrap
from ...kernels.dtypes import BOOL, INT64, Array, DType
from ...kernels.ir.graph import cast, where
from ...kernels.ir.trace import Trace
from ...kernels.layout import Layout, Shape
from ...kernels.skeletons.loop import MOST_STEPS
from ...kernels.skeletons.map import Map
from . import arithmetic, loops, sorting
from .arithmetic import Builtin
from .indexing import broadcast_to, counting, is_array_index, reshape, sliced, whole_numbers, without_leading_ones
from .loops import NOWHERE, Places, offset_of
from .values import as_shape

#: So few rows are not worth sorting, even though a GPU then writes them one after another.
_FEW_ROWS = 256


class Selection(NamedTuple):
    """The elements that an index names."""

    #: What the offsets count from.
    base: View
    places: Places
    columns: int
    shape: Shape
    are_distinct: bool = False


def _as_index_array(item: Any, like: View) -> View | Array:
    if type(item) is View:
        return item
    if not is_device_array(item):
        try:
            return np.asarray(item, None if np.size(item) or isinstance(item, np.ndarray) else INT64)
        except ValueError as error:
            raise IndexError(f"index: cannot be read as an array of integers: {error}") from None
    view = view_of(item, "index", like.device)
    check_same_device(view, "index", like, "the Matrix")
    return view


def _shape_if_mask(item: Any) -> Shape | None:
    if type(item) is View:
        return item.layout.shape if item.layout.dtype == BOOL else None
    return item.shape if isinstance(item, np.ndarray) and item.dtype == BOOL else None


def _check_mask(shape: Shape, covered: Shape) -> None:
    if shape != covered:
        raise IndexError(f"index: got a mask of shape {shape}, expected {covered}, that of the axes which it covers")


@lru_cache(maxsize=1024)
def _whole_rows(table: Layout, numbers: Layout) -> tuple[int, Shape] | None:
    """The columns and the shape of `table[numbers]`, if that needs no offsets. It is the commonest index by far."""
    if numbers.dtype != INT64 or not (table.shape and table.shape[0] and table.is_dense and numbers.is_dense):
        return None
    return math.prod(table.shape[1:]), as_shape((*numbers.shape, *table.shape[1:]))


def select(view: View, index: Any) -> Selection:
    """Integers that come as a `View` are Tercet's own, and known to be in range. All others are checked."""
    if isinstance(index, ViewOwner) and (rows := _whole_rows(view.layout, unwrap(index).layout)):
        length = view.layout.shape[0]
        numbers = whole_numbers(unwrap(index), view, -length, length, "index")
        return Selection(view, Places(numbers, length, rows[0]), *rows)
    given = index if isinstance(index, tuple) else (index,)
    items = [_as_index_array(item, view) if is_array_index(item) else item for item in given]
    masks = list(map(_shape_if_mask, items))
    used = sum(
        len(mask) if mask is not None else item is not None and item is not ... for item, mask in zip(items, masks)
    )
    # Beside an array, an integer counts as one too.
    advanced = [at for at, item in enumerate(items) if not (item is None or item is ... or type(item) is slice)]

    # The basic part of the index is applied first. `axis` counts the axes of its result.
    basic: list[Any] = []
    arrays: list[tuple[int, Any, Shape | None, bool]] = []
    axis = first = 0
    for at, (item, mask) in enumerate(zip(items, masks)):
        first = axis if at == advanced[0] else first
        if isinstance(item, View | np.ndarray):
            arrays.append((axis, item, mask, type(given[at]) is View))
            entries = [None] if mask == () else [slice(None)] * (1 if mask is None else len(mask))
            basic, axis = basic + entries, axis + len(entries)
        else:
            basic.append(item)
            axis += len(view.layout.shape) - used if item is ... else at not in advanced
    if used > len(view.layout.shape):
        raise IndexError(f"index: got entries for {used} axes, expected at most {len(view.layout.shape)}")
    base = sliced(view, tuple(basic))

    by_axis: dict[int, View] = {}
    for axis, item, mask, is_own in arrays:
        if mask is None:
            length = base.layout.shape[axis]
            by_axis[axis] = item if is_own else whole_numbers(item, base, -length, length, "index")
            continue
        _check_mask(mask or (1,), base.layout.shape[axis : axis + max(len(mask), 1)])
        if type(item) is View:
            found = nonzero(reshape(item, mask or 1))
        else:
            found = [from_host(view.device, x.astype(INT64)) for x in np.atleast_1d(item).nonzero()]
        by_axis |= enumerate(found, axis)
    # As in NumPy, the arrays' shape takes their place if they stand together, and else comes first.
    selection = locate(base, by_axis, first if advanced[-1] - advanced[0] < len(advanced) else 0)
    return selection._replace(are_distinct=len(arrays) == 1 and arrays[0][2] is not None)


@cache
def _offsetting(dtype: DType, adds: bool) -> Map:
    """Streams: the offsets, an index and, if it `adds`, the offsets so far. Scalars: the axis's length and stride."""
    trace = Trace()
    offsets, number = trace.stream(INT64), cast(trace.stream(dtype).load(), INT64)
    length, stride = trace.scalar(INT64), trace.scalar(INT64)
    offset, is_valid = offset_of(number, length, length, stride)
    if adds:
        earlier = trace.stream(INT64).load()
        offset, is_valid = offset + earlier, is_valid & (earlier != NOWHERE)
    offsets.store(where(is_valid, offset, NOWHERE))
    return Map(trace)


def locate(base: View, numbers: dict[int, View], place: int) -> Selection:
    """From an integer array for each of some axes. Their common shape comes after `place` of the other axes."""
    _, lengths, strides = base.layout
    shapes = [view.layout.shape for view in numbers.values()]
    try:
        common = shapes[0] if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            f"index: got arrays of shapes {' and '.join(map(str, shapes))}, which do not broadcast"
        ) from None
    if math.prod(common) and not all(lengths[axis] for axis in numbers):
        raise IndexError(f"index: got an array for an axis of length 0 in shape {lengths}")
    rest = [axis for axis in range(len(lengths)) if axis not in numbers]
    shape = as_shape((*(lengths[axis] for axis in rest[:place]), *common, *(lengths[axis] for axis in rest[place:])))
    # The last axes are the row, as far as their elements are adjacent. All others are counted into the offsets.
    columns = 1
    while len(rest) > place and (strides[rest[-1]] == columns or lengths[rest[-1]] == 1):
        columns *= lengths[rest.pop()]
    after = len(rest) - place
    terms = [(axis, view, after) for axis, view in numbers.items()]
    for at, axis in reversed(list(enumerate(rest))):
        terms.append(
            (axis, counting(base.device, lengths[axis]), len(rest) - 1 - at + (len(common) if at < place else 0))
        )
    earlier: list[View] = []
    for axis, view, axes_after in terms:
        inputs = [sliced(view, (..., *[None] * axes_after)) if axes_after else view, *earlier]
        own = np.broadcast_shapes(*(x.layout.shape for x in inputs)) if earlier else inputs[0].layout.shape
        offsets = allocate(base.device, Layout.dense(INT64, own))
        arrays = [offsets, *(broadcast_to(x, own, "index") for x in inputs)]
        launch(_offsetting(view.layout.dtype, bool(earlier)), arrays, [lengths[axis], strides[axis]])
        earlier = [offsets]
    return Selection(base, Places(offsets), columns, shape)


@primitive
def gather(selection: Selection) -> View:
    return loops.gather(selection.base, selection.places, selection.columns, selection.shape)


@primitive
def scatter(selection: Selection, values: View, operation: Builtin | None = None) -> None:
    """Assign the values, or combine each with what is in its place. Where an index repeats, they go in its order."""
    target, places, columns, shape, are_distinct = selection
    values = broadcast_to(without_leading_ones(values, len(shape)), shape, "value")
    dtype = values.layout.dtype if operation else target.layout.dtype
    if not values.layout.size:
        return
    if not values.layout.is_dense or values.layout.dtype != dtype or overlaps(values, target):
        values = dense_copy(values, dtype)
    # The indices may be part of the very array that is written.
    if places.length and overlaps(places.numbers, target):
        places = places._replace(numbers=dense_copy(places.numbers))
    offsets, rows = places.numbers, places.numbers.layout.size
    is_serial = target.device.info.schedule == "cpu" or rows <= (MOST_STEPS if columns >= MOST_STEPS else _FEW_ROWS)
    if are_distinct or is_serial:
        loops.scatter(target, places, values, operation, are_distinct=are_distinct)
        return
    if places.length:
        offsets = allocate(target.device, offsets.layout)
        launch(_offsetting(INT64, False), [offsets, places.numbers], places[1:])
    # Equal offsets have to meet. Their low bits tell them apart, and NOWHERE is moved to the one value that is left.
    low, high = (end // target.layout.dtype.itemsize for end in target.layout.extent)
    (keys,) = arithmetic.WHERE((arithmetic.EQUAL((offsets, NOWHERE))[0], high, offsets))
    loops.scatter_runs(
        target, offsets, values, operation, *sorting.radix_sort(reshape(keys, -1), (high - low).bit_length())
    )


def assign(view: View, index: Any, values: View) -> None:
    """`view[index] = values`. One mask and values that do not vary along it need no count, and so no wait."""
    if is_array_index(index) and not isinstance(index, tuple):
        mask = _as_index_array(index, view)
        if (shape := _shape_if_mask(mask)) is not None and type(mask) is View:
            _check_mask(shape, view.layout.shape[: len(shape)])
            rest = view.layout.shape[len(shape) :]
            if len((same := without_leading_ones(values, len(rest))).layout.shape) <= len(rest):
                same = broadcast_to(dense_copy(same, view.layout.dtype), rest, "value")
                arithmetic.WHERE((sliced(mask, (..., *[None] * len(rest))), same, view), (view,))
                return
    scatter(select(view, index), values)


def nonzero(view: View) -> Sequence[View]:
    """The indices on each axis. Their number has to be read, which waits for the device."""
    recording.forbid("counting the elements of a mask (use tercet.numpy.where to keep the shape fixed)")
    shape, size = view.layout.shape, view.layout.size
    flags = reshape(view if view.layout.dtype == BOOL else dense_copy(view, BOOL), size)
    counts = loops.cumulative(arithmetic.ADD, flags, 0, INT64)
    flat = allocate(view.device, Layout.dense(INT64, (read_number(sliced(counts, -1)) if size else 0,)))
    (offsets,) = arithmetic.WHERE((flags, arithmetic.SUBTRACT((counts, 1))[0], NOWHERE))
    loops.scatter(flat, Places(offsets), counting(view.device, size), are_distinct=True)
    found: list[View] = []
    for length in shape[:0:-1]:
        found += arithmetic.REMAINDER((flat, length))
        (flat,) = arithmetic.FLOOR_DIVIDE((flat, length))
    return [flat, *reversed(found)]
