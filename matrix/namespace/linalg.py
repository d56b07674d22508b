"""Norms. Those that need singular values are absent, as are all decompositions."""

from __future__ import annotations

import math
import numbers
from typing import Any

from ...kernels.dtypes import arithmetic
from .. import functions
from ..matrix import Axis, Matrix
from ..ops.reductions import as_axes, averaged_dtype
from .arguments import asarray

__all__ = ["matrix_norm", "norm", "vector_norm"]


def vector_norm(x: Any, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2) -> Matrix:
    if not isinstance(ord, numbers.Real):
        raise ValueError(f"ord: got {ord!r}, expected a number for the norm of vectors")
    array, order = asarray(x), float(ord)
    if order in (1, 2, math.inf):
        return array.norm(order, axis, keepdims)
    result = averaged_dtype(array.dtype)
    sizes = abs(asarray(array, arithmetic(result)))
    if order == -math.inf:
        return asarray(sizes.min(axis, keepdims=keepdims), result)
    if order == 0:
        return (sizes != 0).sum(axis, result, keepdims=keepdims)
    return asarray(functions.power((sizes**order).sum(axis, keepdims=keepdims), 1 / order), result)


def _of_matrices(x: Matrix, ord: Any, axis: Any, keepdims: bool) -> Matrix:
    rows, columns = axes = as_axes(axis, x.ndim)
    if ord in (None, "fro", "f"):
        return x.norm(2, axes, keepdims)
    if ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(
            f"ord: got {ord!r} for matrices, expected 'fro', 1, -1, inf or -inf; "
            f"for the norms of singular values, copy to the host with .numpy() and use NumPy there"
        )
    sums = x.norm(1, rows if abs(ord) == 1 else columns, keepdims=True)
    return sums.norm(math.inf, axes, keepdims) if ord > 0 else sums.min(axes, keepdims=keepdims)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Matrix:
    return _of_matrices(asarray(x), ord, (-2, -1), keepdims)


def norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Matrix:
    axes = as_axes(axis, (array := asarray(x)).ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(array, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"axis: got {axis!r} for shape {array.shape}, expected one or two axes; or use vector_norm")
    return _of_matrices(array, ord, axes, keepdims)
