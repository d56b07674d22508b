"""A batch of images that is scaled on the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..kernels.dtypes import FLOAT32, FLOAT64, Array
from ..kernels.layout import Shape


@dataclass(frozen=True)
class Pixels:
    """A batch of bytes that the device divides. They are a quarter of the size, and NumPy would take two passes."""

    stored: Array
    divisor: float

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, rows: slice) -> Pixels:
        return Pixels(self.stored[rows], self.divisor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(scaled(self.stored, self.divisor), dtype)


def scaled(stored: Array, divisor: float) -> Array:
    """A new array, because a session fetches the next batch while the last one is still to be used."""
    values = stored.astype(FLOAT64 if stored.dtype == FLOAT64 else FLOAT32)
    if divisor != 1:
        values /= divisor
    return values
