"""Activation functions."""

from __future__ import annotations

import math

from ...devices.runtime.checks import check_count, check_number
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from .. import functional
from ..description import built_in
from ..functional.activations import check_approximation
from ..functional.arrays import input_of
from ..layer import Layer


class _KeepsShape(Layer):
    _TRAITS = Traits(output_shape="same")


@built_in
class ReLU(_KeepsShape):
    """max(x, 0)."""

    def forward(self, x: Matrix) -> Matrix:
        return functional.relu(input_of(self, x))


@built_in
class Sigmoid(_KeepsShape):
    """1 / (1 + exp(-x))."""

    def forward(self, x: Matrix) -> Matrix:
        return functional.sigmoid(input_of(self, x))


@built_in
class Tanh(_KeepsShape):
    """The hyperbolic tangent."""

    def forward(self, x: Matrix) -> Matrix:
        return functional.tanh(input_of(self, x))


@built_in
class LeakyReLU(_KeepsShape):
    """x above zero, and `negative_slope` times x elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = check_number(negative_slope, "negative_slope", -math.inf, above=True)

    def forward(self, x: Matrix) -> Matrix:
        return functional.leaky_relu(input_of(self, x), self.negative_slope)


@built_in
class SiLU(_KeepsShape):
    """x times its sigmoid."""

    def forward(self, x: Matrix) -> Matrix:
        return functional.silu(input_of(self, x))


@built_in
class GELU(_KeepsShape):
    """x times the standard normal distribution function of x, or that function's approximation by "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = check_approximation(approximate)

    def forward(self, x: Matrix) -> Matrix:
        return functional.gelu(input_of(self, x), self.approximate)


class _AlongAxis(_KeepsShape):
    def __init__(self, axis: int = -1) -> None:
        self.axis = check_count(axis, "axis", -32, 31)


@built_in
class Softmax(_AlongAxis):
    """exp(x) over its sum along an axis."""

    def forward(self, x: Matrix) -> Matrix:
        return functional.softmax(input_of(self, x), self.axis)


@built_in
class LogSoftmax(_AlongAxis):
    """The logarithm of the softmax, without overflow or underflow."""

    def forward(self, x: Matrix) -> Matrix:
        return functional.log_softmax(input_of(self, x), self.axis)
