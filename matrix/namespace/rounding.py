"""Limiting and rounding values, and comparing them within a tolerance."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOATS
from ...kernels.ir.graph import Value
from .. import functions
from ..matrix import Matrix, into
from .arguments import as_arrays, asarray, whole
from .dtypes import finfo
from .ufuncs import elementwise, isfinite, isnan, maximum, minimum, positive, rint

__all__ = ["allclose", "around", "array_equal", "array_equiv", "clip", "isclose", "nan_to_num", "round"]


def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("clip: got min= or max= beside a_min or a_max, expected only one of the two pairs")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if isinstance(a, Matrix) and a.dtype.kind in "iu":
        # As in NumPy, a Python integer beyond the dtype's range is no limit at all.
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    if low is None:
        return positive(a, out=out) if high is None else minimum(a, high, out=out)
    if high is None:
        return maximum(a, low, out=out)
    return elementwise(functions.clip, "clip", [a, low, high], out)


def _round(decimals: int, x: Any, out: Any = None) -> Any:
    is_float = x.is_float if isinstance(x, Value) else x.dtype in FLOATS
    if decimals >= 0 and not is_float:
        return positive(x, out=out)
    if decimals == 0:
        return rint(x, out=out)
    # These are NumPy's steps, in its order, which decides what happens near a tie.
    scale = float(f"1e{max(decimals, -decimals)}")
    result = rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale
    return into(result if is_float else result.astype(x.dtype), out)


def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    return elementwise(partial(_round, whole(decimals, "decimals")), "round", [a], out)


around = round


def nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Matrix:
    result = x = asarray(x)
    if x.dtype in FLOATS:
        largest = float(finfo(x.dtype).max)
        for is_special, value in (
            (x != x, nan),
            (x == np.inf, largest if posinf is None else posinf),
            (x == -np.inf, -largest if neginf is None else neginf),
        ):
            result = functions.where(is_special, float(value), result)
    return into(result, x) if not copy else x.copy() if result is x else result


def isclose(a: Any, b: Any, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> Any:
    def compare(x: Any, y: Any, out: None = None) -> Any:
        y = y * 1.0
        is_close = ((abs(x - y) <= atol + rtol * abs(y)) & isfinite(y)) | (x == y)
        return is_close | (isnan(x) & isnan(y)) if equal_nan else is_close

    return elementwise(compare, "isclose", [a, b])


def allclose(a: Any, b: Any, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    x, y = as_arrays("array_equal", [a1, a2])
    return x.shape == y.shape and bool(((x == y) | (isnan(x) & isnan(y)) if equal_nan else x == y).all())


def array_equiv(a1: Any, a2: Any) -> bool:
    x, y = as_arrays("array_equiv", [a1, a2])
    return all(1 in pair or pair[0] == pair[1] for pair in zip(x.shape[::-1], y.shape[::-1])) and bool((x == y).all())
