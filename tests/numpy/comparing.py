"""A device that NumPy cannot reach and that compiles nothing, and results held against NumPy's."""

import dataclasses
from functools import cache

import numpy as np

from tercet import Matrix
from tercet.devices.backends.evaluator import NumpyDevice


@cache
def far_device(schedule="gpu"):
    """The evaluator, with memory that counts as a GPU's."""
    device = NumpyDevice()
    device.info = dataclasses.replace(device.info, name="far", memory="device", schedule=schedule)
    return device


def assert_same(actual, expected, device, tolerance=2e-5):
    """Nested results. Arrays have NumPy's shape and dtype, and their values are equal or, for floats, close."""
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list if isinstance(expected, list) else tuple) and len(actual) == len(expected)
        for position, (one, other) in enumerate(zip(actual, expected)):
            try:
                assert_same(one, other, device, tolerance)
            except AssertionError as error:
                raise AssertionError(f"at position {position}: {error}") from None
        return
    if not isinstance(actual, Matrix):
        assert not isinstance(expected, np.ndarray), f"got {type(actual)}"
        assert actual == expected or np.isclose(actual, expected, tolerance, 0, equal_nan=True)
        return
    values, expected = actual.numpy(), np.asarray(expected)
    assert actual.device is device
    assert (values.dtype, values.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        tolerance = max(tolerance, 2 * float(np.finfo(expected.dtype).eps))
        np.testing.assert_allclose(values, expected, tolerance, tolerance / 10)
    else:
        np.testing.assert_array_equal(values, expected)
