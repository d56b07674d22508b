"""Activation functions. Their gradient rules are part of the bits with which a stored run goes on."""

from __future__ import annotations

import math
from typing import Any

from ...kernels.dtypes import arithmetic
from ...matrix import functions
from ...matrix.functions import exp, log, where
from ...matrix.matrix import Matrix
from ...matrix.namespace import ufuncs
from ...matrix.user_kernel import FusedKernel, kernel
from .arrays import as_input, empty_like, wide, with_rule


def _by_output(x: Any, function: FusedKernel, chain: FusedKernel) -> Matrix:
    """A function whose slope follows from its output."""
    x = as_input(x, "x", None)
    return with_rule(
        lambda: function(x, out=empty_like(x)), [x], lambda _, g, y: [chain(g, y, out=empty_like(y))], keeps_result=True
    )


_RELU = kernel(lambda x: where(x < 0, 0, x)), kernel(lambda g, y: where(y <= 0, 0, g))
_SIGMOID = kernel(lambda x: 1 / (1 + exp(-x))), kernel(lambda g, y: g * (1 - y) * y)
_TANH = kernel(lambda x: functions.tanh(x)), kernel(lambda g, y: g * (1 - y * y))


def relu(x: Any) -> Matrix:
    """max(x, 0). Its gradient at 0 is 0."""
    return _by_output(x, *_RELU)


def sigmoid(x: Any) -> Matrix:
    """1 / (1 + exp(-x))."""
    return _by_output(x, *_SIGMOID)


def tanh(x: Any) -> Matrix:
    """The hyperbolic tangent."""
    return _by_output(x, *_TANH)


_leak = kernel(lambda value, x, slope: where(x > 0, value, value * slope))


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Matrix:
    """x above zero, and `negative_slope` times x elsewhere."""
    x, slope = as_input(x, "x", None), float(negative_slope)
    return with_rule(
        lambda: _leak(x, x, slope, out=empty_like(x)), [x], lambda _, g, x: [_leak(g, x, slope, out=empty_like(x))], [x]
    )


_silu = kernel(lambda x: x * ufuncs.sigmoid(x))


def silu(x: Any) -> Matrix:
    """x times its sigmoid."""
    x = as_input(x, "x", None)
    return _silu(x, out=empty_like(x))  # type: ignore[no-any-return]


_GELUS = {
    "none": kernel(lambda x: x * (0.5 + 0.5 * ufuncs.erf(x * math.sqrt(0.5)))),
    # (1 + tanh(u)) / 2 is the sigmoid of 2 u, in which nothing cancels.
    "tanh": kernel(lambda x: x * ufuncs.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))),
}


def check_approximation(approximate: Any) -> str:
    if not isinstance(approximate, str) or approximate not in _GELUS:
        raise ValueError(f"approximate: got {approximate!r}, expected 'none' or 'tanh'")
    return approximate


def gelu(x: Any, approximate: str = "none") -> Matrix:
    """x times the standard normal distribution function of x, or that function's approximation by "tanh"."""
    x = as_input(x, "x", None)
    return _GELUS[check_approximation(approximate)](x, out=empty_like(x))  # type: ignore[no-any-return]


def softmax(x: Any, axis: int = -1) -> Matrix:
    """exp(x) over its sum along an axis."""
    return functions.softmax(as_input(x, "x", None), axis)


_total_exp = kernel(lambda x, peak: exp(x - peak), reduce="sum")
_log_share = kernel(lambda x, peak, total: x - peak - log(total))
_log_softmax_chain = kernel(lambda g, y, total: g - exp(y) * total)


def log_softmax(x: Any, axis: int = -1) -> Matrix:
    """The logarithm of the softmax, without overflow or underflow."""
    x = as_input(x, "x", None)

    def forward() -> Any:
        # A wide peak makes the sum wide too: float16 cannot hold one over many classes.
        peak = wide(x.max(axis, keepdims=True))
        return _log_share(x, peak, _total_exp(x, peak, axis=axis, keepdims=True), out=empty_like(x))

    def backward(_: object, g: Matrix, y: Matrix) -> list[Matrix]:
        return [_log_softmax_chain(g, y, g.sum(axis, arithmetic(y.dtype), keepdims=True), out=empty_like(y))]

    return with_rule(forward, [x], backward, keeps_result=True)
