"""Pooling: a pass over a window view, and back again a scatter in which no two writes meet."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cache

from ...devices.runtime.launch import launch
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import INT32, DType, arithmetic
from ...kernels.ir.graph import Value, cast, constant, where
from ...kernels.ir.trace import Trace
from ...kernels.math.functions import maximum
from ...kernels.skeletons import folds
from ...kernels.skeletons.map import Map
from ...kernels.skeletons.reduce import POSITION, Reduction, Totals
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops import reductions
from ..description import built_in
from ..functional.arrays import as_gradient, channels_last, check_layout, from_channels_last, saved
from ..functional.windows import Pair, Windows, as_pair
from ..layer import Layer

_WINDOW_AXES = (3, 4)
#: So many places of a window can each be an array of one kernel.
_PLACES = 9


class _Pool(Layer):
    _TRAITS = Traits(takes_images=True)

    def __init__(
        self,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] | None = None,
        padding: int | tuple[int, int] = 0,
        *,
        layout: str = "NCHW",
    ) -> None:
        self.kernel_size = as_pair(kernel_size, "kernel_size", 1)
        self.stride = self.kernel_size if stride is None else as_pair(stride, "stride", 1)
        self.padding = as_pair(padding, "padding", 0)
        self.layout = check_layout(layout)
        if any(2 * margin > size for margin, size in zip(self.padding, self.kernel_size)):
            raise ValueError(f"padding: got {padding!r}, expected at most half of kernel_size {kernel_size!r}")

    @property
    def _windows(self) -> Windows:
        return Windows(self.kernel_size, self.stride, self.padding)

    def _patches(self, x: Matrix, padding: float) -> Matrix:
        self._image = self._windows.image(x, self.layout, self)
        return self._windows.view(self._windows.padded(self._image, padding), self._windows.counts(self._image))

    def _finish(self, y: Matrix) -> Matrix:
        self._output = from_channels_last(y, self.layout)
        return self._output

    def _scatter(self, g: Matrix, targets: list[Matrix], places: list[int], adds: bool) -> None:
        """Write, or add, the gradient that reaches these places of each window."""
        raise NotImplementedError

    def _apart(self) -> Iterator[list[Pair]]:
        """The places of a window, in sets that lie within one stride, and so are no other window's in that set."""
        rows, columns = (
            [range(first, min(first + stride, size)) for first in range(0, size, stride)]
            for size, stride in zip(self.kernel_size, self.stride)
        )
        for block in itertools.product(rows, columns):
            places = list(itertools.product(*block))
            yield from (places[first : first + _PLACES] for first in range(0, len(places), _PLACES))

    def backward(self, gradient: Matrix) -> Matrix:
        g = channels_last(as_gradient(self, gradient, saved(self, "_output")), self.layout)
        whole, inside = self._windows.frame(self._image, None if self._windows.are_tiles(self._image) else 0)
        patches = self._windows.view(whole, self._windows.counts(self._image))
        for places in self._apart():
            # Only past the stride can an earlier window have reached the same elements.
            adds = places[0][0] >= self.stride[0] or places[0][1] >= self.stride[1]
            numbers = [row * self.kernel_size[1] + column for row, column in places]
            self._scatter(g, [patches[:, :, :, row, column] for row, column in places], numbers, adds)
        return from_channels_last(inside, self.layout)


@cache
def _largest_of_few(dtype: DType, count: int) -> Map:
    """Streams: each place of the windows, their largest value, and its place."""
    trace = Trace()
    largest, winner = trace.stream(dtype).load(), constant(0, INT32)
    for place in range(1, count):
        value = trace.stream(dtype).load()
        # The first NaN wins, and then the first of equal values.
        wins = (largest == largest) & ~(value <= largest)
        largest, winner = where(wins, value, largest), maximum(winner, cast(wins, INT32) * place)
    trace.stream(dtype).store(largest)
    trace.stream(INT32).store(winner)
    return Map(trace)


@cache
def _largest_and_place(dtype: DType) -> Reduction:
    def finish(trace: Trace, totals: Totals, _: Value) -> None:
        trace.table(dtype).store(totals[0])
        trace.table(INT32).store(totals[1])

    fold = folds.place_of_extreme(arithmetic(dtype), True)
    fold = fold._replace(identity=[fold.identity[0], constant(2**31 - 1, INT32)])
    return Reduction(lambda trace: [trace.stream(dtype).load(), cast(POSITION, INT32)], fold, finish)


@cache
def _scattering(dtype: DType, count: int, adds: bool, is_max: bool) -> Map:
    """Streams: the gradient, for a maximum the winners, and the targets. Scalars: their places, or else a divisor."""
    trace = Trace()
    g = trace.stream(dtype).load()
    if is_max:
        winner = trace.stream(INT32).load()
        shares = [where(winner == trace.scalar(INT32), g, 0) for _ in range(count)]
    else:
        shares = [g / trace.scalar(g.dtype)] * count
    for share in shares:
        target = trace.stream(dtype)
        target.store(target.load() + share if adds else share)
    return Map(trace)


@built_in
class MaxPool2d(_Pool):
    """The largest value in each window. Of equal ones the first gets the gradient."""

    def forward(self, x: Matrix) -> Matrix:
        patches = self._patches(x, -math.inf)
        if math.prod(self.kernel_size) > _PLACES:
            found = reductions.reduce(_largest_and_place(x.dtype), [unwrap(patches)], _WINDOW_AXES)
            y, self._winners = map(wrap, found)
        else:
            places = [patches[:, :, :, row, column] for row, column in itertools.product(*map(range, self.kernel_size))]
            y, self._winners = (Matrix.empty(places[0].shape, dtype, x.device) for dtype in (x.dtype, INT32))
            launch(_largest_of_few(x.dtype, len(places)), [unwrap(array) for array in (*places, y, self._winners)])
        return self._finish(y)

    def _scatter(self, g: Matrix, targets: list[Matrix], places: list[int], adds: bool) -> None:
        arrays = [unwrap(array) for array in (g, self._winners, *targets)]
        launch(_scattering(g.dtype, len(targets), adds, True), arrays, places)


@built_in
class AvgPool2d(_Pool):
    """The mean of each window. Padding counts as zeros, as it does by default in PyTorch."""

    def forward(self, x: Matrix) -> Matrix:
        return self._finish(self._patches(x, 0).mean(_WINDOW_AXES))

    def _scatter(self, g: Matrix, targets: list[Matrix], places: list[int], adds: bool) -> None:
        arrays = [unwrap(array) for array in (g, *targets)]
        launch(_scattering(g.dtype, len(targets), adds, False), arrays, [float(math.prod(self.kernel_size))])
