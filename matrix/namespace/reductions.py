"""Sums, statistics and running totals."""

from __future__ import annotations

import builtins
import math
from typing import Any

from ...kernels.dtypes import BOOL, FLOATS, arithmetic, as_dtype, promote
from .. import functions
from ..matrix import Axis, Matrix, asmatrix, into, wrap
from ..ops import loops, reductions
from ..ops.arithmetic import ADD, MULTIPLY, Builtin
from ..ops.operands import check_dtype
from .arguments import along, as_arrays, asarray, one_axis, shape_of, with_axis
from .making import full_like

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "diff", "logsumexp", "max", "mean", "min", "prod", "softmax", "std", "sum", "trace", "var",
]  # fmt: skip


def sum(a: Any, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Matrix:
    return asarray(a).sum(axis, dtype, out, keepdims)


def mean(a: Any, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Matrix:
    return asarray(a).mean(axis, dtype, out, keepdims)


def min(a: Any, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Matrix:
    return asarray(a).min(axis, out, keepdims)


def max(a: Any, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Matrix:
    return asarray(a).max(axis, out, keepdims)


amin, amax = min, max


def argmin(a: Any, axis: Axis = None, out: Any = None, *, keepdims: bool = False) -> Matrix:
    return asarray(a).argmin(axis, out, keepdims=keepdims)


def argmax(a: Any, axis: Axis = None, out: Any = None, *, keepdims: bool = False) -> Matrix:
    return asarray(a).argmax(axis, out, keepdims=keepdims)


def _for_out(a: Any, dtype: Any, out: Any) -> Any:
    """Without a dtype, NumPy computes in that of `out` where it is the wider one."""
    if dtype is not None or out is None:
        return dtype
    return promote(reductions.summed_dtype(asarray(a).dtype), asmatrix(out).dtype)


def prod(a: Any, axis: Axis = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Matrix:
    dtype = _for_out(array := asarray(a), dtype, out)
    result = reductions.summed_dtype(array.dtype) if dtype is None else as_dtype(dtype)
    return array._reduced(reductions.plain("prod", array.dtype, result), axis, keepdims, out)


def any(a: Any, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Matrix:
    return (array := asarray(a))._reduced(reductions.plain("any", array.dtype, BOOL), axis, keepdims, out)


def all(a: Any, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Matrix:
    return (array := asarray(a))._reduced(reductions.plain("all", array.dtype, BOOL), axis, keepdims, out)


def count_nonzero(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Matrix:
    return asarray(a, BOOL).sum(axis, keepdims=keepdims)


def _widened(a: Any, dtype: Any = None) -> tuple[Matrix, Any]:
    """Floats to compute with, and the result's dtype. 16-bit floats are rounded only at the end."""
    result = reductions.averaged_dtype((a := asarray(a)).dtype) if dtype is None else as_dtype(dtype, FLOATS)
    return asarray(a, arithmetic(result)), result


def _variance(x: Matrix, axis: Axis, ddof: float, keepdims: bool, correction: float | None) -> Matrix:
    if correction is not None and ddof != 0:
        raise ValueError(f"correction: got {correction!r} beside ddof={ddof!r}, expected only one of the two")
    count = math.prod(x.shape[at] for at in reductions.as_axes(axis, x.ndim))
    deviations = x - x.mean(axis, keepdims=True)
    freedom = builtins.max(count - float(ddof if correction is None else correction), 0.0)
    return (deviations * deviations).sum(axis, keepdims=keepdims) / freedom


def var(
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Matrix:
    x, result = _widened(a, dtype)
    return into(asarray(_variance(x, axis, ddof, keepdims, correction), result), out)


def std(
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Matrix:
    x, result = _widened(a, dtype)
    variance = _variance(x, axis, ddof, keepdims, correction)
    # Choosing the zero makes the gradient zero there, where that of the root is infinite.
    return into(asarray(functions.where(variance == 0, 0, functions.sqrt(variance)), result), out)


def logsumexp(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Matrix:
    """log(sum(exp(a))), without overflow."""
    x, result = _widened(a)
    peak = x._reduced(reductions.plain("max", x.dtype, x.dtype), axis, True, None)
    # Subtracting an infinite peak would give NaN.
    peak = functions.where(abs(peak) < math.inf, peak, 0)
    total = functions.log(functions.exp(x - peak).sum(axis, keepdims=keepdims))
    return asarray(total + peak.reshape(total.shape), result)


def softmax(x: Any, axis: Axis = -1) -> Matrix:
    """exp(x) over its sum along the axes, without overflow."""
    return functions.softmax(asarray(x), axis)


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Matrix:
    return sum(asarray(a).diagonal(offset, axis1, axis2), -1, dtype, out)


def accumulate(operation: Builtin, a: Any, axis: int | None, dtype: Any) -> Matrix:
    a, axis = with_axis(asarray(a), axis)
    usual = reductions.summed_dtype(a.dtype) if operation in (ADD, MULTIPLY) else a.dtype
    check_dtype(a.device, result := usual if dtype is None else as_dtype(dtype), "dtype")
    return wrap(loops.cumulative(operation, a._view, axis, result))


def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Matrix:
    return into(accumulate(ADD, a, axis, _for_out(a, dtype, out)), out)


def cumprod(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> Matrix:
    return into(accumulate(MULTIPLY, a, axis, _for_out(a, dtype, out)), out)


def _cumulative(operation: Builtin, x: Matrix, axis: int | None, dtype: Any, initial: int | None) -> Matrix:
    if axis is None and x.ndim > 1:
        raise ValueError(f"axis: got None for shape {x.shape}, expected the axis along which to go")
    result = accumulate(operation, x, axis, dtype)
    if initial is None:
        return result
    at = one_axis(axis or 0, result.ndim)
    first = full_like(result, initial, shape=(*result.shape[:at], 1, *result.shape[at + 1 :]))
    return functions.concatenate([first, result], at)


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Matrix:
    return into(_cumulative(ADD, asarray(x), axis, _for_out(x, dtype, out), 0 if include_initial else None), out)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Matrix:
    return into(_cumulative(MULTIPLY, asarray(x), axis, _for_out(x, dtype, out), 1 if include_initial else None), out)


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Matrix:
    x, (n,) = asarray(a), shape_of(n, "n")
    axis = one_axis(axis, x.ndim)
    if n and (prepend is not None or append is not None):
        parts = as_arrays("diff", [part for part in (prepend, x, append) if part is not None])
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = functions.concatenate([part if part.ndim else part.broadcast_to(edge) for part in parts], axis)
    for _ in range(builtins.min(n, x.shape[axis])):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x
