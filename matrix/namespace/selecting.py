"""Choosing elements by indices and conditions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...devices.interop.foreign import is_device_array
from ...kernels.dtypes import BOOL, FLOAT64, INT64
from .. import functions
from ..matrix import Matrix, asmatrix, into, wrap
from ..ops import indexing, selection
from .arguments import along, as_arrays, asarray, beside, check_choice, shape_of, with_axis
from .making import zeros
from .ufuncs import add, elementwise

__all__ = ["bincount", "nonzero", "put_along_axis", "take", "take_along_axis", "where"]


def _as_integers(indices: Any) -> Any:
    """As an index, bools would be a mask."""
    if not is_device_array(indices):
        indices = np.asarray(indices, None if np.size(indices) else INT64)
    elif not isinstance(indices, Matrix):
        indices = asmatrix(indices)
    return indices.astype(INT64) if indices.dtype == BOOL else indices


def _source(a: Any, indices: Any) -> Matrix:
    """A list goes to the device of its indices."""
    return as_arrays("take", [a, indices] if isinstance(indices, Matrix) else [a])[0]  # type: ignore[no-any-return]


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Matrix:
    check_choice(mode, "mode", ("raise", "wrap", "clip"))
    (a, axis), indices = with_axis(_source(a, indices), axis), _as_integers(indices)
    if mode != "raise" and (length := a.shape[axis]) and indices.dtype.kind in "iu":
        indices = beside(indices, a, INT64)
        indices = indices % length if mode == "wrap" else functions.clip(indices, 0, length - 1)
    result = a[along(axis, indices)]
    return into(result.copy() if indexing.is_basic(indices) else result, out)


def _index_along(a: Matrix, indices: Any, axis: int) -> tuple[Any, ...]:
    indices = indices if is_device_array(indices) else np.asarray(indices)
    if len(indices.shape) != a.ndim or str(indices.dtype).endswith("bool"):
        raise ValueError(f"indices: got {indices.dtype} of shape {indices.shape}, expected integers on {a.ndim} axes")
    return indexing.index_along(a._view, indices, axis)


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Matrix:
    a, axis = with_axis(_source(arr, indices), axis)
    return a[_index_along(a, indices, axis)]


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    target = asmatrix(arr)
    a, at = with_axis(target, axis)
    a[_index_along(a, indices, at)] = values
    if axis is None:
        # The flat array may have been a copy.
        target[...] = a.reshape(target.shape)


def nonzero(a: Any) -> tuple[Matrix, ...]:
    """The indices of the elements that are not zero. Counting them waits for the device."""
    if not (a := asarray(a)).ndim:
        raise ValueError("a: got an array with no axes, expected at least one")
    return tuple(map(wrap, selection.nonzero(a._view)))


def where(condition: Any, x: Any = None, y: Any = None, /) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise ValueError("where: got only one of x and y, expected both or neither")
    return elementwise(functions.where, "where", [condition, x, y])


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Matrix:
    """How often each whole number occurs. Finding the largest waits for the device."""
    x, *given = as_arrays("bincount", [x] if weights is None else [x, weights])
    if x.ndim != 1 or any(each.shape != x.shape for each in given):
        raise ValueError(f"bincount: got shapes {[each.shape for each in (x, *given)]}, expected vectors of one length")
    x = _as_integers(x)
    if x.size and x.min() < 0:
        raise ValueError(f"x: got {x.min().item()}, expected whole numbers from 0")
    length = max(int(x.max()) + 1 if x.size else 0, *shape_of(minlength, "minlength"))
    result = zeros(length, FLOAT64 if given else INT64, device=x.device)
    if x.size:
        add.at(result, x, given[0] if given else 1)
    return result
