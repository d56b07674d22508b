"""Exponentials, logarithms and powers as traced arithmetic.

Vendors' libraries round differently from each other. These use only operations that IEEE 754 defines exactly, so they
give the same bits everywhere, and they vectorize.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ..dtypes import BOOL, INT32
from ..ir.differentiate import derivative, flat
from ..ir.graph import Operand, Value, bitcast, bits_of, cast, constant, in_library, sqrt, to_float, unify, where
from .floats import (
    FORMATS,
    Pair,
    as_floats,
    as_pair,
    exact_product,
    exact_sum,
    is_integer,
    pair_product,
    polynomial,
    power_of_two,
    terms_for,
    with_sign_of,
)

LN2 = sum((Fraction(2, (2 * k + 1) * 3 ** (2 * k + 1)) for k in range(40)), Fraction(0))


def _ln2_parts(like: Value) -> tuple[float, float]:
    """ln 2 in two parts; the first is short enough to multiply by any exponent exactly."""
    form = FORMATS[like.dtype]
    scale = 1 << form.mantissa - form.bias.bit_length() - 1
    high = Fraction(round(LN2 * scale), scale)
    return float(high), float(LN2 - high)


def _share(g: Value, a: Value, b: Value) -> Value:
    """What the larger of two values gets. Equal ones get half each."""
    return where(a == b, 0.5 * g, where(a < b, 0, g))


@derivative(lambda g, y, a, b: (_share(g, a, b), _share(g, b, a)))
def maximum(first: Operand, second: Operand) -> Value:
    """The larger value. NaN wins, and +0 is larger than -0."""
    a, b = unify(first, second)
    if not a.is_float:
        return where(a > b, a, b)
    return where(a == b, bitcast(bits_of(a) & bits_of(b), a.dtype), where((a > b) | (a != a), a, b))


@derivative(lambda g, y, a, b: (_share(g, b, a), _share(g, a, b)))
def minimum(first: Operand, second: Operand) -> Value:
    """The smaller value. NaN wins, and -0 is smaller than +0."""
    a, b = unify(first, second)
    if not a.is_float:
        return where(a < b, a, b)
    return where(a == b, bitcast(bits_of(a) | bits_of(b), a.dtype), where((a < b) | (a != a), a, b))


@derivative(flat)
def sign(x: Value) -> Value:
    """-1 or 1; zero and NaN stay as they are."""
    return where(x > 0, 1, where(x < 0, -1, x))


def _limited(x: Value, low: float, high: float) -> Value:
    """NaN stays."""
    return where(x > high, high, where(x < low, low, x))


@derivative(lambda g, y, x: g * y)
def exp(operand: Operand) -> Value:
    return exp_of_pair(to_float(operand), None)


@derivative(lambda g, y, x: g * exp(x))
def expm1(operand: Operand) -> Value:
    x = to_float(operand)
    form = FORMATS[x.dtype]
    # Below the first limit the result rounds to -1, and at the second it has overflowed.
    low, high = -0.7 * (form.mantissa + 3), float(LN2 * (form.bias + 1)) + 0.1
    n, r, r_low = _reduce_by_ln2(_limited(x, low, high), None)
    reduced, half = r + (r_low + _exp_tail(r)), power_of_two(n - 1, x)
    return where(x == 0, x, where(n == 0, reduced, 2 * ((half - 0.5) + half * reduced)))


@derivative(lambda g, y, x: g * y * float(LN2))
def exp2(operand: Operand) -> Value:
    x = to_float(operand)
    limit = 2.0 * FORMATS[x.dtype].bias
    x = _limited(x, -limit, limit)
    return exp_of_pair(*pair_product((x, 0 * x), as_pair(LN2, x)))


@derivative(lambda g, y, x: g / x)
def log(operand: Operand) -> Value:
    return _log(to_float(operand), None)


@derivative(lambda g, y, x: g / (1 + x))
def log1p(operand: Operand) -> Value:
    x = to_float(operand)
    rounded = 1 + x
    # What the sum lost, relative to it, is what the logarithm lacks.
    return where(rounded == 1, x, _log(rounded, (x - (rounded - 1)) / rounded))


@derivative(lambda g, y, x: g / x * float(1 / LN2))
def log2(operand: Operand) -> Value:
    return _log_to_base(to_float(operand), LN2)


@derivative(lambda g, y, x: g / x * 0.4342944819032518)
def log10(operand: Operand) -> Value:
    # 10 is 2 ** 3 times 1.25, whose logarithm is 2 atanh(1 / 9).
    return _log_to_base(to_float(operand), 3 * LN2 + sum(Fraction(2, k * 9**k) for k in range(1, 50, 2)))


def _log_to_base(x: Value, log_of_base: Fraction) -> Value:
    """With spare bits throughout, so that the powers of the base give whole numbers."""
    high, low = pair_product(_log_pair(x), as_pair(1 / log_of_base, x))
    return _log_edges(x, high + low)


@derivative(lambda g, y, x: g * (1 - y) * y)
def sigmoid(operand: Operand) -> Value:
    x = to_float(operand)
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


def _logaddexp_rule(g: Value, _: Value, a: Value, b: Value) -> tuple[Value, Value]:
    gap = where((a == b) & (abs(a) == math.inf), 0, a - b)
    return g * sigmoid(gap), g * sigmoid(-gap)


@derivative(_logaddexp_rule)
def logaddexp(first: Operand, second: Operand) -> Value:
    a, b = as_floats(first, second)
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    # The exponential would magnify the rounding of the difference, so Knuth's two-sum recovers it.
    gap = smaller - larger
    kept = gap - smaller
    lost = (smaller - (gap - kept)) - (larger + kept)
    # Two equal infinities have no difference.
    return larger + log1p(exp_of_pair(where(a == b, 0, gap), where(a == b, 0, lost)))


def _log_edges(x: Value, result: Value) -> Value:
    return where(x == 0, -math.inf, where(x < 0, math.nan, where(x < math.inf, result, x)))


def _log(x: Value, correction: Value | None) -> Value:
    exponent, f = _split_exponent(x)
    s = f / (2 + f)
    series = s * s * polynomial(s * s, [2 / (2 * k + 1) for k in range(1, terms_for(x, 6, 13))])
    high, low = _ln2_parts(x)
    # log(1 + f) = 2 atanh(s), arranged around the exact f because 2s = f - sf.
    half_square = 0.5 * f * f
    small = exponent * low if correction is None else exponent * low + correction
    return _log_edges(x, exponent * high + (f - (half_square - (s * (half_square + series) + small))))


@derivative(lambda g, y, x: g * (1 - y * y))
def tanh(operand: Operand) -> Value:
    x = to_float(operand)
    doubled = where(abs(x) > 20, 40, 2 * abs(x))
    n, r, r_low = _reduce_by_ln2(doubled, None)
    scale = power_of_two(n, x)
    grown = (scale - 1) + scale * (r + (r_low + _exp_tail(r)))
    return with_sign_of(x, grown / (grown + 2))


def _power_rule(g: Value, y: Value, x: Value, exponent: Value) -> tuple[Value | None, Value | None]:
    if exponent.op == "const":
        return (None if exponent.detail == 0 else g * exponent * power(x, float(exponent.detail) - 1)), None
    # A zero base would give zero times infinity in both.
    lowered = where((exponent == 0) & (x == 0), 1, exponent - 1)
    return g * exponent * power(x, lowered), g * y * log(where(x == 0, 1, x))


@in_library
@derivative(_power_rule)
def power(base: Operand, exponent: Operand) -> Value:
    """`base ** exponent`, with C's special cases for floats. A representable result is exact."""
    x, y = unify(base, exponent)
    if not x.is_float:
        return _integer_power(*(cast(v, INT32) if v.dtype == BOOL else v for v in (x, y)))
    if y.op == "const" and float(y.detail) in _SHORTCUTS:
        return _SHORTCUTS[float(y.detail)](x)
    form = FORMATS[x.dtype]
    size = abs(x)
    log_high, log_low = _log_pair(size)
    # Beyond this any base but 1 overflows or underflows, and the exact product would overflow first.
    limit = 2.0 ** (form.mantissa + 16)
    bounded = _limited(y, -limit, limit)
    high, low = exact_product(log_high, bounded)
    result = exp_of_pair(high, low + log_low * bounded)
    result = where((size == 0) | (size == math.inf), where((size == 0) == (y < 0), math.inf, 0 * abs(bounded)), result)
    is_whole = is_integer(y)
    result = where(is_whole & ~is_integer(0.5 * y), with_sign_of(x, result), result)
    invalid = ((x < 0) & (size < math.inf) & ~is_whole) | (x != x) | (y != y)
    return where((y == 0) | (x == 1), 1, where(invalid, math.nan, result))


def _one(x: Value) -> Value:
    return constant(1, x.dtype)


#: Exponents that NumPy also treats apart; 0.5 is a square root there too.
_SHORTCUTS: dict[float, Callable[[Value], Value]] = {
    0.0: _one,
    1.0: Value.__pos__,
    2.0: lambda x: x * x,
    -1.0: lambda x: 1 / x,
    0.5: sqrt,
}
SHORTCUT_EXPONENTS = frozenset(_SHORTCUTS)


def cos_of_turns(turns: Value) -> Value:
    """cos(2 pi turns) for turns in [0, 1]."""
    quarter = abs(turns - 0.5) - 0.25
    terms, coefficient = [], math.tau
    for k in range(terms_for(turns, 7, 12)):
        terms.append(coefficient)
        coefficient *= -math.tau * math.tau / ((2 * k + 2) * (2 * k + 3))
    return quarter * polynomial(quarter * quarter, terms)


def _reduce_by_ln2(x: Value, x_low: Value | None) -> tuple[Value, Value, Value]:
    """The integer n and the pair r for which x = n ln 2 + r."""
    form = FORMATS[x.dtype]
    magic = constant(1.5 * 2.0**form.mantissa, x.dtype)
    shifted = x * float(1 / LN2) + magic
    n = shifted - magic
    high, low = _ln2_parts(x)
    return bits_of(shifted) - bits_of(magic), *exact_sum(x - n * high, n * -low if x_low is None else x_low - n * low)


def _exp_tail(r: Value) -> Value:
    """exp(r) - 1 - r."""
    return r * r * polynomial(r, [1 / math.factorial(k) for k in range(2, terms_for(r, 8, 14) + 1)])


def exp_of_pair(x: Value, x_low: Value | None, halved: bool = False) -> Value:
    """exp(x + x_low), or half of that, which overflows later."""
    form = FORMATS[x.dtype]
    limit = 0.7 * (form.bias + form.mantissa + 2)
    if x_low is not None:
        x_low = where(abs(x) > limit, 0, x_low)
    n, r, r_low = _reduce_by_ln2(_limited(x, -limit, limit), x_low)
    high, low = exact_sum(_one(r), r)
    mantissa = high + (low + (r_low * high + _exp_tail(r)))
    # Two factors, because 2**n alone may be out of range while the result is not. Each takes half of both biases.
    biased = n + (2 * form.bias - halved)
    first = biased >> 1
    return mantissa * bitcast(first << form.mantissa, x.dtype) * bitcast(biased - first << form.mantissa, x.dtype)


def _split_exponent(x: Value) -> Pair:
    """e and f for which a positive x = 2**e (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    form = FORMATS[x.dtype]
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = bits_of(where(subnormal, x * 2.0 ** (form.mantissa + 1), x))
    exponent = (bits - bits_of(constant(math.sqrt(0.5), x.dtype))) >> form.mantissa
    f = bitcast(bits - (exponent << form.mantissa), x.dtype) - 1
    as_float = cast(cast(exponent, INT32), x.dtype)
    return where(subnormal, as_float - (form.mantissa + 1), as_float), f


def _log_pair(x: Value) -> Pair:
    """log(x) with about ten bits to spare, which an exponent of several hundred uses up."""
    exponent, f = _split_exponent(x)
    divisor, divisor_low = exact_sum(constant(2, x.dtype), f)
    quotient = f / divisor
    product, product_low = exact_product(quotient, divisor)
    s = quotient, (((f - product) - product_low) - quotient * divisor_low) / divisor
    square = pair_product(s, s)
    two_thirds = x.dtype.type(2 / 3)
    rest = square[0] * polynomial(square[0], [2 / (2 * k + 1) for k in range(2, terms_for(x, 6, 13) + 1)])
    factor, factor_low = exact_sum(constant(two_thirds, x.dtype), rest)
    factor_low = factor_low + float(Fraction(2, 3) - Fraction(float(two_thirds)))
    series = pair_product(pair_product(square, s), (factor, factor_low))
    ln2_high, ln2_low = _ln2_parts(x)
    part, part_low = exact_sum(2 * s[0], series[0])
    total, total_low = exact_sum(exponent * ln2_high, part)
    return exact_sum(total, total_low + (part_low + (2 * s[1] + series[1]) + exponent * ln2_low))


def _integer_power(base: Value, exponent: Value) -> Value:
    """Wraps on overflow. A negative exponent gives the result truncated toward zero."""
    known = int(exponent.detail) if exponent.op == "const" and exponent.detail >= 0 else None
    result, square = _one(base), base
    for bit in range(8 * base.dtype.itemsize - 1 if known is None else known.bit_length()):
        result = where((exponent >> bit) & 1, result * square, result)
        square = square * square
    return where((exponent < 0) & (abs(base) != 1), 0, result)
