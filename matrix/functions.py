"""Functions on Matrix. The elementwise ones also work on the traced values inside a kernel."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from ..devices.runtime.checks import check_count
from ..devices.runtime.view import View
from ..kernels.ir.graph import TraceError, Value, is_tracing
from .matrix import Axis, Matrix, apply, asmatrix, wrap
from .ops import arithmetic, indexing, reductions
from .ops.arithmetic import Builtin
from .ops.operands import gather_operands


def apply_or_trace(operation: Builtin, items: Sequence[Any], out: Any) -> Any:
    is_traced = any(isinstance(item, Value) for item in items)
    if not is_traced and not (is_tracing() and all(isinstance(item, numbers.Real) for item in items)):
        return apply(operation, items, out)
    if out is not None:
        raise TraceError(f"{operation.name} takes no out= inside a kernel; return the value")
    return operation.function(*items)


def _check_untraced(name: str, items: Sequence[Any]) -> None:
    if any(isinstance(item, Value) for item in items):
        raise TraceError(f"a kernel sees one element of each argument, so call {name} outside and pass its result in")


def add(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a + b`."""
    return apply_or_trace(arithmetic.ADD, (a, b), out)


def subtract(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a - b`."""
    return apply_or_trace(arithmetic.SUBTRACT, (a, b), out)


def multiply(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a * b`."""
    return apply_or_trace(arithmetic.MULTIPLY, (a, b), out)


def divide(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a / b`."""
    return apply_or_trace(arithmetic.DIVIDE, (a, b), out)


def power(base: Any, exponent: Any, *, out: Any = None) -> Any:
    """`base ** exponent`."""
    return apply_or_trace(arithmetic.POWER, (base, exponent), out)


def minimum(a: Any, b: Any, *, out: Any = None) -> Any:
    """The smaller of each pair. NaN wins, and -0 is smaller than +0."""
    return apply_or_trace(arithmetic.MINIMUM, (a, b), out)


def maximum(a: Any, b: Any, *, out: Any = None) -> Any:
    """The larger of each pair. NaN wins, and +0 is larger than -0."""
    return apply_or_trace(arithmetic.MAXIMUM, (a, b), out)


def clip(x: Any, low: Any = None, high: Any = None, *, out: Any = None) -> Any:
    """`x` limited to [low, high]; either may be None."""
    if low is None and high is None:
        return apply_or_trace(arithmetic.POSITIVE, (x,), out)
    if low is None or high is None:
        return minimum(x, high, out=out) if low is None else maximum(x, low, out=out)
    return apply_or_trace(arithmetic.CLIP, (x, low, high), out)


def where(condition: Any, a: Any, b: Any, *, out: Any = None) -> Any:
    """`a` where the condition holds, and `b` elsewhere."""
    return apply_or_trace(arithmetic.WHERE, (condition, a, b), out)


def abs(x: Any, *, out: Any = None) -> Any:
    """The magnitude."""
    return apply_or_trace(arithmetic.ABSOLUTE, (x,), out)


def sqrt(x: Any, *, out: Any = None) -> Any:
    """The square root, correctly rounded on exact devices."""
    return apply_or_trace(arithmetic.SQRT, (x,), out)


def exp(x: Any, *, out: Any = None) -> Any:
    """e to the power `x`."""
    return apply_or_trace(arithmetic.EXP, (x,), out)


def log(x: Any, *, out: Any = None) -> Any:
    """The natural logarithm."""
    return apply_or_trace(arithmetic.LOG, (x,), out)


def tanh(x: Any, *, out: Any = None) -> Any:
    """The hyperbolic tangent."""
    return apply_or_trace(arithmetic.TANH, (x,), out)


def softmax(x: Any, axis: Axis = -1) -> Matrix:
    """exp(x) over its sum along the axes, without overflow."""
    _check_untraced("softmax", [x])
    view = asmatrix(x)._view
    return wrap(reductions.softmax(view, reductions.as_axes(axis, len(view.layout.shape))))


def concatenate(arrays: Iterable[Any], axis: int = 0) -> Matrix:
    """A copy of the arrays, joined along an axis that they all have."""
    items = list(arrays)
    _check_untraced("concatenate", items)
    views = gather_operands("concatenate", items) if items else []
    if not views or not all(type(view) is View for view in views):
        raise ValueError("concatenate: got no arrays or a number, expected arrays with at least one axis")
    return wrap(indexing.concatenate(views, axis))


def one_hot(labels: Any, classes: int, dtype: object = "float32") -> Matrix:
    """A last axis of length `classes`, with 1 at each label. Checking the labels waits for the device."""
    _check_untraced("one_hot", [labels])
    view = indexing.whole_numbers(labels, None, 0, check_count(classes, "classes", 1), "labels")
    out = Matrix.empty((*view.layout.shape, classes), dtype, view.device)
    arithmetic.EQUAL([indexing.sliced(view, (..., None)), indexing.counting(view.device, classes)], [out._view])
    return out
