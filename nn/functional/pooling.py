"""Pooling: a pass over a window view, and back again a scatter in which no two writes meet."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import Any

from ...devices.runtime.launch import launch
from ...devices.runtime.listening import unheard
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import INT32, DType, arithmetic
from ...kernels.ir.graph import Value, cast, constant, where
from ...kernels.ir.trace import Trace
from ...kernels.layout import Shape
from ...kernels.math.functions import maximum
from ...kernels.skeletons import folds
from ...kernels.skeletons.map import Map
from ...kernels.skeletons.reduce import POSITION, Reduction, Totals
from ...matrix import functions
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops import indexing, reductions
from .arrays import as_input, check_layout, from_channels_last, with_rule
from .windows import Pair, Windows, as_pair

_WINDOW_AXES = (3, 4)
#: So many places of a window can each be an array of one kernel.
_PLACES = 9


def pooling_windows(kernel_size: int | Pair, stride: int | Pair | None, padding: int | Pair) -> Windows:
    size = as_pair(kernel_size, "kernel_size", 1)
    windows = Windows(size, size if stride is None else as_pair(stride, "stride", 1), as_pair(padding, "padding", 0))
    if any(2 * margin > length for margin, length in zip(windows.padding, size)):
        raise ValueError(f"padding: got {padding!r}, expected at most half of kernel_size {kernel_size!r}")
    return windows


def _apart(windows: Windows) -> Iterator[list[Pair]]:
    """The places of a window, in sets that lie within one stride, and so are no other window's in that set."""
    rows, columns = (
        [range(first, min(first + stride, size)) for first in range(0, size, stride)]
        for size, stride in zip(windows.size, windows.stride)
    )
    for block in itertools.product(rows, columns):
        places = list(itertools.product(*block))
        yield from (places[first : first + _PLACES] for first in range(0, len(places), _PLACES))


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


def _patches(image: Matrix, windows: Windows, padding: float) -> Matrix:
    return windows.view(windows.padded(image, padding), windows.counts(image))


def _spread(g: Matrix, winners: Matrix | None, windows: Windows, shape: Shape) -> Matrix:
    """The gradient of the image: each window's goes to its winner or, without winners, evenly to all its places."""

    def scatter() -> Matrix:
        image = Matrix.empty((), g.dtype, g.device).broadcast_to(shape)
        whole, inside = windows.frame(image, None if windows.are_tiles(image) else 0)
        patches = windows.view(whole, windows.counts(image))
        for places in _apart(windows):
            # Only past the stride can an earlier window have reached the same elements.
            adds = places[0][0] >= windows.stride[0] or places[0][1] >= windows.stride[1]
            arrays = [
                g,
                *([] if winners is None else [winners]),
                *(patches[:, :, :, row, column] for row, column in places),
            ]
            numbers = [row * windows.size[1] + column for row, column in places]
            definition = _scattering(g.dtype, len(places), adds, winners is not None)
            launch(
                definition, list(map(unwrap, arrays)), [float(math.prod(windows.size))] if winners is None else numbers
            )
        return inside

    def backward(_: object, incoming: Matrix, winners: Matrix | None) -> list[Matrix]:
        patches = _patches(incoming, windows, 0)
        if winners is None:
            return [patches.mean(_WINDOW_AXES)]
        places = wrap(indexing.counting(incoming.device, math.prod(windows.size))).reshape(*windows.size, 1)
        return [functions.where(winners[:, :, :, None, None] == places, patches, 0).sum(_WINDOW_AXES)]

    return with_rule(scatter, [g], backward, [winners])


def max_pool2d(
    x: Any, kernel_size: int | Pair, stride: int | Pair | None = None, padding: int | Pair = 0, *, layout: str = "NCHW"
) -> Matrix:
    """The largest value in each window. Of equal ones the first gets the gradient."""
    windows = pooling_windows(kernel_size, stride, padding)
    image = windows.image(as_input(x, "x", None), check_layout(layout), "a pooling")

    def largest() -> list[Matrix]:
        patches = _patches(image, windows, -math.inf)
        if math.prod(windows.size) > _PLACES:
            return list(map(wrap, reductions.reduce(_largest_and_place(image.dtype), [unwrap(patches)], _WINDOW_AXES)))
        places = [patches[:, :, :, row, column] for row, column in itertools.product(*map(range, windows.size))]
        found = [Matrix.empty(places[0].shape, dtype, image.device) for dtype in (image.dtype, INT32)]
        launch(_largest_of_few(image.dtype, len(places)), [unwrap(array) for array in (*places, *found)])
        return found

    (y, winners), shape = unheard(largest), image.shape
    y = with_rule(lambda: y, [image], lambda _, g, winners: [_spread(g, winners, windows, shape)], [winners])
    return from_channels_last(y, layout)


def avg_pool2d(
    x: Any, kernel_size: int | Pair, stride: int | Pair | None = None, padding: int | Pair = 0, *, layout: str = "NCHW"
) -> Matrix:
    """The mean of each window. Padding counts as zeros, as it does by default in PyTorch."""
    windows = pooling_windows(kernel_size, stride, padding)
    image = windows.image(as_input(x, "x", None), check_layout(layout), "a pooling")
    shape = image.shape
    y = with_rule(
        lambda: _patches(image, windows, 0).mean(_WINDOW_AXES), [image], lambda _, g: [_spread(g, None, windows, shape)]
    )
    return from_channels_last(y, layout)
