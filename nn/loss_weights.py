"""The weights of a loss, such as one for each class.

A loss keeps them as tuples of numbers. That makes them options like any other: an archive holds them, a session
notices new ones, and the loss belongs to no device.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..devices.interop.foreign import is_device_array, view_of
from ..devices.registry import open_device
from ..devices.runtime import recording
from ..devices.runtime.memory import download
from ..kernels.dtypes import FLOAT64, arithmetic
from ..matrix.matrix import Matrix
from ..matrix.ops.values import host_values
from .functional.arrays import as_input


def _as_tuples(values: Any) -> Any:
    return tuple(map(_as_tuples, values)) if isinstance(values, list) else values


def as_numbers(weights: Any, argument: str, *, is_vector: bool = False) -> Any:
    """Numbers or any library's array, as nested tuples of floats. None stays."""
    if weights is None:
        return None
    if is_device_array(weights):
        weights = download(view_of(weights, argument, open_device("numpy")))
    values = host_values(weights, FLOAT64, argument)
    if not values.size or (is_vector and values.ndim != 1):
        expected = "one number for each class" if is_vector else "at least one number"
        raise ValueError(f"{argument}: got shape {values.shape}, expected {expected}")
    if not np.isfinite(values).all():
        raise ValueError(f"{argument}: got {values[~np.isfinite(values)][0]}, expected finite numbers")
    return _as_tuples(values.tolist())


class DeviceCopy:
    """Such numbers where they were last needed, so that they are uploaded once. A pickle leaves the copy out."""

    def __init__(self) -> None:
        self._last: tuple[Any, Matrix] | None = None

    def of(self, weights: Any, prediction: Any) -> Any:
        """An array that has been assigned in place of the numbers is passed on as it is."""
        if hasattr(weights, "shape"):
            return weights
        x, last = as_input(prediction, "prediction", None), self._last
        real = arithmetic(x.dtype)
        if recording.current.recorder is not None:
            return Matrix(weights, real, x.device)
        # A list may have changed in place.
        is_same = last is not None and last[0] is weights and not isinstance(weights, list)
        if last is None or not is_same or last[1].device is not x.device or last[1].dtype != real:
            last = self._last = weights, Matrix(weights, real, x.device)
        return last[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceCopy, ()
