"""Pooling: a reduction over a window view, and back again a scatter in which no two writes meet."""

from __future__ import annotations

import itertools
import math
from functools import cache
from typing import Any

from ..kernels import folds
from ..kernels.dtypes import INT32, DType, arithmetic
from ..kernels.graph import Value, cast, constant
from ..kernels.reduce import POSITION, Reduction, Totals
from ..kernels.trace import Trace
from ..matrix import reductions
from ..matrix.functions import where
from ..matrix.fused import kernel
from ..matrix.matrix import Matrix, wrap
from .arrays import as_gradient, channels_last, check_layout, from_channels_last, saved
from .layer import Layer
from .windows import Windows, as_pair

_WINDOW_AXES = (3, 4)


class _Pool(Layer):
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

    def _scatter(self, g: Matrix, target: Matrix, place: int, before: Any) -> None:
        """Write `before` plus the gradient that reaches one place of each window."""
        raise NotImplementedError

    def backward(self, gradient: Matrix) -> Matrix:
        g = channels_last(as_gradient(self, gradient, saved(self, "_output")), self.layout)
        # It is read once for every place in a window, so it had better lie as the result does.
        g = g if g._view.layout.is_dense else g.copy()
        whole, inside = self._windows.frame(self._image, 0)
        patches = self._windows.view(whole, self._windows.counts(self._image))
        for place, (row, column) in enumerate(itertools.product(*map(range, self.kernel_size))):
            target = patches[:, :, :, row, column]
            # Only past the stride can an earlier window have reached the same elements.
            self._scatter(g, target, place, 0.0 if row < self.stride[0] and column < self.stride[1] else target)
        return from_channels_last(inside, self.layout)


@cache
def _largest_and_place(dtype: DType) -> Reduction:
    def finish(trace: Trace, totals: Totals, _: Value) -> None:
        trace.table(dtype).store(totals[0])
        trace.table(INT32).store(totals[1])

    fold = folds.place_of_extreme(arithmetic(dtype), True)
    fold = fold._replace(identity=[fold.identity[0], constant(2**31 - 1, INT32)])
    return Reduction(lambda trace: [trace.stream(dtype).load(), cast(POSITION, INT32)], fold, finish)


_to_the_winner = kernel(lambda before, g, winner, place: before + where(winner == place.astype("int32"), g, 0))
_to_all = kernel(lambda before, g, count: before + g / count)


class MaxPool2d(_Pool):
    """The largest value in each window. Of equal ones the first gets the gradient."""

    def forward(self, x: Matrix) -> Matrix:
        patches = self._patches(x, -math.inf)
        y, self._winners = map(wrap, reductions.reduce(_largest_and_place(x.dtype), [patches._view], _WINDOW_AXES))
        return self._finish(y)

    def _scatter(self, g: Matrix, target: Matrix, place: int, before: Any) -> None:
        _to_the_winner(before, g, self._winners, place, out=target)


class AvgPool2d(_Pool):
    """The mean of each window. Padding counts as zeros, as it does by default in PyTorch."""

    def forward(self, x: Matrix) -> Matrix:
        return self._finish(self._patches(x, 0).mean(_WINDOW_AXES))

    def _scatter(self, g: Matrix, target: Matrix, place: int, before: Any) -> None:
        _to_all(before, g, float(math.prod(self.kernel_size)), out=target)
