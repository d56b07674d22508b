"""Products of vectors, matrices and arrays. Each sum is one matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import functions, matrix
from ..matrix import Matrix, into
from ..ops.reductions import as_axes
from .arguments import as_arrays, asarray, one_axis, whole, wholes
from .shapes import moveaxis

__all__ = ["dot", "matmul", "outer", "tensordot", "vecdot"]


def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Matrix:
    return matrix.matmul(*(asarray(x, dtype) for x in as_arrays("matmul", [x1, x2])), out=out)


def contract(a: Matrix, b: Matrix, batch: int, summed: int) -> Matrix:
    """Both start with `batch` axes of equal lengths. The last `summed` axes of a meet the next ones of b."""
    front, rows, columns = a.shape[:batch], a.shape[batch : a.ndim - summed], b.shape[batch + summed :]
    if not summed:
        return a[(..., *[None] * len(columns))] * b.reshape((*front, *[1] * len(rows), *columns))
    depth = math.prod(a.shape[a.ndim - summed :])
    product = a.reshape(*front, math.prod(rows), depth) @ b.reshape(*front, depth, math.prod(columns))
    return product.reshape((*front, *rows, *columns))


def _tensordot(name: str, a: Matrix, b: Matrix, first: Sequence[int], second: Sequence[int]) -> Matrix:
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ValueError(
            f"{name}: got shapes {a.shape} and {b.shape}, expected equal lengths on their axes {first} and {second}"
        )
    a = a.transpose([*(axis for axis in range(a.ndim) if axis not in first), *first])
    return contract(a, b.transpose([*second, *(axis for axis in range(b.ndim) if axis not in second)]), 0, len(first))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Matrix:
    a, b = as_arrays("tensordot", [a, b])
    if not isinstance(axes, list | tuple):
        count = whole(axes, "axes")
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise ValueError(f"axes: got {count}, expected a count from 0 to {min(a.ndim, b.ndim)}")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(f"axes: got {axes!r}, expected a count, or a pair with the axes of each array")
    return _tensordot(
        "tensordot", a, b, *(as_axes(wholes(own, "axes"), x.ndim, "axes") for own, x in zip(axes, (a, b)))
    )


def dot(a: Any, b: Any, out: Any = None) -> Matrix:
    a, b = as_arrays("dot", [a, b])
    if not a.ndim or not b.ndim:
        return into(a * b, out)
    return into(a @ b if b.ndim <= 2 else _tensordot("dot", a, b, (a.ndim - 1,), (b.ndim - 2,)), out)


def outer(a: Any, b: Any, out: Any = None) -> Matrix:
    a, b = as_arrays("outer", [a, b])
    return functions.multiply(a.reshape(-1)[:, None], b.reshape(-1), out=out)  # type: ignore[no-any-return]


def vecdot(x1: Any, x2: Any, /, out: Any = None, *, axis: int = -1) -> Matrix:
    a, b = (moveaxis(x, one_axis(axis, x.ndim), -1) for x in as_arrays("vecdot", [x1, x2]))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: got lengths {a.shape[-1]} and {b.shape[-1]} along axis {axis}, expected equal ones")
    product = a[..., None, :] @ b[..., None]
    return into(product.reshape(product.shape[:-2]), out)
