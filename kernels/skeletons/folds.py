"""The ways in which reductions combine values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..dtypes import FLOAT32, FLOAT64, INT64, DType
from ..ir.graph import Value, constant, sqrt, where
from ..math.functions import maximum, minimum
from .reduce import Fold, Totals


def _pairwise(operation: Callable[[Value, Value], Value]) -> Callable[[Totals, Totals], Totals]:
    return lambda left, right: [operation(a, b) for a, b in zip(left, right)]


def sums(dtype: DType, count: int = 1) -> Fold:
    return Fold([constant(0, dtype)] * count, _pairwise(Value.__add__))


def products(dtype: DType) -> Fold:
    return Fold([constant(1, dtype)], _pairwise(Value.__mul__))


def either(dtype: DType) -> Fold:
    return Fold([constant(0, dtype)], _pairwise(operator.or_))


def extreme(dtype: DType, largest: bool) -> Fold:
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Fold([constant(low if largest else high, dtype)], _pairwise(maximum if largest else minimum))


def place_of_extreme(dtype: DType, largest: bool) -> Fold:
    """Totals: a value and its position. As in NumPy, the first NaN wins, and then the first of equal values."""

    def combine(left: Totals, right: Totals) -> Totals:
        (a, i), (b, j) = left, right
        is_better = ((a > b) if largest else (a < b)) | ((a != a) & (b == b))
        is_tied = (a == b) | ((a != a) & (b != b))
        keep = is_better | (is_tied & (i < j))
        return where(keep, a, b), where(keep, i, j)

    return Fold([*extreme(dtype, largest).identity, constant(2**63 - 1, INT64)], combine)


def together(*folds: Fold) -> Fold:
    def combine(left: Totals, right: Totals) -> Totals:
        result: list[Value] = []
        for fold in folds:
            own = slice(len(result), len(result) + len(fold.identity))
            result += fold.combine(left[own], right[own])
        return result

    return Fold([value for fold in folds for value in fold.identity], combine)


class _Ranges(NamedTuple):
    edge: float
    down: float
    up: float


# Blue's method: squares are summed in three ranges, each scaled so that it can neither overflow nor underflow.
_RANGES = {FLOAT32: _Ranges(2.0**40, 2.0**-86, 2.0**88), FLOAT64: _Ranges(2.0**480, 2.0**-540, 2.0**600)}


def squares(x: Value) -> Totals:
    """One element's part in `sums(dtype, 3)`."""
    edge, down, up = _RANGES[x.dtype]
    is_large, is_small = abs(x) > edge, abs(x) < 1 / edge
    scaled = x * where(is_large, constant(down, x.dtype), where(is_small, constant(up, x.dtype), 1))
    square = scaled * scaled
    return where(is_large, square, 0), where(is_large | is_small, 0, square), where(is_small, square, 0)


def root_of_squares(totals: Totals) -> tuple[Value, Value]:
    """The norm as a root and a power of two to multiply it by. The root is finite if every element was."""
    large, medium, small = totals
    _, down, up = _RANGES[large.dtype]
    total = where(large != 0, large + medium * down * down, where(medium != 0, medium + small / up / up, small))
    factor = where(large != 0, 1 / down, where(medium != 0, 1, constant(1 / up, large.dtype)))
    return sqrt(total), factor
