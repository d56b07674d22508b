"""What the elementary functions are built from: a float's bits, exact sums and products, and rounding."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from ..dtypes import FLOAT32, FLOAT64
from ..ir.differentiate import derivative, flat
from ..ir.graph import Operand, Value, bitcast, bits_of, constant, to_float, unify, where

#: A number held as the sum of a float and a much smaller one.
Pair: TypeAlias = tuple[Value, Value]


class Format(NamedTuple):
    #: The bits of the stored mantissa, without the hidden one.
    mantissa: int
    bias: int


FORMATS = {FLOAT32: Format(23, 127), FLOAT64: Format(52, 1023)}


def terms_for(x: Value, single: int, double: int) -> int:
    """How many terms of a polynomial the dtype needs."""
    return single if x.dtype == FLOAT32 else double


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The coefficients start with the constant one."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def as_pair(number: Fraction, like: Value) -> Pair:
    high = constant(float(number), like.dtype)
    return high, constant(float(number - Fraction(float(high.detail))), like.dtype)


def exact_sum(larger: Value, smaller: Value) -> Pair:
    """The rounded sum and its error. The first term must be 0, or have an exponent at least as high as the second's."""
    total = larger + smaller
    return total, smaller - (total - larger)


def exact_product(a: Value, b: Value) -> Pair:
    """Dekker's product, which needs no fused multiply-add."""

    def halves(x: Value) -> Pair:
        scaled = x * float((1 << (FORMATS[x.dtype].mantissa + 2) // 2) + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a1, a2), (b1, b2), product = halves(a), halves(b), a * b
    return product, ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2


def pair_product(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a[0], b[0])
    return high, low + (a[0] * b[1] + a[1] * b[0])


def power_of_two(n: Value, like: Value) -> Value:
    form = FORMATS[like.dtype]
    return bitcast((n + form.bias) << form.mantissa, like.dtype)


def with_sign_of(x: Value, magnitude: Value) -> Value:
    """The magnitude, negated where the sign bit of `x` is set."""
    return where(bits_of(x) < 0, -magnitude, magnitude)


def is_integer(x: Value) -> Value:
    large = 2.0 ** FORMATS[x.dtype].mantissa
    return (abs(x) >= large) | ((abs(x) + large) - large == abs(x))


def as_floats(*operands: Operand) -> tuple[Value, ...]:
    return tuple(map(to_float, unify(*operands)))


@derivative(lambda g, y, a, b: (where(a == 0, 0, where((a < 0) == (y < 0), g, -g)), None))
def copysign(magnitude: Operand, sign: Operand) -> Value:
    a, b = as_floats(magnitude, sign)
    return with_sign_of(b, abs(a))


@derivative(flat)
def rint(operand: Operand) -> Value:
    """To the nearest whole number, and from a tie to the even one."""
    x = to_float(operand)
    large = 2.0 ** FORMATS[x.dtype].mantissa
    return with_sign_of(x, where(abs(x) < large, (abs(x) + large) - large, abs(x)))


@derivative(flat)
def floor(operand: Operand) -> Value:
    (x,) = unify(operand)
    return where((nearest := rint(x)) > x, nearest - 1, nearest) if x.is_float else x


@derivative(flat)
def ceil(operand: Operand) -> Value:
    (x,) = unify(operand)
    return -floor(-x) if x.is_float else x


@derivative(flat)
def trunc(operand: Operand) -> Value:
    (x,) = unify(operand)
    return with_sign_of(x, floor(abs(x))) if x.is_float else x
