"""Widening, rounding and saturation, bit for bit."""

import math

import numpy as np
import pytest

from tercet import Matrix
from tests.arrays import BFLOAT16, HALVES, assert_same_bits, assert_same_bits_or_both_nan, bits, skip_without
from tests.backends import on
from tests.kernels.running import run

PATTERNS = np.arange(1 << 16, dtype=np.uint16)
INTEGERS = ["int8", "uint8", "int32", "int64"]
NARROW = [*HALVES, *INTEGERS, "bool"]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(over="ignore", invalid="ignore"):
        yield


def there_and_back(half, brain):
    return half, half, brain, brain, half, brain


def to_everything(x):
    return [x] * len(NARROW)


def narrowed(device, values, dtype):
    return run(device, to_everything, [values], NARROW)[NARROW.index(dtype)]


def test_every_16_bit_pattern_widens_and_narrows(device):
    half, brain = PATTERNS.view(np.float16), PATTERNS.view(BFLOAT16)
    dtypes = ["float32", "float16", "float32", "bfloat16", "bfloat16", "float16"]
    results = run(device, there_and_back, [half, brain], dtypes)
    for result, source, dtype in zip(results, there_and_back(half, brain), dtypes):
        assert_same_bits_or_both_nan(result, source.astype(np.float32).astype(dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_copy_keeps_every_bit(device, dtype):
    copied = Matrix(Matrix(PATTERNS.view(dtype), device=device))
    assert_same_bits(bits(copied.numpy()), PATTERNS)


def neighbours(dtype):
    """Each finite non-negative pattern, and the float64 midway to the next; the last one's next is infinity."""
    count = int(bits(np.array(np.inf, dtype)))
    values = PATTERNS[:count].view(dtype).astype(np.float64)
    values = np.append(values, 2 * values[-1] - values[-2])
    return PATTERNS[:count], (values[:-1] + values[1:]) / 2


def check_rounding(device, source, dtype):
    """The expected patterns come from the definition of rounding, not from another library."""
    lower, midpoints = neighbours(dtype)
    midpoints = midpoints.astype(source)
    values = np.concatenate([np.nextafter(midpoints, -1), midpoints, np.nextafter(midpoints, np.inf)])
    expected = np.concatenate([lower, lower + lower % 2, lower + 1])
    result = narrowed(device, np.concatenate([values, -values]), dtype)
    assert_same_bits(bits(result), np.concatenate([expected, expected | 0x8000]))


@pytest.mark.parametrize("dtype", HALVES)
def test_float32_rounds_to_nearest_even_at_every_boundary(device, dtype):
    check_rounding(device, np.float32, dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_float64_rounds_once(device, dtype):
    skip_without(device, "float64")
    check_rounding(device, np.float64, dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_any_float32_rounds_as_in_numpy(device, dtype):
    values = np.random.default_rng(0).integers(0, 1 << 32, 100_000, np.uint32).view(np.float32)
    assert_same_bits_or_both_nan(narrowed(device, values, dtype), values.astype(dtype))


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", HALVES)
def test_nan_stays_nan_and_infinity_stays_infinity(device, source, dtype):
    skip_without(device, source)
    info, infinity = np.finfo(source), bits(np.array(np.inf, source))
    payloads = np.array([1 << n for n in range(info.nmant)] + [(1 << info.nmant) - 1], infinity.dtype)
    nans = (infinity | payloads).view(source)
    assert np.isnan(narrowed(device, np.concatenate([nans, -nans]), dtype)).all()
    extremes = np.array([np.inf, info.max, info.smallest_subnormal, 0], source)
    expected = np.array([np.inf, np.inf, 0, 0, -np.inf, -np.inf, -0.0, -0.0], dtype)
    assert_same_bits(narrowed(device, np.concatenate([extremes, -extremes]), dtype), expected)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_truncate_and_saturate(device, source, dtype):
    skip_without(device, source)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    edges = np.array([low - 1, low, high, high + 1, 1, -1, 0.5, -0.5, 2.5, 100, 1e30, -1e30], source)
    values = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])
    expected = [min(max(math.trunc(value), low), high) for value in values.tolist()]
    result = narrowed(device, np.append(values, np.array([np.inf, -np.inf, np.nan], source)), dtype)
    assert result.tolist() == [*expected, high, low, 0]


def test_anything_but_zero_is_true(device):
    values = np.array([0, -0.0, 0.5, -256, np.inf, np.nan], np.float32)
    assert bits(narrowed(device, values, "bool")).tolist() == [0, 0, 1, 1, 1, 1]


def rounded_inside(x):
    return [x.astype(dtype) for dtype in NARROW]


@on("cpu", "numpy")
def test_astype_in_a_kernel_reads_back_what_a_store_would_write(device):
    values = (np.random.default_rng(0).standard_normal(1000) * 200).astype(np.float32)
    inside = run(device, rounded_inside, [values], ["float32"] * len(NARROW))
    for result, dtype in zip(inside, NARROW):
        assert_same_bits(result, narrowed(device, values, dtype).astype(np.float32))


@on("cpu", "numpy")
def test_integers_wrap_as_in_numpy(device):
    values = np.array([0, 127, 128, 255, 256, -1, -129, 2**31, 2**32, -(2**63), 2**63 - 1], np.int64)
    for dtype in (*INTEGERS, "bool"):
        assert_same_bits(narrowed(device, values, dtype), values.astype(dtype))
