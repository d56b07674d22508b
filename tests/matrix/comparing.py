"""Values to compute with, and a Matrix held against NumPy's answer."""

import numpy as np

from tercet import Matrix
from tests.arrays import BFLOAT16, assert_same_bits_or_both_nan

#: Those that NumPy has itself, and so has rules for.
NUMPY_DTYPES = ["float64", "float32", "float16", "int64", "int32", "int8", "uint8", "bool"]
DTYPES = [*NUMPY_DTYPES, BFLOAT16.name]


def small(shape, dtype="float32", seed=0, reach=5):
    """Whole numbers, so that sums and products are exact in any order."""
    dtype = np.dtype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (0 if dtype.kind == "u" else -reach, reach)
    return np.asarray(np.random.default_rng(seed).integers(low, high + 1, shape)).astype(dtype)


def pair(device, shape, dtype="float32", seed=0):
    """The same values as a Matrix and as a NumPy array."""
    array = small(shape, dtype, seed)
    return Matrix(array, device=device), array


def assert_is(matrix, expected):
    """The dtype, the shape and every bit. A NaN must be expected at its place."""
    assert isinstance(matrix, Matrix)
    expected = np.asarray(expected)
    assert (matrix.dtype, matrix.shape) == (expected.dtype, expected.shape)
    assert_same_bits_or_both_nan(matrix.numpy(), expected)


def assert_equals(matrix, expected):
    """For numbers whose zeros may have either sign."""
    expected = np.asarray(expected)
    assert (matrix.dtype, matrix.shape) == (expected.dtype, expected.shape)
    assert matrix.tolist() == expected.tolist()


def ulps(actual, exact):
    """Each error in units of the last place, against values of a wider dtype."""
    with np.errstate(over="ignore"):
        return np.abs(actual - exact) / np.spacing(np.abs(exact).astype(actual.dtype))
