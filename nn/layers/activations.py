"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from ...devices.runtime.checks import check_count, check_number
from ...kernels.dtypes import arithmetic
from ...matrix.functions import exp, log, softmax, tanh, where
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from ...matrix.user_kernel import FusedKernel, kernel
from ..description import built_in
from ..functional.arrays import as_gradient, empty_like, saved, wide
from ..layer import Layer
from .pooling import MaxPool2d


class _Elementwise(Layer):
    """A function whose slope follows from its output."""

    _TRAITS = Traits(output_shape="same")
    _function: FusedKernel
    _chain: FusedKernel

    def forward(self, x: Matrix) -> Matrix:
        self._output = y = empty_like(x)
        self._function(x, out=y)
        return y

    def backward(self, gradient: Matrix) -> Matrix:
        y = saved(self, "_output")
        result: Matrix = self._chain(as_gradient(self, gradient, y), y, out=empty_like(y))
        return result


@built_in
class ReLU(_Elementwise):
    """max(x, 0)."""

    _function = kernel(lambda x: where(x < 0, 0, x))
    _chain = kernel(lambda g, y: where(y <= 0, 0, g))

    def _may_follow(self, other: Layer) -> bool:
        # A window with no positive value gives zero and passes no gradient, whichever of its values wins.
        return type(self) is ReLU and type(other) is MaxPool2d


@built_in
class Sigmoid(_Elementwise):
    """1 / (1 + exp(-x))."""

    _function = kernel(lambda x: 1 / (1 + exp(-x)))
    _chain = kernel(lambda g, y: g * (1 - y) * y)


@built_in
class Tanh(_Elementwise):
    """The hyperbolic tangent."""

    _function = kernel(lambda x: tanh(x))
    _chain = kernel(lambda g, y: g * (1 - y * y))


@kernel
def _leak(value: Any, x: Any, slope: Any) -> Any:
    return where(x > 0, value, value * slope)


@built_in
class LeakyReLU(Layer):
    """x above zero, and `negative_slope` times x elsewhere."""

    _TRAITS = Traits(output_shape="same")

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = check_number(negative_slope, "negative_slope", -math.inf, above=True)

    def forward(self, x: Matrix) -> Matrix:
        self._input = x
        return self._leaked(x, x)

    def backward(self, gradient: Matrix) -> Matrix:
        x = saved(self, "_input")
        return self._leaked(as_gradient(self, gradient, x), x)

    def _leaked(self, value: Matrix, x: Matrix) -> Matrix:
        result: Matrix = _leak(value, x, self.negative_slope, out=empty_like(x))
        return result


_total_product = kernel(lambda g, y: g * y, reduce="sum")
_softmax_chain = kernel(lambda g, y, total: y * (g - total))
_total_exp = kernel(lambda x, peak: exp(x - peak), reduce="sum")
_log_share = kernel(lambda x, peak, total: x - peak - log(total))
_log_softmax_chain = kernel(lambda g, y, total: g - exp(y) * total)


class _AlongAxis(Layer):
    _TRAITS = Traits(output_shape="same")

    def __init__(self, axis: int = -1) -> None:
        self.axis = check_count(axis, "axis", -32, 31)


@built_in
class Softmax(_AlongAxis):
    """exp(x) over its sum along an axis."""

    def forward(self, x: Matrix) -> Matrix:
        self._output = softmax(x, self.axis)
        return self._output

    def backward(self, gradient: Matrix) -> Matrix:
        y = saved(self, "_output")
        gradient = as_gradient(self, gradient, y)
        # The gradient and the total may nearly cancel, so the total is not rounded to 16 bits.
        total = _total_product(wide(gradient), y, axis=self.axis, keepdims=True)
        result: Matrix = _softmax_chain(gradient, y, total, out=empty_like(y))
        return result


@built_in
class LogSoftmax(_AlongAxis):
    """The logarithm of the softmax, without overflow or underflow."""

    def forward(self, x: Matrix) -> Matrix:
        # A wide peak makes the sum wide too: float16 cannot hold one over many classes.
        peak = wide(x.max(self.axis, keepdims=True))
        total = _total_exp(x, peak, axis=self.axis, keepdims=True)
        self._output = y = empty_like(x)
        _log_share(x, peak, total, out=y)
        return y

    def backward(self, gradient: Matrix) -> Matrix:
        y = saved(self, "_output")
        gradient = as_gradient(self, gradient, y)
        total = gradient.sum(self.axis, arithmetic(y.dtype), keepdims=True)
        result: Matrix = _log_softmax_chain(gradient, y, total, out=empty_like(y))
        return result
