"""Stable sorting and searching. Values become integer keys, in NumPy's order: NaN is last, and -0 equals 0."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...devices.runtime.launch import launch
from ...devices.runtime.memory import dense_copy, fill
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import FLOATS, HALVES, INT64, DType
from ...kernels.ir.evaluate import raw_array
from ...kernels.ir.graph import Value, bits_of, cast, where
from ...kernels.ir.trace import Trace
from ...kernels.layout import Layout
from ...kernels.skeletons.loop import Loop, LoopTrace
from ...kernels.skeletons.map import Map
from ...kernels.skeletons.reduce import POSITION, Reduction
from . import loops, reductions
from .arithmetic import ADD
from .indexing import broadcast_to, counting, sliced

_DIGIT_BITS, _BLOCK = 8, 1024
#: In a row of up to so many, each element is simply compared with all others.
_SHORT = 128


def _key_bits(dtype: DType) -> int:
    return 8 * (dtype.itemsize if dtype not in HALVES else 4)


@cache
def _keying(dtype: DType, descending: bool) -> Map:
    """Streams: the values and their keys, which are in order as unsigned integers of `_key_bits`."""
    trace, top = Trace(), _key_bits(dtype) - 1
    value = trace.stream(dtype).load()
    if dtype in FLOATS:
        size = bits_of(abs(value))
        value = where(value != value, (1 << top) - 1, where(value < 0, -size, size))
    key = cast(value, INT64) - (0 if dtype.kind in "ub" else -(1 << top))
    trace.stream(INT64).store(key ^ (-1 if top == 63 else (2 << top) - 1) if descending else key)
    return Map(trace)


def _keys_of(view: View, descending: bool = False) -> View:
    keys = allocate(view.device, Layout.dense(INT64, view.layout.shape))
    launch(_keying(view.layout.dtype, descending), [view, keys])
    return keys


def _is_less(a: Value, b: Value) -> Value:
    """As unsigned integers."""
    return a ^ -(2**63) < b ^ -(2**63)


@cache
def _ranking() -> Reduction:
    """Streams: a row's keys, and one of them with its position. Counts those that come before that one."""

    def comes_before(trace: Trace) -> Value:
        other, key, position = (trace.stream(INT64).load() for _ in range(3))
        return _is_less(other, key) | ((other == key) & (position > POSITION))

    return reductions.combining("sum", comes_before, INT64)


@cache
def _radix_pass(moves: bool) -> Loop:
    """A task counts the digits of one block of a row, or moves its elements to the places that the counts give.

    Arrays: the keys and the counts; and to move, the order, the new keys and the new order. The counts lie by row, then
    digit, then block, so their running sum is where each block's elements with each digit end.
    """
    trace = LoopTrace()
    keys, counts = trace.table(INT64), trace.table(INT64)
    length, blocks, steps, shift = (trace.scalar(INT64) for _ in range(4))
    row = trace.task // blocks
    block = trace.task - row * blocks
    # Filling from the end, with the last element first, keeps equal keys in order.
    position = block * _BLOCK + steps - 1 - trace.step
    trace.skip = position >= length
    key = keys.load(row * length + position)
    counter = ((row << _DIGIT_BITS) + (key >> shift & (1 << _DIGIT_BITS) - 1)) * blocks + block
    count = counts.load(counter) + (-1 if moves else 1)
    trace.write(counts, counter, count)
    if moves:
        order, new_keys, new_order = (trace.table(INT64) for _ in range(3))
        trace.write(new_keys, count, key)
        trace.write(new_order, count, order.load(row * length + position))
    return Loop(trace, _radix_pass_with_numpy)


def _radix_pass_with_numpy(addresses: Sequence[int], tasks: int, scalars: list[int]) -> None:
    """NumPy needs no counts to move the elements."""
    length, blocks, _, shift = scalars
    if addresses[2:]:
        layout = Layout.dense(INT64, (tasks // blocks, length))
        keys, order, new_keys, new_order = (raw_array(addresses[at], layout) for at in (0, 2, 3, 4))
        places = np.argsort(keys >> shift & (1 << _DIGIT_BITS) - 1, kind="stable")
        new_keys[...], new_order[...] = (np.take_along_axis(x, places, 1) for x in (keys, order))


def radix_sort(keys: View, bits: int) -> tuple[View, View]:
    """Dense rows of keys, sorted by their lowest bits in linear time, and the positions that they came from.

    The given keys are overwritten.
    """
    device, layout = keys.device, keys.layout
    length = layout.shape[-1]
    rows, blocks, steps = layout.size // length, -(-length // _BLOCK), min(length, _BLOCK)
    order = dense_copy(broadcast_to(counting(keys.device, length), layout.shape, "the keys"))
    new_keys, new_order = allocate(device, layout), allocate(device, layout)
    counts = allocate(device, Layout.dense(INT64, (rows * blocks << _DIGIT_BITS,)))
    for shift in range(0, bits, _DIGIT_BITS):
        scalars, sizes = [length, blocks, steps, shift], (rows * blocks, steps, 1)
        fill(counts, 0)
        launch(_radix_pass(False), [keys, counts], scalars, sizes)
        ends = loops.cumulative(ADD, counts, 0, INT64)
        launch(_radix_pass(True), [keys, ends, order, new_keys, new_order], scalars, sizes)
        keys, new_keys, order, new_order = new_keys, keys, new_order, order
    return keys, order


def argsort(view: View, descending: bool = False) -> View:
    """Along the last axis."""
    keys, shape = _keys_of(view, descending), view.layout.shape
    if not keys.layout.size:
        return keys
    if (length := shape[-1]) > _SHORT:
        return radix_sort(keys, _key_bits(view.layout.dtype))[1]
    rows, positions = (
        keys.reshaped(Layout.dense(INT64, (keys.layout.size // length, length))),
        counting(keys.device, length),
    )
    spread = [sliced(rows, (slice(None), None)), sliced(rows, (..., None)), sliced(positions, (..., None))]
    (ranks,) = reductions.reduce(_ranking(), [broadcast_to(x, (*rows.layout.shape, length), "") for x in spread], (2,))
    # With the strided operand second, NVRTC 12 spills a register of this kernel for sm_70.
    (offsets,) = ADD((sliced(counting(keys.device, rows.layout.shape[0], length), (..., None)), ranks))
    order = allocate(keys.device, keys.layout)
    loops.scatter(order, loops.Places(offsets), dense_copy(broadcast_to(positions, shape, "")), are_distinct=True)
    return order


@cache
def _searching(is_right: bool) -> Loop:
    """Arrays: the sorted keys, the keys to find, and their places, of which each step settles one bit."""
    trace = LoopTrace()
    keys, wanted, places = (trace.table(INT64) for _ in range(3))
    length, top = trace.scalar(INT64), trace.scalar(INT64)
    place, key = places.load(trace.task), wanted.load(trace.task)
    further = place + (top >> trace.step)
    before = keys.load(further - 1, further <= length)
    is_past = (further <= length) & (~_is_less(key, before) if is_right else _is_less(before, key))
    trace.write(places, trace.task, where(is_past, further, place))
    return Loop(trace)


def searchsorted(sorted_values: View, values: View, is_right: bool) -> View:
    """Both have one dtype."""
    places, length = allocate(values.device, Layout.dense(INT64, values.layout.shape)), sorted_values.layout.size
    fill(places, 0)
    arrays, steps = [_keys_of(sorted_values), _keys_of(values), places], length.bit_length()
    launch(_searching(is_right), arrays, [length, 1 << steps >> 1], (places.layout.size, steps, 1))
    return places
