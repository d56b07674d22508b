"""Views of an array in another shape or order."""

from __future__ import annotations

import itertools
import math
from typing import Any

from ...devices.runtime.overlap import overlaps
from ...kernels.layout import Shape
from ..matrix import Matrix, wrap
from ..ops import indexing, operands
from ..ops.reductions import as_axes
from .arguments import along, array, as_arrays, asarray, check_choice, one_axis, shape_of, whole, wholes

__all__ = [
    "array_split",
    "atleast_1d",
    "atleast_2d",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "diagonal",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "ndim",
    "permute_dims",
    "ravel",
    "reshape",
    "shape",
    "size",
    "split",
    "squeeze",
    "swapaxes",
    "transpose",
    "unstack",
]  # fmt: skip


def shape(a: Any) -> Shape:
    return tuple(a.shape if hasattr(a, "shape") else asarray(a).shape)


def ndim(a: Any) -> int:
    return len(shape(a))


def size(a: Any, axis: int | None = None) -> int:
    return math.prod(shape(a)[at] for at in as_axes(axis, ndim(a)))


def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Matrix:
    check_choice(order, "order", ("C", "F"))
    source, shape = asarray(a) if order == "C" else asarray(a).T, wholes(shape, "shape")
    result = (source.copy() if copy else source).reshape(shape if order == "C" else shape[::-1])
    if copy is False and source.size and not overlaps(result._view, source._view):
        raise ValueError(f"copy: got False, but this view needs a copy to take the shape {shape}")
    return result if order == "C" else result.T


def ravel(a: Any, order: str = "C") -> Matrix:
    check_choice(order, "order", ("C", "F"))
    return asarray(a if order == "C" else asarray(a).T, order="C").reshape(-1)


def transpose(a: Any, axes: Any = None) -> Matrix:
    return asarray(a).transpose(None if axes is None else wholes(axes, "axes"))


permute_dims = transpose


def swapaxes(a: Any, axis1: int, axis2: int) -> Matrix:
    order = list(range((a := asarray(a)).ndim))
    first, second = one_axis(axis1, a.ndim, "axis1"), one_axis(axis2, a.ndim, "axis2")
    order[first], order[second] = second, first
    return a.transpose(order)  # type: ignore[no-any-return]


def matrix_transpose(x: Any, /) -> Matrix:
    return asarray(x).mT


def moveaxis(a: Any, source: Any, destination: Any) -> Matrix:
    rank = (a := asarray(a)).ndim
    sources = as_axes(wholes(source, "source"), rank, "source")
    places = as_axes(wholes(destination, "destination"), rank, "destination")
    if len(sources) != len(places):
        raise ValueError(f"destination: got {destination!r}, expected as many axes as in the source {source!r}")
    moved, rest = dict(zip(places, sources)), (axis for axis in range(rank) if axis not in sources)
    return a.transpose([moved[at] if at in moved else next(rest) for at in range(rank)])  # type: ignore[no-any-return]


def _on_axes(a: Matrix, axes: Shape, entry: Any, rank: int) -> Matrix:
    return a[(*(entry if axis in axes else slice(None) for axis in range(rank)), ...)]


def squeeze(a: Any, axis: Any = None) -> Matrix:
    a = asarray(a)
    ones = tuple(at for at, length in enumerate(a.shape) if length == 1)
    axes = ones if axis is None else as_axes(axis, a.ndim)
    if not set(axes) <= set(ones):
        raise ValueError(f"axis: got {axis!r} for shape {a.shape}, expected only axes of length 1")
    return _on_axes(a, axes, 0, a.ndim)


def expand_dims(a: Any, axis: Any = 0) -> Matrix:
    rank = (a := asarray(a)).ndim + len(axes := wholes(axis, "axis"))
    return _on_axes(a, as_axes(axes, rank), None, rank)


def flip(m: Any, axis: Any = None) -> Matrix:
    return _on_axes(m := asarray(m), as_axes(axis, m.ndim), slice(None, None, -1), m.ndim)


def _at_least(rank: int, arrays: tuple[Any, ...]) -> Any:
    results = tuple(array(a, copy=None, ndmin=rank) for a in arrays)
    return results[0] if len(results) == 1 else results


def atleast_1d(*arys: Any) -> Any:
    return _at_least(1, arys)


def atleast_2d(*arys: Any) -> Any:
    return _at_least(2, arys)


def broadcast_shapes(*args: Any) -> Shape:
    return operands.broadcast_shapes("broadcast_shapes", list(map(shape_of, args)))


def broadcast_to(array: Any, shape: Any) -> Matrix:
    return asarray(array).broadcast_to(shape_of(shape))


def broadcast_arrays(*args: Any) -> tuple[Matrix, ...]:
    """Views of one shape. Those that had to be stretched are read-only."""
    arrays = as_arrays("broadcast_arrays", args) if args else []
    shape = operands.broadcast_shapes("broadcast_arrays", [a.shape for a in arrays])
    return tuple(a if a.shape == shape else a.broadcast_to(shape) for a in arrays)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Matrix:
    first, second = as_axes((axis1, axis2), (a := asarray(a)).ndim, "axis1 and axis2")
    return wrap(indexing.diagonal(a._view, whole(offset, "offset"), first, second)._replace(writeable=False))


def _split(a: Matrix, cuts: Any, axis: int, is_even: bool) -> list[Matrix]:
    length, bounds = a.shape[axis := one_axis(axis, a.ndim)], wholes(cuts, "indices_or_sections")
    if not isinstance(cuts, list | tuple | range) and not getattr(cuts, "shape", ()):
        (count,) = bounds
        if count < 1 or (is_even and length % count):
            wanted = f"a divisor of the length {length}; array_split takes any" if is_even else "at least 1"
            raise ValueError(f"indices_or_sections: got {count}, expected {wanted}")
        bounds = tuple(n * (length // count) + min(n, length % count) for n in range(1, count))
    return [a[along(axis, slice(start, stop))] for start, stop in itertools.pairwise((0, *bounds, length))]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Matrix]:
    return _split(asarray(ary), indices_or_sections, axis, True)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Matrix]:
    return _split(asarray(ary), indices_or_sections, axis, False)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Matrix, ...]:
    axis = one_axis(axis, (x := asarray(x)).ndim)
    return tuple(x[along(axis, at)] for at in range(x.shape[axis]))
