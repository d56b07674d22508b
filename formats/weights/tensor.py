"""An array that stays where it is, on a device or in a file, and is read a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from ...devices.runtime.memory import download, upload
from ...devices.runtime.view import View
from ...kernels.dtypes import RAW, Array, DType
from ...kernels.layout import Layout, Shape
from ...matrix.io.names import misfit, shown
from ...matrix.io.stored import StoredArray
from ...matrix.ops.indexing import sliced
from ...matrix.ops.values import MAX_AXES
from ..io.refusal import Refusal

#: The most elements in a piece: few enough to stay in the cache between a copy and a checksum.
PIECE = 1 << 18
_MOST_ELEMENTS = 1 << 53


def blocks(shape: Shape) -> Iterator[tuple[tuple[Any, ...], int]]:
    """The index and the size of each piece, in C order. They depend on the shape alone."""
    size = math.prod(shape)
    if size <= PIECE:
        if size:
            yield (...,), size
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= PIECE)
    row = math.prod(shape[axis + 1 :])
    step = PIECE // row
    for number in range(math.prod(shape[:axis])):
        outer = tuple(map(int, np.unravel_index(number, shape[:axis]))) if axis else ()
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step)), min(step, shape[axis] - start) * row


@dataclass(frozen=True, eq=False)
class Tensor(StoredArray):
    dtype: DType
    shape: Shape
    #: Gives a flat array for each of `blocks(shape)`. It may be called again.
    pieces: Callable[[], Iterator[Array]]
    #: One of `layouts.NAMES`. None is PyTorch's order, as "NCHW" is.
    layout: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        flat, start = array.reshape(-1), 0
        for piece in self.pieces():
            flat[start : start + piece.size] = piece
            start += piece.size
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def copy_into(self, view: View) -> None:
        for (index, _), piece in zip(blocks(self.shape), self.pieces(), strict=True):
            part = _as_words(sliced(view, index))
            upload(part, piece.view(part.layout.dtype).reshape(part.layout.shape))

    def rearranged(self, shape: Shape, change: Callable[[Array], Array]) -> Tensor:
        """The same values in other places. Reading it takes the memory of the whole tensor."""
        return replace(self, shape=shape, pieces=lambda: _split(change(self.numpy()).reshape(shape)))


def _split(array: Array) -> Iterator[Array]:
    return (np.ascontiguousarray(array[index]).reshape(-1) for index, _ in blocks(array.shape))


def _as_words(view: View) -> View:
    """Unsigned integers, which every device can move and none will alter."""
    dtype, shape, strides = view.layout
    if dtype.kind == "c":
        return view.reshaped(Layout(RAW[dtype.itemsize // 2], (*shape, 2), (*(2 * s for s in strides), 1)))
    return view.reshaped(Layout(RAW[dtype.itemsize], shape, strides))


def of_array(array: Array) -> Tensor:
    return Tensor(array.dtype, array.shape, lambda: _split(array))


def of_view(view: View) -> Tensor:
    """Each piece is a copy, so its checksum holds even if another thread writes to the array."""
    dtype, shape, _ = view.layout

    def pieces() -> Iterator[Array]:
        return (download(_as_words(sliced(view, index))).reshape(-1).view(dtype) for index, _ in blocks(shape))

    return Tensor(dtype, shape, pieces)


def of_runs(dtype: DType, shape: Shape, read: Callable[[int, int], Array]) -> Tensor:
    """From a function that gives the values between two flat indices."""

    def pieces() -> Iterator[Array]:
        return starmap(read, pairwise(accumulate((size for _, size in blocks(shape)), initial=0)))

    return Tensor(dtype, shape, pieces)


def check_fit(got: Mapping[str, Tensor], expected: Mapping[str, Tensor], verdict: str) -> None:
    """That both have the same names, dtypes and shapes."""
    came, wanted = (
        {name: f"{x.dtype} {tuple(map(int, x.shape))}" for name, x in tensors.items()} for tensors in (got, expected)
    )
    if problem := misfit(wanted, came):
        raise Refusal(f"{verdict}; {problem}")


def bytes_of(piece: Array) -> memoryview:
    return piece.view(np.uint8).data


def from_bytes(data: bytes, dtype: DType) -> Array:
    values = np.frombuffer(data, np.uint8).view(dtype)
    return values if dtype.isnative else values.astype(dtype.newbyteorder("="))


def checked_shape(lengths: Any, what: str) -> Shape:
    """A shape that a file declares."""
    if not isinstance(lengths, list) or not all(type(length) is int and length >= 0 for length in lengths):
        raise Refusal(f"{what}: got {shown(lengths)}, expected a list of whole numbers, none negative")
    if len(lengths) > MAX_AXES:
        raise Refusal(f"{what}: got {len(lengths):,} axes, expected at most {MAX_AXES}")
    if math.prod(filter(None, lengths)) > _MOST_ELEMENTS:
        raise Refusal(f"{what}: got {shown(lengths)}, which is too large; expected at most 2**53 elements")
    return tuple(lengths)
