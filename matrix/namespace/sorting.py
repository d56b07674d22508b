"""Sorting, searching and distinct values. Every sort is stable."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...kernels.dtypes import BOOL, INT64, promote
from ..matrix import Matrix, wrap
from ..ops import indexing, sorting
from .arguments import as_arrays, asarray, check_choice, with_axis
from .making import empty, ones
from .reductions import diff
from .selecting import nonzero
from .shapes import moveaxis

__all__ = [
    "argsort", "searchsorted", "sort", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip


def argsort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None, descending: bool = False
) -> Matrix:
    check_choice(kind, "kind", (None, "quicksort", "mergesort", "heapsort", "stable"))
    a, axis = with_axis(a := asarray(a), axis if a.ndim else None)
    return asarray(moveaxis(wrap(sorting.argsort(moveaxis(a, axis, -1)._view, descending)), -1, axis), order="C")


def sort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None, descending: bool = False
) -> Matrix:
    x, axis = with_axis(asarray(a), axis)
    return x[indexing.index_along(x._view, argsort(x, axis, kind, descending=descending)._view, axis)]


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Matrix:
    check_choice(side, "side", ("left", "right"))
    a, v = as_arrays("searchsorted", [a, v])
    if a.ndim != 1:
        raise ValueError(f"a: got shape {a.shape}, expected a vector")
    a, v = (asarray(x, promote(a.dtype, v.dtype)) for x in (a if sorter is None else a.take(sorter), v))
    return wrap(sorting.searchsorted(a._view, v._view, side == "right"))


class UniqueAllResult(NamedTuple):
    values: Matrix
    indices: Matrix
    inverse_indices: Matrix
    counts: Matrix


class UniqueCountsResult(NamedTuple):
    values: Matrix
    counts: Matrix


class UniqueInverseResult(NamedTuple):
    values: Matrix
    inverse_indices: Matrix


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct values, sorted. Counting them waits for the device."""
    flat = (ar := asarray(ar)).reshape(-1)
    values = flat[((order := argsort(flat))._view,)]
    is_first = ones(flat.size, BOOL, device=ar.device)
    # NaNs are last, and differ from each other.
    is_first[1:] = (values[1:] != values[:-1]) & (values[:-1] == values[:-1] if equal_nan else True)
    (starts,) = nonzero(is_first)
    results = [values[(starts._view,)]]
    if return_index:
        results.append(order[(starts._view,)])
    if return_inverse:
        inverse = empty(flat.size, INT64, device=ar.device)
        inverse[(order._view,)] = is_first.cumsum() - 1
        results.append(inverse.reshape(ar.shape))
    if return_counts:
        results.append(diff(starts, append=flat.size))
    return tuple(results) if results[1:] else results[0]


def unique_all(x: Any, /) -> UniqueAllResult:
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: Any, /) -> UniqueCountsResult:
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: Any, /) -> Matrix:
    return unique(x, equal_nan=False)  # type: ignore[no-any-return]
