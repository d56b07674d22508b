"""The hyperbolic functions other than tanh, their inverses, and the hypotenuse."""

from __future__ import annotations

import math

from ..ir.differentiate import derivative
from ..ir.graph import Operand, Value, constant, sqrt, to_float, where
from .floats import FORMATS, as_floats, with_sign_of
from .functions import LN2, exp_of_pair, expm1, log1p


def _sinh_rule(g: Value, _: Value, x: Value) -> Value:
    return g * cosh(x)


@derivative(_sinh_rule)
def sinh(operand: Operand) -> Value:
    x = to_float(operand)
    grown, half = expm1(abs(x)), exp_of_pair(abs(x), None, halved=True)
    return with_sign_of(x, where(abs(x) < 1, 0.5 * (grown + grown / (grown + 1)), half - 0.25 / half))


@derivative(lambda g, y, x: g * sinh(x))
def cosh(operand: Operand) -> Value:
    half = exp_of_pair(abs(to_float(operand)), None, halved=True)
    result = half + 0.25 / half
    return where(result < 1, 1, result)


def _arcsinh_rule(g: Value, _: Value, x: Value) -> Value:
    return g / hypot(x, 1)


@derivative(_arcsinh_rule)
def arcsinh(operand: Operand) -> Value:
    x = to_float(operand)
    return with_sign_of(x, _log1p_or_double(abs(x), abs(x) + x * x / (1 + sqrt(1 + x * x))))


@derivative(lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)))
def arccosh(operand: Operand) -> Value:
    x = to_float(operand)
    excess = x - 1
    return where(x < 1, math.nan, _log1p_or_double(x, excess + sqrt(2 * excess + excess * excess)))


def _log1p_or_double(x: Value, argument: Value) -> Value:
    """log1p(argument), or log(2 x) for an x so large that the two are equal and the argument may overflow."""
    is_large = x > 2.0 ** (FORMATS[x.dtype].mantissa + 1)
    return log1p(where(is_large, x, argument)) + where(is_large, constant(float(LN2), x.dtype), 0)


@derivative(lambda g, y, x: g / ((1 - x) * (1 + x)))
def arctanh(operand: Operand) -> Value:
    x = to_float(operand)
    size = abs(x)
    ratio = 2 * size / (1 - size)
    return with_sign_of(x, where(size > 1, math.nan, 0.5 * log1p(where(size < 0.5, 2 * size + ratio * size, ratio))))


@derivative(lambda g, y, a, b: [where(y == 0, 0, g * (x / y)) for x in (a, b)])
def hypot(first: Operand, second: Operand) -> Value:
    a, b = map(abs, as_floats(first, second))
    # Powers of two bring the larger square into range, and round nothing.
    bias = FORMATS[a.dtype].bias
    edge, up = 2.0 ** (bias // 3), constant(2.0 ** (3 * bias // 4), a.dtype)
    is_large, is_small = (a > edge) | (b > edge), (a < 1 / edge) & (b < 1 / edge)
    scale, back = where(is_large, 1 / up, where(is_small, up, 1)), where(is_large, up, where(is_small, 1 / up, 1))
    x, y = a * scale, b * scale
    return where((a == math.inf) | (b == math.inf), math.inf, sqrt(x * x + y * y) * back)
