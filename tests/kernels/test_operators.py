"""Traced operators against NumPy, at the values where C leaves the result open."""

import numpy as np

from tercet.kernels.ir.graph import where
from tercet.kernels.math.functions import maximum, minimum, sign
from tests.arrays import assert_same_bits, assert_same_bits_or_both_nan
from tests.kernels.running import run


def all_pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(np.array(values, dtype), np.array(values, dtype))]


def integer_operators(a, b):
    return (
        a + b,
        a - b,
        a * b,
        a // b,
        a % b,
        -a,
        abs(a),
        ~a,
        (a & b) | (a ^ 5),
        a << (b & 31),
        a >> (b & 31),
        a + 1 > a,
    )


def test_integers_wrap_and_divide_as_in_numpy(device):
    a, b = all_pairs([0, 1, -1, 2, 7, -7, 31, 46341, 2**31 - 1, -(2**31)], np.int32)
    with np.errstate(all="ignore"):
        expected = integer_operators(a, b)
    for result, wanted in zip(run(device, integer_operators, [a, b], [e.dtype for e in expected]), expected):
        assert_same_bits(result, wanted)


def comparisons(a, b):
    return a < b, a <= b, a == b, a != b, ~(a > b), (a >= 1) | (b < 0)


def float_operators(a, b):
    return maximum(a, b), minimum(a, b), sign(a), -a, abs(a), where(a < b, a, b), *comparisons(a, b)


def test_nan_infinity_and_signed_zeros(device):
    a, b = all_pairs([0.0, -0.0, 1, -2.5, np.inf, -np.inf, np.nan], np.float32)
    zeros, negative = (a == 0) & (b == 0), np.float32(-0.0)
    expected = [
        np.where(zeros, np.where(np.signbit(a) & np.signbit(b), negative, 0), np.maximum(a, b)),
        np.where(zeros, np.where(np.signbit(a) | np.signbit(b), negative, 0), np.minimum(a, b)),
        np.where(a == 0, a, np.sign(a)),
        -a,
        abs(a),
        np.where(a < b, a, b),
        *comparisons(a, b),
    ]
    for result, wanted in zip(run(device, float_operators, [a, b], [e.dtype for e in expected]), expected):
        if device.info.exact or device.info.memory == "host":
            assert_same_bits_or_both_nan(result, wanted)
        else:
            # Such a driver need not keep the sign of a zero.
            assert_same_bits_or_both_nan(result + result.dtype.type(0), wanted + wanted.dtype.type(0))
