"""Work that is no map or reduction: reading and writing at offsets, and running totals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ...devices.runtime.launch import launch
from ...devices.runtime.listening import primitive
from ...devices.runtime.memory import dense_copy
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import FLOATS, HALVES, INT64, RAW, DType, arithmetic, promote
from ...kernels.ir.convert import convert
from ...kernels.ir.evaluate import raw_array
from ...kernels.ir.graph import Value, where
from ...kernels.ir.trace import Table
from ...kernels.layout import Layout, Shape
from ...kernels.math.functions import minimum
from ...kernels.skeletons.loop import MOST_STEPS, Loop, LoopTrace
from .arithmetic import Builtin
from .reductions import accumulator

#: The offset of an index that is out of range. Nothing is read or written there.
NOWHERE = -(2**63)
_FAR = 2**62
#: Rows lie anywhere, so a CPU is told which one it will soon need.
_ROWS_AHEAD = 16
#: Looking at a row of another task costs about as much as writing half of so many columns.
_COLUMNS_FOR_A_TASK, _MOST_SHARES = 128, 16
#: 2**64 over the golden ratio, halved. Products with it spread offsets evenly, whatever their stride.
_GOLDEN = 0x4F1BBCDCBFA53E0B
#: A running total is taken in order within so many elements, and then from block to block. It decides the bits.
_BLOCK = 1024


class Places(NamedTuple):
    """Where rows start: dense int64 offsets or, with a length, indices on an axis of that length and stride."""

    numbers: View
    length: int = 0
    stride: int = 1

    @property
    def scalars(self) -> list[int]:
        return [self.numbers.layout.size, self.length or _FAR, self.length, self.stride]


def offset_of(number: Value, limit: Value, length: Value, stride: Value) -> tuple[Value, Value]:
    """An index's offset, and whether it is in range. A negative one counts from the end."""
    return (number + (number >> 63 & length)) * stride, (number >= -limit) & (number < limit)


def _declare_places(trace: LoopTrace, array: Table, row: Value) -> tuple[Value, Value]:
    """The array and the scalars of `Places`. Gives the offset in `array` of one row, and whether it has one."""
    numbers, (rows, limit, length, stride) = trace.table(INT64), (trace.scalar(INT64) for _ in range(4))
    trace.prefetch = [(array, numbers.load(minimum(row + _ROWS_AHEAD, rows - 1)) * stride)]
    return offset_of(numbers.load(row), limit, length, stride)


@cache
def _gathering(itemsize: int, has_columns: bool) -> Loop:
    """Arrays: the result, the source and the places. Scalars: the columns, the bits for NOWHERE, and the places'."""
    trace = LoopTrace(has_columns=has_columns)
    result, source = trace.table(RAW[itemsize]), trace.table(RAW[itemsize])
    columns, filler = trace.scalar(INT64), trace.scalar(arithmetic(RAW[itemsize]))
    offset, is_valid = _declare_places(trace, source, trace.task)
    value = source.load(where(is_valid, offset, 0) + trace.column)
    trace.write(result, trace.task * columns + trace.column, where(is_valid, value, filler))
    return Loop(trace)


def gather(source: View, places: Places, columns: int, shape: Shape) -> View:
    """A dense array with so many adjacent elements from each place. NOWHERE gives NaN, or else zero."""
    dtype = source.layout.dtype
    result = allocate(source.device, Layout.dense(dtype, shape))
    # All bits but the sign are a NaN in every float dtype.
    filler = (1 << 8 * dtype.itemsize - 1) - 1 if dtype in FLOATS else 0
    scalars, sizes = [columns, filler, *places.scalars], (places.numbers.layout.size, 1, columns)
    launch(_gathering(dtype.itemsize, columns > 1), [result, source, places.numbers], scalars, sizes)
    return result


def _write_row(trace: LoopTrace, operation: Builtin | None, dtypes: tuple[DType, DType], row: Value) -> Value:
    """Declares the target, the values, the number of columns and the places. Gives the row's offset."""
    stored, given = dtypes if operation else (RAW[dtypes[0].itemsize],) * 2
    target, values, columns = trace.table(stored), trace.table(given), trace.scalar(INT64)
    offset, is_valid = _declare_places(trace, target, row)
    place, value = offset + trace.column, values.load(row * columns + trace.column)
    if operation:
        common, old = promote(stored, given), target.load(place)
        value = operation.function(
            *(x if dtype == common else convert(x, common) for x, dtype in zip((old, value), dtypes))
        )
        value = value if common == stored else convert(value, common)
    trace.skip = ~is_valid
    trace.write(target, place, value)
    return offset


@cache
def _scattering(operation: Builtin | None, dtypes: tuple[DType, DType], has_columns: bool, is_shared: bool) -> Loop:
    """Each task writes as many rows as it has steps, which is the first scalar.

    If the work `is_shared`, that scalar is the number of tasks instead. Each looks at every row, and writes those whose
    offset hashes to it.
    """
    trace = LoopTrace(has_columns=has_columns)
    count = trace.scalar(INT64)
    offset = _write_row(trace, operation, dtypes, trace.step if is_shared else trace.task * count + trace.step)
    if is_shared and trace.skip is not None:
        trace.skip, trace.prefetch = ((offset * _GOLDEN >> 40 & count - 1) != trace.task) | trace.skip, []
    is_plain = dtypes[0] == dtypes[1] and dtypes[0] not in HALVES and dtypes[0].kind != "b"
    if operation is None or (is_plain and operation.name in ("add", "subtract", "multiply")):
        return Loop(trace, partial(_scatter_with_numpy, operation, dtypes[0]))
    return Loop(trace)


def _scatter_with_numpy(
    operation: Builtin | None, dtype: DType, addresses: Sequence[int], tasks: int, scalars: list[int]
) -> None:
    _, columns, rows, limit, length, stride = scalars
    numbers = raw_array(addresses[2], Layout.dense(INT64, (rows,)))
    numbers = numbers[is_valid := (numbers >= -limit) & (numbers < limit)]
    values = raw_array(addresses[1], Layout.dense(dtype, (rows, columns)))[is_valid]
    if (places := (numbers + (numbers < 0) * length)[:, None] * stride + np.arange(columns)).size:
        low = int(places.min())
        target = raw_array(addresses[0] + low * dtype.itemsize, Layout.dense(dtype, (int(places.max()) - low + 1,)))
        if operation is None:
            target[(places - low).ravel()] = values.ravel()
        else:
            with np.errstate(all="ignore"):
                getattr(np, operation.name).at(target, (places - low).ravel(), values.ravel())


def scatter(
    target: View, places: Places, values: View, operation: Builtin | None = None, *, are_distinct: bool = False
) -> None:
    """Write a dense row of values at each place, or combine it with what is there.

    Unless the places are distinct, the rows for each place are written by one task, in order.
    """
    rows = places.numbers.layout.size
    columns, (tasks, steps) = values.layout.size // max(rows, 1), (rows, 1) if are_distinct else (1, rows)
    if is_shared := not are_distinct and target.device.info.schedule == "cpu" and columns >= 2 * _COLUMNS_FOR_A_TASK:
        tasks = min(1 << (columns // _COLUMNS_FOR_A_TASK).bit_length() - 1, _MOST_SHARES)
    definition = _scattering(operation, (target.layout.dtype, values.layout.dtype), columns > 1, is_shared)
    scalars = [tasks if is_shared else steps, columns, *places.scalars]
    launch(definition, [target, values, places.numbers], scalars, (tasks, steps, columns))


@cache
def _scattering_runs(operation: Builtin | None, dtypes: tuple[DType, DType], has_columns: bool) -> Loop:
    """Arrays: the sorted keys and their order, before those of `_write_row`. Scalars: the window's first and end."""
    trace = LoopTrace(has_columns=has_columns)
    keys, order, first, end = trace.table(INT64), trace.table(INT64), trace.scalar(INT64), trace.scalar(INT64)
    start = first + trace.task
    place = start + trace.step
    key = keys.load(start)
    starts_run = (trace.task == 0) | (keys.load(start - 1, trace.task > 0) != key)
    trace.stop = ~starts_run | (place >= end) | (keys.load(place, place < end) != key)
    _write_row(trace, operation, dtypes, order.load(place))
    return Loop(trace)


def scatter_runs(target: View, offsets: View, values: View, operation: Builtin | None, keys: View, order: View) -> None:
    """As `scatter`, with a task for each run of equal offsets. `order` sorts them stably, into `keys`."""
    rows = offsets.layout.size
    columns = values.layout.size // rows
    definition = _scattering_runs(operation, (target.layout.dtype, values.layout.dtype), columns > 1)
    # A run that goes on in the next window is finished by the next launch.
    for first in range(0, rows, MOST_STEPS):
        count = min(rows - first, MOST_STEPS)
        arrays = [keys, order, target, values, offsets]
        launch(definition, arrays, [first, first + count, columns, *Places(offsets).scalars], (count, count, columns))


@cache
def _running(operation: Builtin, dtype: DType, has_columns: bool) -> Loop:
    """In place along the middle axis of (rows, length, columns), each element is combined with an earlier one.

    A row has `blocks` tasks, which start a block apart from `first` on and advance by `gap`. The earlier element is
    that of the step before or, if `is_anchored`, always the one before the task's first.
    """
    trace = LoopTrace(has_columns=has_columns)
    totals = trace.table(dtype)
    length, columns, blocks, first, gap, is_anchored = (trace.scalar(INT64) for _ in range(6))
    row = trace.task // blocks
    start = first + (trace.task - row * blocks) * _BLOCK
    position = start + trace.step * gap
    earlier = where(is_anchored, start, position) - gap
    before, place = ((row * length + at) * columns + trace.column for at in (earlier, position))
    trace.stop = position >= length
    trace.write(totals, place, operation.function(totals.load(before), totals.load(place)))
    return Loop(trace)


@primitive
def cumulative(operation: Builtin, view: View, axis: int, dtype: DType) -> View:
    """The running sum or product along an axis. Sums of values that are not negative never fall."""
    if dtype not in FLOATS and view.layout.dtype != dtype and dtype != accumulator(dtype):
        view = dense_copy(view, dtype)
    totals, shape = dense_copy(view, accumulator(dtype)), view.layout.shape
    rows, length, columns = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    definition, blocks = _running(operation, totals.layout.dtype, columns > 1), -(-length // _BLOCK)

    def run(tasks: int, steps: int, first: int, gap: int, is_anchored: int) -> None:
        launch(definition, [totals], [length, columns, tasks, first, gap, is_anchored], (rows * tasks, steps, columns))

    if length > 1:
        run(blocks, min(length, _BLOCK) - 1, 1, 1, 0)
    # Then the blocks' last elements, one after another, and at last all others from the block before theirs.
    for block in range(1, length // _BLOCK, MOST_STEPS):
        run(1, min(length // _BLOCK - block, MOST_STEPS), (block + 1) * _BLOCK - 1, _BLOCK, 0)
    if blocks > 1:
        run(blocks - 1, _BLOCK - 1, _BLOCK, 1, 1)
    return totals if totals.layout.dtype == dtype else dense_copy(totals, dtype)
