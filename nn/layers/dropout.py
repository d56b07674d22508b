"""Dropout, with masks that are a function of the seed, the step, the layer's name and each element's index."""

from __future__ import annotations

from functools import cache

import numpy as np

from ...devices.protocol import Device
from ...devices.runtime import recording
from ...devices.runtime.checks import check_number
from ...devices.runtime.launch import launch
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import INT32, INT64, UINT32, DType, arithmetic
from ...kernels.ir.graph import cast, where
from ...kernels.ir.trace import Trace
from ...kernels.math import random
from ...kernels.skeletons.map import Map
from ...matrix.functions import multiply
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from ..description import built_in
from ..functional.arrays import input_of, with_rule
from ..layer import Layer, fresh_key

_LEVELS = 1 << 24
#: A later run in the same step takes its random numbers from this much further on.
_RUN = 1 << 44


@cache
def _masking(dtype: DType) -> Map:
    """Arrays: the result, the factors, the source, and the counter.

    Scalars: the index of the first element in the global batch, how far each earlier run moves that on,
    the level below which to drop, and the factor.
    """
    trace = Trace()
    result, factors = trace.stream(dtype), trace.stream(arithmetic(dtype))
    source, counter = trace.stream(dtype), trace.table(INT64)
    key = random.threefry(random.words(counter.load(0)), random.words(counter.load(1)))
    first = trace.scalar(INT64) + trace.scalar(INT64) * counter.load(2)
    (low, high), lane = random.words(trace.start + first), cast(trace.lane, UINT32)
    level = cast(random.threefry(key, (low + lane, where(low + lane < low, high + 1, high)))[0] >> 8, INT32)
    # A product rather than a choice, so that a dropped NaN stays visible, as in PyTorch.
    factor = where(level < trace.scalar(INT32), 0, trace.scalar(arithmetic(dtype)))
    result.store(source.load() * factor)
    factors.store(factor)
    return Map(trace)


def check_probability(p: object, argument: str) -> float:
    return check_number(p, argument, 0.0, 1.0, below=False)


@built_in
class Dropout(Layer):
    """In training, zeroes each element with probability `p` and scales the others by 1 / (1 - p)."""

    _TRAITS = Traits(output_shape="same")
    #: Whether a session's step is under way that has been counted.
    _is_in_step = False

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability(p, "p")
        # The key, the count of training passes and that of the runs in this step live on the device, so that a
        # replayed step, or each turn of a loop, draws a new mask.
        with recording.paused():
            self._counter = Matrix([fresh_key(), 0, 0], INT64, "numpy")
        self._rows = 0, 1

    def _reseed(self, key: int, step: int) -> None:
        self._counter.copy_from(np.array([key, step, 0], INT64))
        self._place_rows(0, 1)

    def _place_rows(self, first: int, count: int) -> None:
        if count and self._rows != (first, count):
            self._rows = first, count
        elif not count and self.training:
            self._counter[1:2] += 1

    def _begin_step(self, device: Device) -> None:
        if self.training:
            self._count_pass(device)
            self._counter[2:] = 0
            self._is_in_step = True

    def _end_step(self) -> None:
        vars(self).pop("_is_in_step", None)

    def _count_pass(self, device: Device) -> None:
        if self._counter.device.info is not device.info:
            with recording.paused():
                self._counter = self._counter.to(device)
        self._counter[1:2] += 1

    def _masked(self, x: Matrix, factors: Matrix, p: float) -> Matrix:
        result = Matrix.empty(x.shape, x.dtype, x.device)
        first, count = self._rows
        # An input that is no whole number of values a sample still gets other masks on each rank.
        skipped = first * (x.size if x.size % count else x.size // count)
        scalars = [skipped, _RUN * self._is_in_step, round(p * _LEVELS), 1 / (1 - p) if p < 1 else 0.0]
        launch(_masking(x.dtype), [unwrap(array) for array in (result, factors, x, self._counter)], scalars)
        return result

    def forward(self, x: Matrix) -> Matrix:
        x = input_of(self, x)
        return self._dropped(x, self.p) if self.training else x

    def _at(self, p: float, x: Matrix) -> Matrix:
        """For a layer that holds this one, and has the probability among its own options."""
        return self._dropped(x, p) if self.training and check_probability(p, "dropout") else x

    def _dropped(self, x: Matrix, p: float) -> Matrix:
        if not self._is_in_step:
            self._count_pass(x.device)
        factors = Matrix.empty(x.shape, arithmetic(x.dtype), x.device)
        result = with_rule(lambda: self._masked(x, factors, p), [x], _through_mask, [factors])
        if self._is_in_step:
            self._counter[2:] += 1
        return result


def _through_mask(_: object, g: Matrix, factors: Matrix) -> list[Matrix]:
    return [multiply(g, factors, out=Matrix.empty(g.shape, g.dtype, g.device))]
