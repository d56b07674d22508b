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
    """Arrays: the result, the factors, the source, and the key and step.

    Scalars: the index of the first element in the global batch, the level below which to drop, and the factor.
    """
    trace = Trace()
    result, factors = trace.stream(dtype), trace.stream(arithmetic(dtype))
    source, counter = trace.stream(dtype), trace.table(INT64)
    key = random.threefry(random.words(counter.load(0)), random.words(counter.load(1)))
    (low, high), lane = random.words(trace.start + trace.scalar(INT64)), cast(trace.lane, UINT32)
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
    #: How often it has run in the session's step that is under way, if there is one.
    _runs: int | None = None

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability(p, "p")
        # The key and the count of training passes live on the device, so that a replayed step draws a new mask.
        self._counter = Matrix([fresh_key(), 0], INT64, "numpy")
        self._rows = 0, 1

    def _reseed(self, key: int, step: int) -> None:
        self._counter.copy_from(np.array([key, step], INT64))
        self._rows = 0, 1

    def _place_rows(self, first: int, count: int) -> None:
        if count:
            self._rows = first, count
        elif self.training:
            self._counter[1:] += 1

    def _begin_step(self) -> None:
        self._runs = 0

    def _end_step(self, device: Device | None) -> None:
        runs, self._runs = self._runs, None
        if device is not None and self.training and runs == 0:
            self._count_pass(device)

    def _count_pass(self, device: Device) -> None:
        if self._counter.device.info is not device.info:
            recording.forbid("the first pass of a Dropout on a device")
            self._counter = self._counter.to(device)
        self._counter[1:] += 1

    def _masked(self, x: Matrix, factors: Matrix, p: float) -> Matrix:
        result = Matrix.empty(x.shape, x.dtype, x.device)
        first, count = self._rows
        # An input that is no whole number of values a sample still gets other masks on each rank.
        skipped = first * (x.size if x.size % count else x.size // count)
        scalars = [skipped + (self._runs or 0) * _RUN, round(p * _LEVELS), 1 / (1 - p) if p < 1 else 0.0]
        launch(_masking(x.dtype), [unwrap(array) for array in (result, factors, x, self._counter)], scalars)
        return result

    def forward(self, x: Matrix) -> Matrix:
        x = input_of(self, x)
        return self._dropped(x, self.p) if self.training else x

    def _at(self, p: float, x: Matrix) -> Matrix:
        """For a layer that holds this one, and has the probability among its own options."""
        if self.training and check_probability(p, "dropout"):
            return self._dropped(x, p)
        # Most such layers have no dropout, and are spared the launch that counts the step.
        self._runs = None
        return x

    def _dropped(self, x: Matrix, p: float) -> Matrix:
        if not self._runs:
            self._count_pass(x.device)
        factors = Matrix.empty(x.shape, arithmetic(x.dtype), x.device)
        result = with_rule(lambda: self._masked(x, factors, p), [x], _through_mask, [factors])
        self._runs = None if self._runs is None else self._runs + 1
        return result


def _through_mask(_: object, g: Matrix, factors: Matrix) -> list[Matrix]:
    return [multiply(g, factors, out=Matrix.empty(g.shape, g.dtype, g.device))]
