"""The fused multiply-adds that Windows gets where the processor has none, against exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tercet.devices.backends.cpu import compiler
from tests.arrays import assert_same_bits_or_both_nan
from tests.backends import open_backend

LOOPS = """
#ifndef _WIN32
#define EXPORT
%s
#endif
#define LOOP(name, type, function) EXPORT void name(type *out, const type *x, int n) { \\
    for (int i = 0; i < n; i++) out[i] = function(x[i], x[n + i], x[2 * n + i]); }
LOOP(float32, float, software_fmaf) LOOP(float64, double, software_fma)
"""


@pytest.fixture(scope="module")
def fma():
    library = open_backend("cpu")._compiler.load(LOOPS % compiler.c_source("fma.h"))

    def run(operands):
        out = np.empty(operands.shape[1], operands.dtype)
        library[operands.dtype.name](out.ctypes, np.ascontiguousarray(operands).ctypes, len(out))
        return out

    return run


def exactly(a, b, c, info):
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    if (total := Fraction(a) * Fraction(b) + Fraction(c)) == 0:
        return 0.0
    size = abs(total)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(size / unit) * unit
    return (1 if total > 0 else -1) * (math.inf if size > Fraction(float(info.max)) else float(size))


def assert_exact(fma, operands):
    expected = [exactly(*column, np.finfo(operands.dtype)) for column in operands.T.tolist()]
    assert_same_bits_or_both_nan(fma(operands), np.array(expected, operands.dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_cancellation_underflow_and_overflow(fma, dtype):
    random, info, count = np.random.default_rng(0), np.finfo(dtype), 6000
    # Few bits make ties, and a far smaller addend then decides them.
    bits = random.integers(1, info.nmant + 2, (3, count))
    signed = (random.integers(2**bits // 2, 2**bits) / 2.0**bits) * random.choice([-1, 1], (3, count))
    product = random.choice([info.minexp - info.nmant, info.minexp, 0, info.maxexp], count) + random.integers(
        -3, 4, count
    )
    gap = random.integers(-3 * info.nmant, 3 * info.nmant, count)
    with np.errstate(all="ignore"):
        operands = np.ldexp(signed, np.array([product // 2, product - product // 2, product + gap])).astype(dtype)
        operands[2, ::5] = -(operands[0] * operands[1])[::5]
    assert_exact(fma, operands)


@given(st.tuples(*[st.floats(width=32)] * 3))
@example((-1.9369631e13, 2.1513551e-7, -1.7354427e-24))
def test_any_float32(fma, operands):
    assert_exact(fma, np.array(operands, np.float32)[:, None])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values(fma, dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 1 + info.eps, info.max, np.inf, np.nan]
    values = np.array([*sizes, *(-np.array(sizes, dtype))], dtype)
    assert_exact(fma, np.array(np.meshgrid(values, values, values)).reshape(3, -1))
