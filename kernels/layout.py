"""Where the elements of an N-dimensional array lie, relative to its first one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from .dtypes import DType

Shape: TypeAlias = tuple[int, ...]

_new = tuple.__new__


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return tuple(reversed(strides))


class Layout(NamedTuple):
    """A dtype, a shape, and strides that count elements."""

    dtype: DType
    shape: Shape
    strides: Shape

    @classmethod
    def dense(cls, dtype: DType, shape: Shape) -> Layout:
        return _new(cls, (dtype, shape, dense_strides(shape)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements follow each other in C order."""
        step = 1
        for length, stride in zip(reversed(self.shape), reversed(self.strides)):
            if length > 1 and stride != step:
                return 0 in self.shape
            step *= length
        return True

    @property
    def extent(self) -> tuple[int, int]:
        """The byte offsets of the lowest element and of the end of the highest."""
        if 0 in self.shape:
            return 0, 0
        low, high = 0, 1
        for length, stride in zip(self.shape, self.strides):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    @property
    def may_repeat_elements(self) -> bool:
        """Whether two indices may name one element, as they do in a broadcast."""
        if self.strides == dense_strides(self.shape):
            return False
        reach = 0
        for stride, length in sorted((abs(s), n) for s, n in zip(self.strides, self.shape) if n > 1):
            if stride <= reach:
                return 0 not in self.shape
            reach += stride * (length - 1)
        return False

    @property
    def memory_order(self) -> Shape:
        """The axes, from the longest stride to the shortest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def permuted(self, axes: Sequence[int]) -> Layout:
        return Layout(self.dtype, tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def dense_like(self, dtype: DType) -> Layout:
        """A layout without gaps whose axes lie in the same order as this one's."""
        order = self.memory_order
        strides = dict(zip(order, dense_strides(tuple(self.shape[axis] for axis in order))))
        return Layout(dtype, self.shape, tuple(strides[axis] for axis in range(len(order))))

    def broadcast(self, shape: Shape) -> Layout:
        """The layout stretched to a shape that it is known to broadcast to."""
        if shape == self.shape:
            return self
        strides = tuple(0 if length == 1 else stride for length, stride in zip(self.shape, self.strides))
        return Layout(self.dtype, shape, (0,) * (len(shape) - len(strides)) + strides)

    def walk(self) -> tuple[tuple[int, int], ...]:
        """The fewest (length, stride) axes that visit the same elements in the same order, fastest first."""
        axes: list[tuple[int, int]] = []
        for length, stride in zip(reversed(self.shape), reversed(self.strides)):
            if length == 1:
                continue
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = (axes[-1][0] * length, axes[-1][1])
            else:
                axes.append((length, stride))
        return tuple(axes) or ((1, 1),)


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The same elements in the same order under another shape of that size, if strides can express that."""
    if layout.is_dense:
        return Layout.dense(layout.dtype, shape)
    runs, strides = iter(layout.walk()), []
    left, stride = 1, 1
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = next(runs)
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return Layout(layout.dtype, shape, tuple(reversed(strides)))
