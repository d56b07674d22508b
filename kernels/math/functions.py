"""Elementary functions as traced arithmetic.

Vendors' libraries round differently from each other. These use only operations that IEEE 754 defines exactly, so they
give the same bits everywhere, and they vectorize.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from ..dtypes import BOOL, FLOAT32, FLOAT64, INT32
from ..ir.graph import Operand, Value, bitcast, bits_of, cast, constant, in_library, sqrt, to_float, unify, where

#: A number held as the sum of a float and a much smaller one.
Pair: TypeAlias = tuple[Value, Value]

_LN2 = sum((Fraction(2, (2 * k + 1) * 3 ** (2 * k + 1)) for k in range(40)), Fraction(0))


class _Format(NamedTuple):
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    cos_terms: int

    @property
    def ln2(self) -> tuple[float, float]:
        """ln 2 in two parts; the first is short enough to multiply by any exponent exactly."""
        scale = 1 << self.mantissa - self.bias.bit_length() - 1
        high = Fraction(round(_LN2 * scale), scale)
        return float(high), float(_LN2 - high)


_FORMATS = {FLOAT32: _Format(23, 127, 8, 6, 7), FLOAT64: _Format(52, 1023, 14, 13, 12)}


def maximum(first: Operand, second: Operand) -> Value:
    """The larger value. NaN wins, and +0 is larger than -0."""
    a, b = unify(first, second)
    if not a.is_float:
        return where(a > b, a, b)
    return where(a == b, bitcast(bits_of(a) & bits_of(b), a.dtype), where((a > b) | (a != a), a, b))


def minimum(first: Operand, second: Operand) -> Value:
    """The smaller value. NaN wins, and -0 is smaller than +0."""
    a, b = unify(first, second)
    if not a.is_float:
        return where(a < b, a, b)
    return where(a == b, bitcast(bits_of(a) | bits_of(b), a.dtype), where((a < b) | (a != a), a, b))


def sign(x: Value) -> Value:
    """-1 or 1; zero and NaN stay as they are."""
    return where(x > 0, 1, where(x < 0, -1, x))


def exp(operand: Operand) -> Value:
    return _exp(to_float(operand), None)


def log(operand: Operand) -> Value:
    x = to_float(operand)
    form = _FORMATS[x.dtype]
    exponent, f = _split_exponent(x)
    s = f / (2 + f)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(1, form.log_terms)])
    high, low = form.ln2
    # log(1 + f) = 2 atanh(s), arranged around the exact f because 2s = f - sf.
    half_square = 0.5 * f * f
    result = exponent * high + (f - (half_square - (s * (half_square + series) + exponent * low)))
    return where(x == 0, -math.inf, where(x < 0, math.nan, where(x < math.inf, result, x)))


def tanh(operand: Operand) -> Value:
    x = to_float(operand)
    doubled = where(abs(x) > 20, 40, 2 * abs(x))
    n, r, r_low = _reduce_by_ln2(doubled, None)
    scale = _power_of_two(n, x)
    expm1 = (scale - 1) + scale * (r + (r_low + _exp_tail(r)))
    return _with_sign_of(x, expm1 / (expm1 + 2))


@in_library
def power(base: Operand, exponent: Operand) -> Value:
    """`base ** exponent`, with C's special cases for floats. A representable result is exact."""
    x, y = unify(base, exponent)
    if not x.is_float:
        return _integer_power(*(cast(v, INT32) if v.dtype == BOOL else v for v in (x, y)))
    if y.op == "const" and float(y.detail) in _SHORTCUTS:
        return _SHORTCUTS[float(y.detail)](x)
    form = _FORMATS[x.dtype]
    size = abs(x)
    log_high, log_low = _log_pair(size)
    # Beyond this any base but 1 overflows or underflows, and the exact product would overflow first.
    limit = 2.0 ** (form.mantissa + 16)
    bounded = where(y > limit, limit, where(y < -limit, -limit, y))
    high, low = _exact_product(log_high, bounded)
    result = _exp(high, low + log_low * bounded)
    result = where((size == 0) | (size == math.inf), where((size == 0) == (y < 0), math.inf, 0 * abs(bounded)), result)
    is_integer = _is_integer(y)
    result = where(is_integer & ~_is_integer(0.5 * y), _with_sign_of(x, result), result)
    invalid = ((x < 0) & (size < math.inf) & ~is_integer) | (x != x) | (y != y)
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
    for k in range(_FORMATS[turns.dtype].cos_terms):
        terms.append(coefficient)
        coefficient *= -math.tau * math.tau / ((2 * k + 2) * (2 * k + 3))
    return quarter * _polynomial(quarter * quarter, terms)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return where(bits_of(x) < 0, -magnitude, magnitude)


def _is_integer(x: Value) -> Value:
    large = 2.0 ** _FORMATS[x.dtype].mantissa
    return (abs(x) >= large) | ((abs(x) + large) - large == abs(x))


def _exact_sum(larger: Value, smaller: Value) -> Pair:
    total = larger + smaller
    return total, smaller - (total - larger)


def _exact_product(a: Value, b: Value) -> Pair:
    """Dekker's product, which needs no fused multiply-add."""

    def halves(x: Value) -> Pair:
        scaled = x * float((1 << (_FORMATS[x.dtype].mantissa + 2) // 2) + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a1, a2), (b1, b2), product = halves(a), halves(b), a * b
    return product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2


def _pair_product(a: Pair, b: Pair) -> Pair:
    high, low = _exact_product(a[0], b[0])
    return high, low + (a[0] * b[1] + a[1] * b[0])


def _power_of_two(n: Value, like: Value) -> Value:
    form = _FORMATS[like.dtype]
    return bitcast((n + form.bias) << form.mantissa, like.dtype)


def _reduce_by_ln2(x: Value, x_low: Value | None) -> tuple[Value, Value, Value]:
    """The integer n and the pair r for which x = n ln 2 + r."""
    form = _FORMATS[x.dtype]
    magic = constant(1.5 * 2.0**form.mantissa, x.dtype)
    shifted = x * float(1 / _LN2) + magic
    n = shifted - magic
    high, low = form.ln2
    return bits_of(shifted) - bits_of(magic), *_exact_sum(x - n * high, n * -low if x_low is None else x_low - n * low)


def _exp_tail(r: Value) -> Value:
    """exp(r) - 1 - r."""
    return r * r * _polynomial(r, [1 / math.factorial(k) for k in range(2, _FORMATS[r.dtype].exp_terms + 1)])


def _exp(x: Value, x_low: Value | None) -> Value:
    form = _FORMATS[x.dtype]
    limit = 0.7 * (form.bias + form.mantissa + 2)
    if x_low is not None:
        x_low = where(abs(x) > limit, 0, x_low)
    n, r, r_low = _reduce_by_ln2(where(x > limit, limit, where(x < -limit, -limit, x)), x_low)
    high, low = _exact_sum(_one(r), r)
    mantissa = high + (low + (r_low * high + _exp_tail(r)))
    # Two factors, because 2**n alone may be out of range while the result is not.
    return mantissa * _power_of_two(n >> 1, x) * _power_of_two(n - (n >> 1), x)


def _split_exponent(x: Value) -> Pair:
    """e and f for which a positive x = 2**e (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    form = _FORMATS[x.dtype]
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = bits_of(where(subnormal, x * 2.0 ** (form.mantissa + 1), x))
    exponent = (bits - bits_of(constant(math.sqrt(0.5), x.dtype))) >> form.mantissa
    f = bitcast(bits - (exponent << form.mantissa), x.dtype) - 1
    as_float = cast(cast(exponent, INT32), x.dtype)
    return where(subnormal, as_float - (form.mantissa + 1), as_float), f


def _log_pair(x: Value) -> Pair:
    """log(x) with about ten bits to spare, which an exponent of several hundred uses up."""
    form = _FORMATS[x.dtype]
    exponent, f = _split_exponent(x)
    divisor, divisor_low = _exact_sum(constant(2, x.dtype), f)
    quotient = f / divisor
    product, product_low = _exact_product(quotient, divisor)
    s = quotient, (((f - product) - product_low) - quotient * divisor_low) / divisor
    square = _pair_product(s, s)
    two_thirds = x.dtype.type(2 / 3)
    rest = square[0] * _polynomial(square[0], [2 / (2 * k + 1) for k in range(2, form.log_terms + 1)])
    factor, factor_low = _exact_sum(constant(two_thirds, x.dtype), rest)
    factor_low = factor_low + float(Fraction(2, 3) - Fraction(float(two_thirds)))
    series = _pair_product(_pair_product(square, s), (factor, factor_low))
    ln2_high, ln2_low = form.ln2
    part, part_low = _exact_sum(2 * s[0], series[0])
    total, total_low = _exact_sum(exponent * ln2_high, part)
    return _exact_sum(total, total_low + (part_low + (2 * s[1] + series[1]) + exponent * ln2_low))


def _integer_power(base: Value, exponent: Value) -> Value:
    """Wraps on overflow. A negative exponent gives the result truncated toward zero."""
    known = int(exponent.detail) if exponent.op == "const" and exponent.detail >= 0 else None
    result, square = _one(base), base
    for bit in range(8 * base.dtype.itemsize - 1 if known is None else known.bit_length()):
        result = where((exponent >> bit) & 1, result * square, result)
        square = square * square
    return where((exponent < 0) & (abs(base) != 1), 0, result)
