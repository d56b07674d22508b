"""Larger arrays from copies of smaller ones: joining, repeating, rolling and padding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ...kernels.dtypes import FLOATS, INT64
from .. import functions
from ..matrix import Matrix, into
from .arguments import along, array, as_arrays, asarray, beside, check_choice, one_axis, shape_of, wholes, with_axis
from .making import arange, empty
from .shapes import expand_dims
from .sorting import searchsorted

__all__ = ["column_stack", "concat", "concatenate", "hstack", "pad", "repeat", "roll", "stack", "tile", "vstack"]


def _several(name: str, arrays: Iterable[Any]) -> list[Matrix]:
    if not (items := list(arrays)):
        raise ValueError(f"{name}: got no arrays, expected at least one")
    return as_arrays(name, items)


def concatenate(arrays: Iterable[Any], /, axis: int | None = 0, out: Any = None, *, dtype: Any = None) -> Matrix:
    parts = [asarray(a.reshape(-1) if axis is None else a, dtype) for a in _several("concatenate", arrays)]
    if not all(a.ndim for a in parts):
        raise ValueError("concatenate: got an array with no axes, expected at least one; stack takes those")
    return into(functions.concatenate(parts, 0 if axis is None else axis), out)


concat = concatenate


def stack(arrays: Iterable[Any], axis: int = 0, out: Any = None, *, dtype: Any = None) -> Matrix:
    parts = _several("stack", arrays)
    for position, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(f"stack: got shape {part.shape} at position {position}, expected {parts[0].shape}")
    index = along(axis := one_axis(axis, parts[0].ndim + 1), None)
    return concatenate([part[index] for part in parts], axis, out, dtype=dtype)


def hstack(tup: Iterable[Any], *, dtype: Any = None) -> Matrix:
    parts = [array(a, copy=None, ndmin=1) for a in _several("hstack", tup)]
    return concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype)


def vstack(tup: Iterable[Any], *, dtype: Any = None) -> Matrix:
    return concatenate([array(a, copy=None, ndmin=2) for a in _several("vstack", tup)], dtype=dtype)


def column_stack(tup: Iterable[Any]) -> Matrix:
    return concatenate([a.reshape(-1, 1) if a.ndim < 2 else a for a in _several("column_stack", tup)], 1)


def tile(A: Any, reps: Any) -> Matrix:
    counts = shape_of(reps, "reps")
    result = original = array(A, copy=None, ndmin=len(counts))
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        if count != 1:
            result = _repeated(result, axis, count, is_inner=False)
    return result.copy() if result is original else result


def _repeated(a: Matrix, axis: int, count: int, *, is_inner: bool) -> Matrix:
    """`count` copies of each element along the axis, or else of the whole axis."""
    at, shape = axis + is_inner, a.shape
    copies = expand_dims(a, at).broadcast_to((*shape[:at], count, *shape[at:])).copy()
    return copies.reshape(*shape[:axis], shape[axis] * count, *shape[axis + 1 :])


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Matrix:
    """Copies of each element. With a count for each, adding those up waits for the device."""
    x, axis = with_axis(asarray(a), axis)
    if (shape := tuple(getattr(repeats, "shape", None) or np.shape(repeats))) in ((), (1,)):
        return _repeated(x, axis, shape_of(repeats, "repeats")[0], is_inner=True)
    if shape != (x.shape[axis],):
        raise ValueError(f"repeats: got shape {shape}, expected one count or {x.shape[axis]} of them")
    if not x.shape[axis]:
        return x.copy()
    if (counts := beside(repeats, x)).dtype in FLOATS or counts.min() < 0:
        raise ValueError(
            f"repeats: got {counts.dtype} values from {counts.min().item()}, expected whole numbers from 0"
        )
    ends = counts.cumsum()
    return x[along(axis, searchsorted(ends, arange(int(ends[-1]), device=x.device), "right"))]


def roll(a: Any, shift: Any, axis: Any = None) -> Matrix:
    x = asarray(a)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = wholes(shift, "shift"), [one_axis(item, x.ndim) for item in wholes(axis, "axis")]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"shift: got {shift!r}, expected one number, or one for each axis in {axis!r}")
    result = x
    for turn in range(len(axes) if len(shifts) == 1 else len(shifts)):
        at = axes[turn % len(axes)]
        cut = -shifts[turn % len(shifts)] % max(x.shape[at], 1)
        result = functions.concatenate([result[along(at, slice(cut, None))], result[along(at, slice(cut))]], at)
    return x.copy() if result is x else result


def _pairs(values: Any, rank: int, argument: str) -> Any:
    """A value for before and one for after, on each axis."""
    try:
        return np.broadcast_to(np.array(values, object), (rank, 2)).tolist()
    except ValueError:
        raise ValueError(f"{argument}: got {values!r}, expected one value, a pair, or a pair for each axis") from None


def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Matrix:
    """A copy with margins. The modes are "constant", "edge", "reflect", "symmetric" and "wrap"."""
    check_choice(mode, "mode", ("constant", "edge", "reflect", "symmetric", "wrap"))
    a = asarray(array)
    widths = [shape_of(pair, "pad_width") for pair in _pairs(pad_width, a.ndim, "pad_width")]
    if mode == "constant":
        is_array = isinstance(constant_values, Matrix)
        values = (
            constant_values.broadcast_to((a.ndim, 2))
            if is_array
            else _pairs(constant_values, a.ndim, "constant_values")
        )
        result = empty([n + sum(pair) for n, pair in zip(a.shape, widths)], a.dtype, device=a.device)
        for axis, ((before, _), (first, last)) in enumerate(zip(widths, values)):
            result[along(axis, slice(before))] = first
            result[along(axis, slice(before + a.shape[axis], None))] = last
        result[(*(slice(before, before + n) for n, (before, _) in zip(a.shape, widths)), ...)] = a
        return result
    result = a
    for axis, (length, (before, after)) in enumerate(zip(a.shape, widths)):
        if not before + after:
            continue
        if not length:
            raise ValueError(f"array: got shape {a.shape}, whose empty axis {axis} only mode 'constant' can pad")
        place = arange(-before, length + after, dtype=INT64, device=a.device)
        if mode == "edge":
            place = functions.clip(place, 0, length - 1)
        elif mode == "wrap":
            place %= length
        else:
            # The pattern goes there and back; "symmetric" repeats the elements at the ends.
            period = 2 * length if mode == "symmetric" else max(2 * length - 2, 1)
            place = functions.minimum(place % period, period - (mode == "symmetric") - place % period)
        result = result[along(axis, place._view)]
    return a.copy() if result is a else result
