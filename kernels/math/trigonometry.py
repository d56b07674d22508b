"""The circular functions and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cache

from ..dtypes import FLOAT32, INT32, UINT32, UINT64
from ..ir.differentiate import derivative
from ..ir.graph import Operand, Value, bitcast, bits_of, cast, constant, rarely, sqrt, to_float, where
from .fitting import cosine, fit, pi, series
from .floats import FORMATS, as_floats, as_pair, exact_sum, pair_product, polynomial, terms_for, with_sign_of
from .hyperbolic import hypot

_WORD = 0xFFFFFFFF


def _sin_rule(g: Value, _: Value, x: Value) -> Value:
    return g * cos(x)


@derivative(_sin_rule)
def sin(operand: Operand) -> Value:
    x = to_float(operand)
    is_odd, r = _reduce(abs(x), pi(), False)
    return _negated(is_odd ^ bits_of(x), sine_within_quarter_turn(r))


@derivative(lambda g, y, x: -g * sin(x))
def cos(operand: Operand) -> Value:
    # cos(x) is sin(x + pi / 2).
    is_odd, r = _reduce(abs(to_float(operand)), pi(), True)
    return _negated(is_odd, sine_within_quarter_turn(r))


@derivative(lambda g, y, x: g * (1 + y * y))
def tan(operand: Operand) -> Value:
    x = to_float(operand)
    is_odd, r = _reduce(abs(x), pi() / 2, False)
    tangent = _odd_series(r, r * r, _tangent_tail, 0.62, terms_for(x, 7, 15))
    return with_sign_of(x, where(is_odd < 0, -1 / tangent, tangent))


@derivative(lambda g, y, x: g / (1 + x * x))
def arctan(operand: Operand) -> Value:
    x = to_float(operand)
    is_steep = abs(x) > 1
    angle = _arctangent(where(is_steep, 1 / abs(x), abs(x)))
    return with_sign_of(x, where(is_steep, _subtracted(pi() / 2, angle), angle))


def _arctan2_rule(g: Value, _: Value, y: Value, x: Value) -> list[Value]:
    radius = hypot(x, y)
    return [where(radius == 0, 0, g * (side / radius) / radius) for side in (x, -y)]


@derivative(_arctan2_rule)
def arctan2(first: Operand, second: Operand) -> Value:
    y, x = as_floats(first, second)
    is_steep = abs(y) > abs(x)
    smaller, larger = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    # Two zeros lie on the axis, and two infinities on the diagonal.
    angle = _arctangent(where(smaller == larger, cast(larger != 0, x.dtype), smaller / larger))
    flat = where(bits_of(x) < 0, _subtracted(pi(), angle), angle)
    return with_sign_of(y, where(is_steep, _subtracted(pi() / 2, with_sign_of(x, angle)), flat))


@derivative(lambda g, y, x: g / sqrt((1 - x) * (1 + x)))
def arcsin(operand: Operand) -> Value:
    x = to_float(operand)
    is_far, angle = _arcsine(abs(x))
    return with_sign_of(x, where(is_far, _subtracted(pi() / 2, 2 * angle), angle))


@derivative(lambda g, y, x: -g / sqrt((1 - x) * (1 + x)))
def arccos(operand: Operand) -> Value:
    x = to_float(operand)
    is_far, angle = _arcsine(abs(x))
    far = where(x < 0, _subtracted(pi(), 2 * angle), 2 * angle)
    return where(is_far, far, _subtracted(pi() / 2, with_sign_of(x, angle)))


def _odd_series(x: Value, square: Value, tail: Callable[[Decimal], Decimal], most: float, terms: int) -> Value:
    """x + x ** 3 tail(x ** 2), for squares up to `most`."""
    return x + x * (square * polynomial(square, fit(tail, 0.0, most, terms)))


def _sine_tail(square: Decimal) -> Decimal:
    return series(lambda n: -square / ((2 * n + 2) * (2 * n + 3))) / -6


def _tangent_tail(square: Decimal) -> Decimal:
    return ((1 + square * _sine_tail(square)) / cosine(square) - 1) / square


def _arctangent_tail(square: Decimal) -> Decimal:
    """By Euler's series, which converges at 1 too."""
    return (series(lambda n: 2 * n * square / ((2 * n + 1) * (1 + square))) / (1 + square) - 1) / square


def _arcsine_tail(square: Decimal) -> Decimal:
    return (series(lambda n: square * (2 * n - 1) ** 2 / (2 * n * (2 * n + 1))) - 1) / square


def sine_within_quarter_turn(r: Value) -> Value:
    """For angles up to pi / 2, and the little more that a rounded quotient leaves."""
    result = _odd_series(r, r * r, _sine_tail, 2.48, terms_for(r, 5, 8))
    # Rounding must not carry a result past 1, where arcsin and sqrt(1 - s * s) would give NaN.
    return where(result > 1, 1, where(result < -1, -1, result))


def _arctangent(ratio: Value) -> Value:
    return _odd_series(ratio, ratio * ratio, _arctangent_tail, 1.0, terms_for(ratio, 9, 21))


def _arcsine(size: Value) -> tuple[Value, Value]:
    """Whether the argument is past 1/2; and its arcsine, or in that case half of its arccosine."""
    is_far = size > 0.5
    square = where(is_far, 0.5 * (1 - size), size * size)
    return is_far, _odd_series(where(is_far, sqrt(square), size), square, _arcsine_tail, 0.25, terms_for(size, 6, 13))


def _subtracted(whole: Fraction, angle: Value) -> Value:
    high, low = as_pair(whole, angle)
    return high - (angle - low)


def _negated(signs: Value, value: Value) -> Value:
    """The value, negated where an integer of its width is negative."""
    return bitcast(bits_of(value) ^ (signs & -(1 << 8 * signs.dtype.itemsize - 1)), value.dtype)


def _reduce(x: Value, period: Fraction, is_shifted: bool) -> tuple[Value, Value]:
    """For x >= 0, writes x, plus half a period if `is_shifted`, as k period + r, with r within half a period.

    Gives an integer that is negative where k is odd, and r. The method is Cody and Waite's, and for a large x Payne
    and Hanek's.
    """
    form = FORMATS[x.dtype]
    # The bits of the largest multiple of half a period. Its product with a part of the period has to be exact.
    reach = terms_for(x, 13, 24)
    magic, turns = constant(1.5 * 2.0**form.mantissa, x.dtype), x * float(1 / period)
    shifted = (turns + 0.5 if is_shifted else turns) + magic
    multiple, r = shifted - magic - 0.5 if is_shifted else shifted - magic, x
    for part in _parts(period, form.mantissa + 1 - reach):
        r = r - multiple * part
    sign_bit = 8 * x.dtype.itemsize - 1
    is_large = ~(x < float(period) * (2 ** (reach - 1) - 1))
    far_k, far_r = _reduce_large(x, period, is_shifted)
    k = rarely(is_large, cast(far_k, bits_of(x).dtype), bits_of(shifted))
    return k << sign_bit, rarely(is_large, where(x < math.inf, far_r, math.nan), r)


@cache
def _parts(number: Fraction, bits: int) -> list[float]:
    """Four numbers that add up to it. The first three have only so many bits."""
    parts = []
    for _ in range(3):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        parts.append(float(part := round(number / unit) * unit))
        number -= part
    return [*parts, float(number)]


def _reduce_large(x: Value, period: Fraction, is_shifted: bool) -> tuple[Value, Value]:
    """Multiplies the mantissa, as an integer, by those bits of 1 / period that matter to r and the last bit of k."""
    form, is_single = FORMATS[x.dtype], x.dtype == FLOAT32
    # No float lies closer to a multiple of pi / 2 than 2 ** -30, or 2 ** -62 in float64, which sets the words needed.
    count, piece_bits, pieces = (3, 22, 3) if is_single else (6, 28, 5)
    bits = bits_of(x)
    exponent = cast((bits >> form.mantissa) - form.bias, UINT32) & form.bias
    mantissa = cast(bits & (1 << form.mantissa) - 1 | 1 << form.mantissa, UINT64)
    window = _window(exponent, form.bias, _reciprocal_words(period / pi(), form.mantissa, form.bias, count), count)

    # The product modulo 2, with its lowest word first. Half is added so that k is rounded, and half again for a shift.
    product = [constant(0, UINT64)] * (count - 1) + [constant(1 << 31 if is_shifted else 1 << 30, UINT64)]
    for place, word in enumerate([mantissa] if is_single else [mantissa & _WORD, mantissa >> 32]):
        carry = constant(0, UINT64)
        for at in range(place, count):
            total = word * cast(window[count - 1 - at + place], UINT64) + product[at] + carry
            product[at], carry = total & _WORD, total >> 32
    words = [cast(word, UINT32) for word in reversed(product)]

    # The fraction, less the half, is summed from pieces that are exact as floats. Only the first has a sign.
    high, low = constant(-0.5, x.dtype), constant(0, x.dtype)
    for number in range(pieces):
        at, skipped = divmod(1 + number * piece_bits, 32)
        piece = words[at] << skipped | (words[at + 1] >> 32 - skipped if skipped and at + 1 < count else 0)
        term = cast(cast(piece >> 32 - piece_bits, INT32), x.dtype) * 2.0 ** (-piece_bits * (number + 1))
        high, error = exact_sum(high, term)
        low = low + error
    high, low = pair_product((high, low), as_pair(period, x))
    return words[0] >> 31, high + low


@cache
def _reciprocal_words(period_in_pis: Fraction, mantissa: int, bias: int, count: int) -> list[int]:
    """The bits of 1 / period, highest first, from the one that a mantissa's last bit turns into 1 when x is about 1."""
    length = (bias + 1) // 32 + count
    whole = int(2 ** (32 * length - 1 - mantissa) / (period_in_pis * pi(32 * length + 64)))
    return [whole >> 32 * at & _WORD for at in reversed(range(length))]


def _window(start: Value, most: int, table: list[int], count: int) -> list[Value]:
    """So many words of a table, from bit `start` on. The table is shifted by selects, so it needs no memory."""
    words, step = [constant(word, UINT32) for word in table], (most + 1) // 64
    while step:
        words = [where(start & 32 * step, later, word) for word, later in zip(words, words[step:])]
        step //= 2
    shift = start & 31
    return [words[at] << shift | words[at + 1] >> 1 >> 31 - shift for at in range(count)]
