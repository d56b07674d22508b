"""Conversions between stored bits and arithmetic values, traced so that every device rounds alike.

The 16-bit floats are handled as integers, so no device needs half-precision support or subnormal floats for them.
"""

from __future__ import annotations

import numpy as np

from ..dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, DType, arithmetic, is_bfloat16
from .differentiate import passing
from .graph import Origin, Value, bitcast, bits_of, cast, in_library, where

MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
_HALF_REBIAS = (127 - 15) << 23
_HALF_SMALLEST_NORMAL = (127 - 14) << 23


def widen(raw: Value, stored: DType) -> Value:
    """The arithmetic value of what a load from an array of dtype `stored` gave."""
    if is_bfloat16(stored):
        return bitcast(raw << 16, FLOAT32)
    if stored == FLOAT16:
        shifted = (raw & 0x7FFF) << 13
        subnormal = bits_of(bitcast(shifted + _HALF_SMALLEST_NORMAL, FLOAT32) - 2.0**-14)
        normal = where(shifted >= 0x7C00 << 13, shifted | INFINITY, shifted + _HALF_REBIAS)
        bits = where(shifted < 0x0400 << 13, subnormal, normal) | ((raw & 0x8000) << 16)
        return _shortcut("from_float16", raw, bitcast(bits, FLOAT32))
    return cast(raw, arithmetic(stored))


def narrow(value: Value, stored: DType) -> Value:
    """What to store in an array of dtype `stored`: floats round to nearest even, and saturate as integers."""
    if stored in HALVES:
        if is_bfloat16(stored) and value.dtype.kind in "iu":
            value = _integer_to_odd(value)
        single = _round_to_odd(value) if value.dtype == FLOAT64 else cast(value, FLOAT32)
        return to_half(single, stored)
    if stored.kind in "iu" and value.is_float:
        return _saturate(value, stored)
    return cast(cast(value, BOOL), INT32) if stored == BOOL else cast(value, arithmetic(stored))


@in_library
def convert(value: Value, dtype: DType) -> Value:
    """The value as it would read back from an array of `dtype`."""
    raw = narrow(value, dtype)
    if dtype.kind in "iu" and dtype.itemsize < 4:
        spare = 32 - 8 * dtype.itemsize
        return (raw << spare) >> spare if dtype.kind == "i" else raw & ((1 << 8 * dtype.itemsize) - 1)
    result = widen(raw, dtype)
    if result.is_float and result is not value:
        result.origin = Origin(passing, (value,))
    return result


def to_half(single: Value, stored: DType, noise: Value | None = None) -> Value:
    """A float32's 16-bit pattern, rounded to nearest even, or stochastically with 16 bits of `noise`."""
    bits = bits_of(single)
    magnitude = bits & MAGNITUDE
    if is_bfloat16(stored) and noise is not None:
        # Arithmetic gives only quiet NaNs, whose upper half is a NaN as it stands.
        return (bits + where(single == single, noise, 0)) >> 16
    if is_bfloat16(stored):
        return where(magnitude > INFINITY, bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    if noise is None:
        push = 0xFFF + ((bits >> 13) & 1)
        # Adding a half aligns the last place with float16's subnormals, and the hardware rounds.
        subnormal = bits_of(abs(single) + 0.5) - 0x3F000000
    else:
        push = noise >> 3
        small = where(magnitude < _HALF_SMALLEST_NORMAL, abs(single), 0.0)
        subnormal = (cast(small * 2.0**40, INT32) + noise) >> 16
    normal = where(magnitude >= 0x47800000, 0x7C00, (magnitude - _HALF_REBIAS + push) >> 13)
    number = where(magnitude < _HALF_SMALLEST_NORMAL, subnormal, normal)
    half = where(magnitude > INFINITY, 0x7E00 | ((magnitude >> 13) & 0x3FF), number) | ((bits >> 16) & 0x8000)
    return _shortcut("to_float16", single, half) if noise is None else half


def _shortcut(function: str, argument: Value, result: Value) -> Value:
    """`result`, which a function in c/x86.h also gets from `argument`, with an instruction made for it."""
    return Value("shortcut", result.dtype, (result, argument), function)


def _round_to_odd(double: Value) -> Value:
    """A float32 whose last bit records any inexactness, so that rounding it again equals rounding once."""
    single = cast(double, FLOAT32)
    back = cast(single, FLOAT64)
    bits = bits_of(single)
    truncated = where(abs(back) > abs(double), bits - 1, bits)
    return bitcast(where(back == double, bits, truncated | 1), FLOAT32)


def _integer_to_odd(whole: Value) -> Value:
    """Likewise an integer of at most 24 significant bits, which float32 holds. At least 11 remain."""
    size, result = abs(cast(whole, FLOAT32)), whole
    for start in range(24, 8 * whole.dtype.itemsize, 14):
        mask = (1 << (start - 10)) - 1
        # The sum carries into the last bit that is kept, unless all that are dropped are zero.
        result = where(size >= 2.0**start, (whole | ((whole & mask) + mask) | mask) ^ mask, result)
    return result


def _saturate(value: Value, stored: DType) -> Value:
    """Truncate toward zero; values out of range give the nearest limit, and NaN gives 0."""
    low, high = int(np.iinfo(stored).min), int(np.iinfo(stored).max)
    above, below = value >= float(high + 1), value <= float(low)
    inside = where((value < float(high + 1)) & (value > float(low)), value, 0.0)
    return where(above, high, where(below, low, cast(inside, arithmetic(stored))))
