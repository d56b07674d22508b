"""Sums, extremes, norms, statistics and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..kernels.dtypes import Array
from ..matrix.functions import softmax
from ..matrix.matrix import Matrix
from .case import Case
from .floats import FORMATS, computed_in, rounded, widened
from .samples import DTYPES, FLOATS, ordinary
from .trial import Bound, Trial

#: At the size of the sum of the terms' magnitudes.
SUM = Bound(4, 8)
_SOFTMAX = Bound(8, 16)


class _Arrangement(NamedTuple):
    shape: tuple[int, ...]
    axis: int | tuple[int, ...] | None
    index: Any = ...


# The arrangements of one name share their kernels. Beyond 8,192 values a reduction takes two passes.
_ARRANGEMENTS = {
    "rows": [
        *(_Arrangement((11, length), 1) for length in (1, 2, 5, 31, 127, 128, 129, 1021, 8192)),
        _Arrangement((0, 7), 1),
        _Arrangement((301, 3, 7), (1, 2)),
        _Arrangement((13, 67), None),
    ],
    "long": [_Arrangement((11, 8193), 1), _Arrangement((7, 2861), None)],
    "columns": [_Arrangement((67, 263), 0), _Arrangement((2, 5), 0)],
    "scattered": [_Arrangement((9, 11, 67), (0, 2), np.s_[::-1, :, 1::2]), _Arrangement((8209, 5), 0)],
}
_QUICK = {
    "float32-sum-rows", "float32-sum-long", "float32-sum-columns", "float16-mean-rows", "int8-min-rows",
    "float32-max-rows", "bfloat16-argmax-long", "uint8-argmin-rows", "float32-norm2-rows", "float64-stats-rows",
    "float32-softmax-rows", "int32-norm1-rows", "float16-norminf-rows",
}  # fmt: skip


def _values(trial: Trial, dtype: str, arrangement: _Arrangement) -> Array:
    values = ordinary(trial, dtype, arrangement.shape)
    if dtype in FLOATS and arrangement.axis == 1 and values.shape[0] == 11:
        form = FORMATS[dtype]
        values[1, -1] = values[2, 0] = values[2, -1] = np.nan
        values[3, -1], values[4, 0] = np.inf, -np.inf
        values[5, -1], values[6, -1] = 3, -3
        values[7] = 1.5
        # Squares of these overflow and underflow.
        values[8] = rounded(widened(values[8]) * form.largest**0.6 / 512, dtype)
        values[9] = rounded(widened(values[9]) * form.smallest_normal**0.6, dtype)
    return values


def _real(dtype: str) -> str:
    return dtype if dtype in FLOATS else "float64"


def _sum(trial: Trial, label: str, x: Matrix, values: Array, axis: Any) -> None:
    dtype, wide = values.dtype.name, widened(values)
    if dtype in FLOATS:
        trial.close(label, x.sum(axis), wide.sum(axis), dtype, SUM, scale=np.abs(wide).sum(axis))
    else:
        trial.equal(label, x.sum(axis), values.sum(axis, np.int64))


def _mean(trial: Trial, label: str, x: Matrix, values: Array, axis: Any) -> None:
    wide = widened(values)
    trial.close(label, x.mean(axis), wide.mean(axis), _real(values.dtype.name), SUM, scale=np.abs(wide).mean(axis))


def _extreme(trial: Trial, label: str, x: Matrix, values: Array, axis: Any, name: str) -> None:
    comparable = values.astype(np.float64) if values.dtype.name in FLOATS else values
    trial.equal(label, getattr(x, name)(axis), np.asarray(getattr(comparable, name)(axis)).astype(values.dtype))


def _place(trial: Trial, label: str, x: Matrix, values: Array, axis: Any, name: str) -> None:
    comparable, along = values.astype(np.float64) if values.dtype.name in FLOATS else values, axis
    if isinstance(axis, tuple):
        moved = np.moveaxis(comparable, axis, range(-len(axis), 0))
        comparable, along = moved.reshape(*moved.shape[: -len(axis)], -1), -1
    trial.equal(label, getattr(x, name)(axis), np.asarray(getattr(comparable, name)(along), np.int64))


def _length(sizes: Array, axis: Any) -> Array:
    peak = sizes.max(axis, keepdims=True)
    peak = np.where((peak > 0) & np.isfinite(peak), peak, 1)
    return np.asarray(np.sqrt(np.square(sizes / peak).sum(axis, keepdims=True)) * peak).squeeze(axis)


def _norm(trial: Trial, label: str, x: Matrix, values: Array, axis: Any, order: float) -> None:
    sizes = np.abs(widened(values))
    expected = sizes.sum(axis) if order == 1 else _length(sizes, axis) if order == 2 else sizes.max(axis)
    trial.close(label, x.norm(order, axis), expected, _real(values.dtype.name), SUM)


def _stats(trial: Trial, label: str, x: Matrix, values: Array, axis: Any) -> None:
    dtype = values.dtype.name
    real = computed_in(dtype if dtype in FLOATS or not trial.float64 else "float64")
    for part, array in zip(x, values) if axis == 1 else [(x, values)]:
        stats, wide = part.stats(), widened(array)
        sizes = np.abs(wide)
        trial.equal(f"min and max, {label}", np.array(stats[:2], float), np.array([wide.min(), wide.max()], float))
        expected, scale = [wide.mean(), sizes.sum(), _length(sizes, None)], [sizes.mean(), 0, 0]
        # The numpy device would sum integers in float64 where this one cannot.
        is_comparable = dtype in FLOATS or trial.float64
        got = np.array(stats[2:]).astype(real)
        trial.close(f"mean, l1 and l2, {label}", got, expected, real, SUM, scale=scale, bits=is_comparable)


def _softmax(trial: Trial, label: str, x: Matrix, values: Array, axis: Any) -> None:
    wide = widened(values)
    weights = np.exp(wide - wide.max(axis, keepdims=True))
    expected = weights / weights.sum(axis, keepdims=True)
    trial.close(label, softmax(x, axis), expected, _real(values.dtype.name), _SOFTMAX)


_REDUCTIONS: dict[str, Callable[[Trial, str, Matrix, Array, Any], None]] = {
    "sum": _sum,
    "mean": _mean,
    **{name: partial(_extreme, name=name) for name in ("min", "max")},
    **{name: partial(_place, name=name) for name in ("argmin", "argmax")},
    **{f"norm{order}": partial(_norm, order=order) for order in (1, 2, math.inf)},
    "stats": _stats,
    "softmax": _softmax,
}


def _reduce(trial: Trial, dtype: str, reduction: str, arranged: str) -> None:
    for number, arrangement in enumerate(_ARRANGEMENTS[arranged]):
        shape, axis, index = arrangement
        values = _values(trial, dtype, arrangement)
        label = f"{reduction} of shape {shape} along {axis}"
        _REDUCTIONS[reduction](trial, label, trial.put(values, number % 3)[index], values[index], axis)
    if (reduction, arranged) == ("sum", "rows"):
        nothing = ordinary(trial, dtype, (3, 0))
        _sum(trial, "sum of nothing", trial.put(nothing), nothing, 1)


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        for reduction in _REDUCTIONS:
            gives_floats = reduction.startswith(("mean", "norm", "softmax"))
            float64 = (_real(dtype) if gives_floats else dtype) == "float64"
            # How a kernel walks through memory depends little on what it loads, so a few dtypes take every walk.
            for arranged in _ARRANGEMENTS if dtype in ("float32", "bfloat16", "int64") else ("rows", "long"):
                name = f"{dtype}-{reduction}-{arranged}"
                check = partial(_reduce, dtype=dtype, reduction=reduction, arranged=arranged)
                yield Case("reductions", name, check, quick=name in _QUICK, float64=float64)
