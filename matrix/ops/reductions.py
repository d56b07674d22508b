"""Sums, extremes, norms and statistics over any axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from numpy.exceptions import AxisError

from ...devices.runtime.launch import launch
from ...devices.runtime.listening import primitive, unheard
from ...devices.runtime.memory import allocate_arena, as_host_array, download
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType, arithmetic
from ...kernels.ir.convert import convert
from ...kernels.ir.graph import Value, cast, where
from ...kernels.ir.trace import Trace
from ...kernels.layout import Layout, Shape
from ...kernels.math import functions
from ...kernels.skeletons import folds
from ...kernels.skeletons.map import Map
from ...kernels.skeletons.reduce import POSITION, Fold, Reduction, Totals, count_chunks, keep
from .operands import check_dtype
from .values import is_whole

#: Up to so many integers in host memory take NumPy less time than a launch and a read take.
_FEW = 2**17


class Stats(NamedTuple):
    """A summary of all elements. If one is NaN, so is every field."""

    min: float
    max: float
    mean: float
    l1: float
    l2: float


def as_axes(axis: Any, rank: int, argument: str = "axis") -> Shape:
    """Axis numbers from 0, in the order given; None means all."""
    if axis is None:
        return tuple(range(rank))
    given = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(map(is_whole, given)):
        raise TypeError(f"{argument}: got {axis!r}, expected a whole number or a tuple of them")
    if not all(-rank <= item < rank for item in given):
        raise AxisError(f"{argument}: got {axis!r}, which is out of range for {rank} axes")
    axes = tuple(int(item) % rank for item in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{argument}: got {axis!r}, expected each axis once")
    return axes


@primitive
def reduce(
    reduction: Reduction, inputs: Sequence[View], axes: Shape, keepdims: bool = False, scalars: Sequence[Any] = ()
) -> list[View]:
    """Run a reduction over inputs of one shape."""
    device, shape = inputs[0].device, inputs[0].layout.shape
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape) if keepdims or axis not in axes)
    for slot, _ in reduction.only.outputs:
        check_dtype(device, slot.dtype, "this reduction")
    outputs = [allocate(device, Layout.dense(slot.dtype, kept)) for slot, _ in reduction.only.outputs]
    _run(reduction, inputs, axes, outputs, scalars)
    return outputs


def _to_numbers(reduction: Reduction, view: View) -> list[Any]:
    """Reduce all elements. Each read waits for the device, so the results share a buffer: a 64-bit word each."""
    dtypes = [slot.dtype for slot, _ in reduction.only.outputs]
    (words,) = allocate_arena(view.device, [Layout.dense(INT64, (len(dtypes),))])
    outputs = [words.reshaped(Layout.dense(dtype, ()), 8 * place) for place, dtype in enumerate(dtypes)]
    _run(reduction, [view], tuple(range(len(view.layout.shape))), outputs, ())
    return [word.view(dtype)[0].item() for word, dtype in zip(download(words)[:, None], dtypes)]


def _run(
    reduction: Reduction, inputs: Sequence[View], axes: Shape, outputs: list[View], scalars: Sequence[Any]
) -> None:
    device, shape = inputs[0].device, inputs[0].layout.shape
    length = math.prod([shape[axis] for axis in axes])
    if (chunks := count_chunks(length)) == 1:
        launch(reduction.only, [*inputs, *outputs], [*scalars, length], axes)
        return
    rows = outputs[0].layout.size
    partials = [allocate(device, Layout.dense(dtype, (rows, chunks))) for dtype in reduction.partial_dtypes]
    launch(reduction.first, [*inputs, *partials], scalars, axes)
    launch(reduction.second, partials + outputs, [length], (1,))


def check_not_empty(name: str, shape: Shape, axes: Shape) -> None:
    if any(shape[axis] == 0 for axis in axes):
        raise ValueError(f"{name}: got shape {shape} with nothing along a reduced axis, expected at least one element")


def summed_dtype(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else INT64


def averaged_dtype(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else FLOAT64


def accumulator(dtype: DType) -> DType:
    return INT32 if dtype == BOOL else arithmetic(dtype)


_FOLDS: dict[str, Callable[[DType], Fold]] = {
    "sum": folds.sums,
    "mean": folds.sums,
    "prod": folds.products,
    "min": partial(folds.extreme, largest=False),
    "max": partial(folds.extreme, largest=True),
    "any": folds.either,
    "all": folds.products,
}


def combining(kind: str, element: Callable[[Trace], Value], result: DType, traced: Any = None) -> Reduction:
    """A "sum", "mean", "prod", "min", "max", "any" or "all" of traced elements, stored as `result`."""
    total = accumulator(result)
    fold = _FOLDS[kind](total)

    def finish(trace: Trace, totals: Totals, length: Value) -> None:
        trace.table(result).store(totals[0] / cast(length, total) if kind == "mean" else totals[0])

    return _named(Reduction(lambda trace: [cast(element(trace), total)], fold, finish), kind, traced)


def _named(reduction: Reduction, name: str, traced: Any = None) -> Reduction:
    reduction.meaning = name, traced
    return reduction


@cache
def plain(kind: str, stored: DType, result: DType) -> Reduction:
    def element(trace: Trace) -> Value:
        value = trace.stream(stored).load()
        return convert(value, result) if result not in FLOATS and stored != result else value

    return combining(kind, element, result)


@cache
def partial_products(stored: DType, result: DType) -> Reduction:
    return combining("sum", lambda trace: trace.stream(stored).load(), result)


@cache
def place_of(stored: DType, largest: bool) -> Reduction:
    return Reduction(
        lambda trace: [cast(trace.stream(stored).load(), accumulator(stored)), POSITION],
        folds.place_of_extreme(accumulator(stored), largest),
        lambda trace, totals, _: trace.table(INT64).store(totals[1]),
    )


@cache
def norm(stored: DType, order: float) -> Reduction:
    return _named(_norm(stored, order), f"norm {order:g}")


def _norm(stored: DType, order: float) -> Reduction:
    result = averaged_dtype(stored)

    def element(trace: Trace) -> Value:
        return abs(cast(trace.stream(stored).load(), arithmetic(result)))

    def finish(trace: Trace, totals: Totals, _: Value) -> None:
        root, factor = folds.root_of_squares(totals)
        trace.table(result).store(root * factor)

    if order == 2:
        return Reduction(lambda trace: folds.squares(element(trace)), folds.sums(arithmetic(result), 3), finish)
    if order == 1:
        return combining("sum", element, result)
    largest = folds.extreme(arithmetic(result), True).combine
    fold = folds.sums(arithmetic(result))._replace(combine=largest)
    return Reduction(
        lambda trace: [element(trace)], fold, lambda trace, totals, _: trace.table(result).store(totals[0])
    )


@cache
def _stats(stored: DType, real: DType) -> Reduction:
    exact = accumulator(stored)

    def load(trace: Trace) -> Totals:
        value = cast(trace.stream(stored).load(), exact)
        x = cast(value, real)
        return [value, value, x, abs(x), *folds.squares(x)]

    def finish(trace: Trace, totals: Totals, _: Value) -> None:
        for value in (*totals[:4], *folds.root_of_squares(totals[4:])):
            trace.table(value.dtype).store(value)

    fold = folds.together(folds.extreme(exact, False), folds.extreme(exact, True), folds.sums(real, 5))
    return Reduction(load, fold, finish)


def stats(view: View) -> Stats:
    dtype, size = view.layout.dtype, view.layout.size
    if size == 0:
        return Stats(math.nan, math.nan, math.nan, 0.0, 0.0)
    real = arithmetic(dtype) if dtype in FLOATS else FLOAT64 if view.device.info.float64 else FLOAT32
    low, high, total, l1, root, factor = unheard(_to_numbers, _stats(dtype, real), view)
    return Stats(low, high, total / size, l1, root * factor)


@cache
def _softmax(stored: DType, result: DType) -> tuple[Reduction, Map, Map]:
    real = arithmetic(result)
    # Which zero or whether a NaN wins makes no difference here, and a plain comparison is one instruction.
    largest = folds.extreme(real, True)._replace(combine=lambda a, b: [where(a[0] > b[0], a[0], b[0])])
    peak = Reduction(lambda trace: [cast(trace.stream(stored).load(), real)], largest, lambda t, x, _: keep(t, x))
    weigh, divide = Trace(), Trace()
    weight = functions.exp(cast(weigh.stream(stored).load(), real) - weigh.stream(real).load())
    weigh.stream(real).store(weight)
    share = divide.stream(real).load() / divide.stream(real).load()
    divide.stream(result).store(share)
    return peak, Map(weigh), Map(divide)


@primitive
def softmax(view: View, axes: Shape) -> View:
    result, shape = averaged_dtype(view.layout.dtype), view.layout.shape
    peak, weigh, divide = _softmax(view.layout.dtype, result)

    def spread(reduction: Reduction, values: View) -> View:
        (reduced,) = reduce(reduction, [values], axes, keepdims=True)
        return reduced.reshaped(reduced.layout.broadcast(shape))

    peaks, weights = spread(peak, view), allocate(view.device, Layout.dense(real := arithmetic(result), shape))
    launch(weigh, [view, peaks, weights])
    out = weights if result == real else allocate(view.device, Layout.dense(result, shape))
    launch(divide, [weights, spread(plain("sum", real, real), weights), out])
    return out


@cache
def _limits(stored: DType) -> Reduction:
    def finish(trace: Trace, totals: Totals, _: Value) -> None:
        for value in totals:
            trace.table(INT64).store(value)

    fold = folds.together(*(folds.extreme(accumulator(stored), largest) for largest in (False, True)))
    return Reduction(lambda trace: [trace.stream(stored).load()] * 2, fold, finish)


def limits_on_device(view: View) -> list[View]:
    return reduce(_limits(view.layout.dtype), [view], tuple(range(len(view.layout.shape))))


def limits(view: View) -> tuple[int, int]:
    """The least and the greatest of some integers."""
    if view.device.info.memory == "host" and view.layout.size <= _FEW:
        values = as_host_array(view)
        return values.item(values.argmin()), values.item(values.argmax())
    low, high = _to_numbers(_limits(view.layout.dtype), view)
    return low, high
