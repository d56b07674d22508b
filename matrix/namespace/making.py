"""New arrays. All but `linspace` are computed on their device."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from ...devices.registry import get_device
from ...kernels.dtypes import BOOL, FLOAT64, FLOATS, INT64, arithmetic, as_dtype
from .. import functions
from ..matrix import DeviceName, Matrix, wrap
from ..ops import indexing
from ..ops.reductions import averaged_dtype
from ..ops.values import host_values
from .arguments import ORDERS, as_arrays, asarray, check_choice, shape_of, whole

__all__ = [
    "arange", "diag", "empty", "empty_like", "eye", "full", "full_like", "identity", "linspace", "meshgrid", "ones",
    "ones_like", "tri", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def empty(shape: Any, dtype: Any = None, order: str = "C", *, device: DeviceName = None) -> Matrix:
    check_choice(order, "order", ORDERS)
    return Matrix.empty(shape_of(shape), FLOAT64 if dtype is None else dtype, device)


def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: DeviceName = None) -> Matrix:
    if isinstance(fill_value, Matrix):
        fill_value = asarray(fill_value, dtype, device=device)
        dtype, device = fill_value.dtype, fill_value.device
    result = empty(
        shape, host_values(fill_value, None, "fill_value").dtype if dtype is None else dtype, order, device=device
    )
    result[...] = fill_value
    return result


def zeros(shape: Any, dtype: Any = None, order: str = "C", *, device: DeviceName = None) -> Matrix:
    return full(shape, 0.0, dtype, order, device=device)


def ones(shape: Any, dtype: Any = None, order: str = "C", *, device: DeviceName = None) -> Matrix:
    return full(shape, 1.0, dtype, order, device=device)


def empty_like(
    prototype: Any, dtype: Any = None, order: str = "K", *, shape: Any = None, device: DeviceName = None
) -> Matrix:
    like = prototype if isinstance(prototype, np.ndarray) else asarray(prototype)
    home = like.device if device is None and isinstance(like, Matrix) else device
    return empty(like.shape if shape is None else shape, like.dtype if dtype is None else dtype, order, device=home)


def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None, device: DeviceName = None
) -> Matrix:
    result = empty_like(a, dtype, order, shape=shape, device=device)
    result[...] = fill_value
    return result


def zeros_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None, device: DeviceName = None) -> Matrix:
    return full_like(a, 0, dtype, order, shape=shape, device=device)


def ones_like(a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None, device: DeviceName = None) -> Matrix:
    return full_like(a, 1, dtype, order, shape=shape, device=device)


def _finite(value: Any, argument: str) -> Any:
    value = float(value) if isinstance(value, Matrix) and value.dtype in FLOATS else value
    number = value.item() if getattr(value, "shape", None) == () and not isinstance(value, np.floating) else value
    if not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise ValueError(f"{argument}: got {value!r}, expected a finite number")
    return number


def arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: DeviceName = None) -> Matrix:
    given = (0, start) if stop is None else (start, stop)
    device = device or next((x.device for x in (*given, step) if isinstance(x, Matrix)), None)
    start, stop, step = map(_finite, (*given, 1 if step is None else step), ("start", "stop", "step"))
    if step == 0:
        raise ValueError("step: got 0, expected another number")
    is_whole = all(isinstance(x, int) for x in (start, stop, step))
    dtype = as_dtype((INT64 if is_whole else FLOAT64) if dtype is None else dtype)
    count = max(-((start - stop) // step) if is_whole else math.ceil((stop - start) / step), 0)
    result = wrap(indexing.counting(get_device(device), shape_of(count, "the length")[0]))
    if dtype == INT64 and is_whole and (start, step) == (0, 1):
        return result
    # As in NumPy, the step is the difference of the first two elements, once they have the dtype.
    ends = host_values([start, start + step][: max(min(count, 2), 1)], dtype, "start and step")
    first, second = ends.astype(computed := arithmetic(dtype) if dtype in FLOATS else INT64)[[0, -1]]
    with np.errstate(all="ignore"):
        result = asarray(result, computed) * (second - first) + first
    result[:1], result[1:2] = first, second
    return asarray(result, dtype)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    *,
    device: DeviceName = None,
) -> Any:
    """Evenly spaced values. Between numbers NumPy computes them, since it uses float64, which some devices lack."""
    (num,) = shape_of(whole(num, "num"), "num")
    if isinstance(start, Matrix) or isinstance(stop, Matrix):
        start, stop = as_arrays("linspace", [start, stop], keep_numbers=True)
        # The difference of integers could wrap.
        start, stop = (asarray(x, averaged_dtype(x.dtype)) if isinstance(x, Matrix) else x for x in (start, stop))
        step = (stop - start) / max(num - 1 if endpoint else num, 1)
        result = arange(num, dtype=step.dtype, device=step.device)[(..., *[None] * step.ndim)] * step + start
        if endpoint and num > 1:
            result[-1] = stop
        if dtype is not None and as_dtype(dtype) not in FLOATS:
            result = result // 1
        result = asarray(result, dtype, device=device)
    else:
        is_float = dtype is None or as_dtype(dtype) in FLOATS
        values, step = np.linspace(
            start, stop, num, endpoint, retstep=True, dtype=None if is_float else as_dtype(dtype)
        )
        result = Matrix(values, dtype, device)
    return (result, step) if retstep else result


def _rows_and_columns(N: int, M: int | None, k: int, device: DeviceName) -> tuple[Matrix, Matrix]:
    rows, columns = shape_of((N, N if M is None else M), "N and M")
    return arange(rows, device=device)[:, None] + whole(k, "k"), arange(columns, device=device)


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, order: str = "C", *, device: DeviceName = None
) -> Matrix:
    rows, columns = _rows_and_columns(N, M, k, device)
    return asarray(rows == columns, FLOAT64 if dtype is None else dtype, order)


def identity(n: int, dtype: Any = None, *, device: DeviceName = None) -> Matrix:
    return eye(n, dtype=dtype, device=device)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: DeviceName = None) -> Matrix:
    rows, columns = _rows_and_columns(N, M, k, device)
    return asarray(rows >= columns, FLOAT64 if dtype is None else dtype)


def _lower(m: Matrix, k: int) -> Matrix:
    if not m.ndim:
        raise ValueError("m: got an array with no axes, expected a matrix")
    return tri(m.shape[-2:][0], m.shape[-1], k, BOOL, device=m.device)


def tril(m: Any, k: int = 0) -> Matrix:
    return functions.where(_lower(m := asarray(m), k), m, False)  # type: ignore[no-any-return]


def triu(m: Any, k: int = 0) -> Matrix:
    return functions.where(_lower(m := asarray(m), whole(k, "k") - 1), False, m)  # type: ignore[no-any-return]


def diag(v: Any, k: int = 0) -> Matrix:
    v, k = asarray(v), whole(k, "k")
    if v.ndim == 2:
        return v.diagonal(k)  # type: ignore[no-any-return]
    if v.ndim != 1:
        raise ValueError(f"v: got shape {v.shape}, expected a vector or a matrix")
    result = zeros((side := v.size + abs(k)) ** 2, v.dtype, device=v.device)
    result[max(k, -k * side) :: side + 1][: v.size] = v
    return result.reshape(side, side)


def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Matrix, ...]:
    check_choice(indexing, "indexing", ("xy", "ij"))
    places = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    vectors = as_arrays("meshgrid", xi) if xi else []
    grids = [x.reshape([-1 if axis == at else 1 for axis in range(len(xi))]) for x, at in zip(vectors, places)]
    if not sparse:
        grids = [grid.broadcast_to([vectors[at].size for at in places]) for grid in grids]
    return tuple(grid.copy() if copy else grid for grid in grids)
