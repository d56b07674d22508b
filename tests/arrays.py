"""Test data, views of device memory, and comparisons that never let a NaN pass."""

import ml_dtypes
import numpy as np
import pytest

from tercet import Matrix
from tercet.devices.interop.foreign import view_of
from tercet.kernels.layout import Layout
from tercet.kernels.skeletons.map import CHUNK
from tercet.matrix.matrix import wrap
from tercet.optim import Adam

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = ["float64", "float32", "float16", "bfloat16"]
HALVES = ["float16", "bfloat16"]
#: Past one chunk, with a tail that fills no SIMD block.
SIZE = CHUNK + 256 + 37


def skip_without(device, dtype):
    if np.dtype(dtype) == np.float64 and not device.info.float64:
        pytest.skip(f"{device} has no float64")


def normal(seed, shape=SIZE, dtype="float32"):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def gradients(steps, shape=SIZE, dtype="float32", seed=1000):
    """Their size varies tenfold from step to step, so that the second moment also falls."""
    scales = 10 ** np.random.default_rng(seed).uniform(-1, 0, steps)
    return [np.asarray(normal(seed + n, shape, "float64") * scale).astype(dtype) for n, scale in enumerate(scales)]


def train(device, start, grads, optimizer=Adam, **options):
    """The parameter after one step for each gradient."""
    p = Matrix(start, device=device)
    opt = optimizer([p], **options)
    for g in grads:
        opt.step([Matrix(g, device=device)])
    return p.numpy()


def window(matrix, select):
    """The view of a dense Matrix that `select` takes of a NumPy array of the same shape."""
    model = np.empty(matrix.shape, matrix.dtype)
    part = select(model)
    assert part.base is model or part is model
    layout = Layout(part.dtype, part.shape, tuple(stride // part.itemsize for stride in part.strides))
    return wrap(view_of(matrix, "matrix").reshaped(layout, part.ctypes.data - model.ctypes.data))


def bits(array):
    array = np.asarray(array)
    return array.view(f"u{array.itemsize}")


def assert_same_bits(actual, expected):
    """For numbers: a NaN on either side fails."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert not (expected != expected).any()
    np.testing.assert_array_equal(bits(actual), bits(expected))


def assert_same_bits_or_both_nan(actual, expected):
    """For tests about NaN, whose payload is not promised."""
    with np.errstate(invalid="ignore"):
        is_nan = expected != expected
        np.testing.assert_array_equal(actual != actual, is_nan)
    assert_same_bits(actual[~is_nan], expected[~is_nan])


def assert_close(actual, expected, *, atol=0.0, rtol=0.0):
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert expected.shape in ((), actual.shape)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)
