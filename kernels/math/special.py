"""The error function and the logarithm of the gamma function."""

from __future__ import annotations

import math
from decimal import Decimal

from ..ir.differentiate import derivative
from ..ir.graph import Operand, Value, to_float, where
from .fitting import decimal_pi, fit, series
from .floats import polynomial, rint, terms_for, with_sign_of
from .functions import exp, log
from .trigonometry import cos, sin, sine_within_quarter_turn

#: From here on Stirling's series serves.
_STIRLING, _DIGAMMA_STEPS = 8, 10


@derivative(lambda g, y, x: g * exp(-x * x) * 1.1283791670955126)
def erf(operand: Operand) -> Value:
    x = to_float(operand)
    near = abs(x) + abs(x) * polynomial(x * x, fit(_erf_near_zero, 0.0, 1.0, terms_for(x, 7, 13)))
    # Beyond 6 the result rounds to 1. The substitution brings the singularity at infinity far from the interval.
    size = where(abs(x) > 6, 6, abs(x))
    tail = polynomial((size - 3) / (size + 3), fit(_scaled_erfc, -0.5, 0.34, terms_for(x, 8, 16)))
    return with_sign_of(x, where(size < 1, near, 1 - exp(-size * size) * tail))


def _erf_over_x(square: Decimal) -> Decimal:
    return 2 / decimal_pi().sqrt() * (-square).exp() * series(lambda n: 2 * square / (2 * n + 1))


def _erf_near_zero(square: Decimal) -> Decimal:
    return _erf_over_x(square) - 1


def _scaled_erfc(t: Decimal) -> Decimal:
    x = 3 * (1 + t) / (1 - t)
    return (1 - x * _erf_over_x(x * x)) * (x * x).exp()


def _digamma(given: Value) -> Value:
    """The slope of lgamma. It is all made of differentiable functions, which gives the higher derivatives."""
    x = where(given < 0, 1 - given, given)
    far = x + _DIGAMMA_STEPS
    square = 1 / (far * far)
    bernoulli = [1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12]
    result = log(far) - 0.5 / far - square * polynomial(square, bernoulli)
    for step in reversed(range(_DIGAMMA_STEPS)):
        result = result - 1 / (x + step)
    angle = math.pi * (given - rint(given))
    return where(given < 0, result - math.pi * cos(angle) / sin(angle), result)


@derivative(lambda g, y, x: g * _digamma(x))
def lgamma(operand: Operand) -> Value:
    """log |gamma(x)|."""
    given = to_float(operand)
    is_reflected = given < -0.5
    x = where(is_reflected, -given, given)

    # gamma(x) is gamma(2 + t), with t within 1/2, times or over a product of the numbers in between.
    whole = rint(x)
    t, product = x - whole, where(whole == 0, abs(x) * (1 + x), where(whole == 1, x, 1))
    for step in range(1, _STIRLING - 1):
        product = where(whole - 2 >= step, product * (x - step), product)
    is_large = x >= _STIRLING
    logarithm = log(where(is_large, x, product))
    near_two = t * polynomial(t, fit(_lgamma_near_two, -0.5, 0.5, terms_for(x, 10, 20)))
    inverse = 1 / x
    remainder = inverse * polynomial(inverse * inverse, fit(_stirling_remainder, 0.0, 1 / 64, terms_for(x, 2, 6)))
    stirling = (x - 0.5) * (logarithm - 1) + (remainder + 0.4189385332046727)  # (log(2 pi) - 1) / 2
    result = where(is_large, stirling, where(whole < 2, near_two - logarithm, near_two + logarithm))

    # Euler's reflection: gamma(x) gamma(-x) = -pi / (x sin(pi x)).
    reflected = where(t == 0, math.inf, -log(x * abs(sine_within_quarter_turn(t * math.pi)) * (1 / math.pi)) - result)
    return where(x == math.inf, x, where(is_reflected, reflected, result))


def _log_gamma(s: Decimal) -> Decimal:
    """By the series of the incomplete gamma function, up to a point beyond which nothing is left."""
    end = 3 * s + 200
    return s * end.ln() - end + (series(lambda n: end / (s + n)) / s).ln()


def _lgamma_near_two(t: Decimal) -> Decimal:
    return _log_gamma(2 + t) / t


def _stirling_remainder(inverse_square: Decimal) -> Decimal:
    x = 1 / inverse_square.sqrt()
    return x * (_log_gamma(x) - (x - Decimal("0.5")) * x.ln() + x - (2 * decimal_pi()).ln() / 2)
