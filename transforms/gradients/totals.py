"""The gradients that have arrived so far in one backward pass.

There is one for each allocation, laid out as that is. The gradient of a view is the same view of it, so slicing,
transposing and reshaping need no rules, and a loop over the rows of an array costs only those rows.

The order is part of the bits: the first gradient is assigned and later ones are added, 16-bit ones in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...devices.protocol import Device
from ...devices.runtime.memory import copy, dense_copy, fill
from ...devices.runtime.view import Storage, View, allocate, unwrap
from ...kernels.dtypes import HALVES, arithmetic
from ...kernels.layout import Layout
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops import indexing, selection
from ...matrix.ops.arithmetic import ADD
from ...matrix.rows import RowGradient


class Variable:
    """An allocation whose values one tape follows."""

    __slots__ = ("address", "device", "layout", "sources")

    def __init__(self, device: Device, storage: Storage, sources: int) -> None:
        self.device, self.layout, self.address = device, storage.layout, storage.address
        #: A bit for each kind of argument that it depends on.
        self.sources = sources


class Place(NamedTuple):
    """A view of a variable. Unlike a `View`, it keeps no memory alive."""

    variable: Variable
    layout: Layout
    offset: int

    @property
    def is_whole(self) -> bool:
        own, whole = self.layout, self.variable.layout
        return own is whole or (own.size == whole.size and not own.may_repeat_elements)


def _forwards(layout: Layout) -> tuple[slice, ...]:
    return tuple(slice(None, None, -1 if stride < 0 else 1) for stride in layout.strides)


def _seen_as(g: View, old: Layout, new: Layout) -> View:
    """The gradient of one view of a whole allocation, as that of another."""
    if old[1:] == new[1:]:
        return g
    if old.shape == new.shape[::-1] and old.strides == new.strides[::-1]:
        return g.reshaped(g.layout.permuted(range(len(old.shape))[::-1]))
    g = indexing.sliced(g, _forwards(old))
    order = new.memory_order
    g = indexing.reshape(g.reshaped(g.layout.permuted(old.memory_order)), new.permuted(order).shape)
    return indexing.sliced(
        g.reshaped(g.layout.permuted([order.index(axis) for axis in range(len(order))])), _forwards(new)
    )


def _without_broadcasts(g: Matrix, layout: Layout) -> tuple[View, Layout]:
    """Sums over the axes along which the operand was repeated."""
    if g.shape == layout.shape and all(layout.strides):
        return unwrap(g), layout
    shape = tuple(n if stride or not n else 1 for n, stride in zip(layout.shape, layout.strides))
    if g.shape != shape:
        added = g.ndim - len(shape)
        axes = tuple(axis for axis, n in enumerate(g.shape) if axis < added or n != shape[axis - added])
        g = g.sum(axes, arithmetic(g.dtype)).reshape(shape)
    return unwrap(g), layout._replace(shape=shape)


class Totals:
    def __init__(self) -> None:
        #: A gradient that covers its variable is borrowed as it comes, with the layout of the view that it belongs to.
        self._whole: dict[Variable, tuple[View, Layout]] = {}
        #: Once a part arrives, the variable gets memory of its own to add into.
        self._owned: dict[Variable, View] = {}
        self._rows: dict[Variable, list[RowGradient]] = {}

    def has(self, place: Place) -> bool:
        return place.variable in self._whole or place.variable in self._owned or place.variable in self._rows

    def continue_in(self, place: Place, total: View) -> None:
        """Add a variable's gradients to what this flat array holds."""
        self._owned[place.variable] = total.reshaped(place.variable.layout._replace(dtype=total.layout.dtype))

    def region(self, place: Place) -> View:
        """The gradient so far, in memory that may be changed."""
        variable = place.variable
        if variable not in self._owned:
            layout = variable.layout._replace(dtype=arithmetic(variable.layout.dtype))
            owned = self._owned[variable] = allocate(variable.device, layout)
            if variable in self._whole:
                copy(owned, _seen_as(*self._whole.pop(variable), layout))
            else:
                fill(owned, 0)
        owned = self._owned[variable]
        for part in self._rows.pop(variable, ()):
            selection.scatter(selection.select(owned, part.rows), unwrap(part.values), ADD)
        return owned.reshaped(
            place.layout._replace(dtype=owned.layout.dtype), place.offset * owned.layout.dtype.itemsize
        )

    def add(self, place: Place, gradient: Matrix | RowGradient | Callable[[View], None]) -> None:
        """A function adds to the region that it is given."""
        variable = place.variable
        if not place.layout.size:
            # Nothing arrives, but what led here has been used, and gets zeros rather than nothing.
            self.region(place)
            return
        if isinstance(gradient, RowGradient):
            if place.layout[1:] == variable.layout[1:]:
                self._rows.setdefault(variable, []).append(gradient)
            else:
                selection.scatter(selection.select(self.region(place), gradient.rows), unwrap(gradient.values), ADD)
            return
        if not isinstance(gradient, Matrix):
            gradient(self.region(place))
            return
        g, layout = _without_broadcasts(gradient, place.layout)
        place = Place(variable, layout, place.offset)
        if layout.may_repeat_elements:
            # Windows that overlap, which only the gradient of a convolution's gradient meets.
            grid = indexing.index_along(g, None, -1)
            selection.scatter(selection.select(self.region(place), grid), g, ADD)
        elif variable in self._owned or not place.is_whole:
            ADD((region := self.region(place), g), (region,))
        elif variable in self._whole:
            total, seen = self._whole[variable]
            total = dense_copy(total, arithmetic(total.layout.dtype)) if total.layout.dtype in HALVES else total
            self._whole[variable] = ADD((total, _seen_as(g, layout, seen)))[0], seen
        else:
            self._whole[variable] = g, layout

    def take(self, place: Place) -> Matrix | None:
        """The gradient of what was written to a view, in its dtype. What was there before has got none so far."""
        variable, dtype = place.variable, place.layout.dtype
        if not self.has(place):
            return None
        if not place.is_whole or not place.layout.size:
            g = dense_copy(region := self.region(place), dtype)
            fill(region, 0)
        elif variable in self._owned or variable in self._rows:
            g = self.region(place)
            del self._owned[variable]
        else:
            g = _seen_as(*self._whole.pop(variable), place.layout)
        return wrap(g if g.layout.dtype == dtype else dense_copy(g, dtype))

    def has_rows(self, place: Place) -> bool:
        return place.variable in self._rows

    def take_rows(self, place: Place) -> list[Any] | None:
        """The gradients of rows, if the variable has got no others."""
        variable = place.variable
        return None if variable in self._whole or variable in self._owned else self._rows.pop(variable, None)
