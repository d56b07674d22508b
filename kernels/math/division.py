"""The remainder and the floored quotient of floats. The remainder is exact, however far apart the exponents lie."""

from __future__ import annotations

import math

from ..ir.differentiate import derivative, flat
from ..ir.graph import Operand, Value, bits_of, cast, constant, in_library, rarely, where
from .floats import FORMATS, as_floats, floor, power_of_two, with_sign_of


def fmod(dividend: Operand, divisor: Operand) -> Value:
    """C's remainder, which has the sign of the dividend."""
    x, y = as_floats(dividend, divisor)
    form = FORMATS[x.dtype]
    (top, x_exponent), (modulus, y_exponent) = _decomposed(x), _decomposed(where(y == 0, 1, y))
    gap = where(x_exponent > y_exponent, x_exponent - y_exponent, 0)
    inverse = 1 / cast(modulus, x.dtype)

    def times(a: Value, b: Value) -> Value:
        """a b, less a multiple of the modulus, and no larger than that.

        Floats estimate the quotient. The products overflow and wrap, but their difference is small, and so is right.
        """
        rest = a * b - cast(cast(a, x.dtype) * cast(b, x.dtype) * inverse, a.dtype) * modulus
        quotient = cast(rest, x.dtype) * inverse
        return rest - cast(quotient + with_sign_of(quotient, constant(0.5, x.dtype)), a.dtype) * modulus

    # x mod y is (top 2 ** gap) mod modulus, in y's units. A large power of two is reduced too, by repeated squaring.
    power = one = constant(1, top.dtype)
    for bit in reversed(range(form.bias.bit_length() + 1)):
        power = times(power, power << (gap >> bit & 1))
    rest = times(top, rarely((gap > form.mantissa) | (one << gap > modulus), power, one << gap))
    shift = y_exponent - form.bias - form.mantissa
    size = cast(where(rest < 0, rest + modulus, rest), x.dtype)
    size = size * power_of_two(shift >> 1, x) * power_of_two(shift - (shift >> 1), x)
    is_defined = (abs(x) < math.inf) & (abs(y) > 0)
    return where(is_defined, where(abs(x) < abs(y), x, with_sign_of(x, size)), math.nan)


def _decomposed(x: Value) -> tuple[Value, Value]:
    """The mantissa as an integer, and the biased exponent."""
    bits, mantissa = bits_of(abs(x)), FORMATS[x.dtype].mantissa
    exponent = where(bits >> mantissa == 0, 1, bits >> mantissa)
    return bits - (exponent - 1 << mantissa), exponent


def _divide(x: Value, y: Value) -> tuple[Value, Value]:
    """As Python's `divmod` and NumPy's do it, step by step."""
    rest = fmod(x, y)
    is_across = (rest != 0) & ((y < 0) != (rest < 0))
    ratio = (x - rest) / y
    ratio = where(is_across, ratio - 1, ratio)
    quotient = where(ratio - floor(ratio) > 0.5, floor(ratio) + 1, floor(ratio))
    zero = constant(0, x.dtype)
    quotient = where(y == 0, x / y, where(ratio == 0, with_sign_of(x / y, zero), quotient))
    return quotient, where(is_across, rest + y, where(rest == 0, with_sign_of(y, zero), rest))


@in_library
@derivative(flat)
def float_floor_divide(x: Value, y: Value) -> Value:
    return _divide(x, y)[0]


@in_library
@derivative(lambda g, r, x, y: (g, -g * float_floor_divide(x, y)))
def float_remainder(x: Value, y: Value) -> Value:
    return _divide(x, y)[1]
