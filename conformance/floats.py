"""Float formats, and rounding to them, written apart from the kernels' own conversions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..kernels.dtypes import Array, dtype_named

#: The type that references compute in. On some systems it is no wider than float64.
WIDE = np.longdouble


class Format(NamedTuple):
    #: Significant bits, the hidden one included.
    digits: int
    #: The smallest normal number is 2**lowest, and every finite one is below 2**(2 - lowest).
    lowest: int

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.lowest

    @property
    def largest(self) -> float:
        return (2 - 2.0 ** (1 - self.digits)) * 2.0 ** (1 - self.lowest)


FORMATS = {
    "float64": Format(53, -1022),
    "float32": Format(24, -126),
    "float16": Format(11, -14),
    "bfloat16": Format(8, -126),
}


def computed_in(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def widened(values: Any) -> Array:
    array = np.asarray(values)
    return (array.astype(np.float32) if array.dtype.name == "bfloat16" else array).astype(WIDE)


def ulp(values: Array, dtype: str) -> Array:
    """The distance between neighbouring numbers of the dtype, at the size of each value."""
    form = FORMATS[dtype]
    size = np.clip(np.nan_to_num(np.abs(values)), form.smallest_normal, form.largest)
    return np.asarray(np.ldexp(WIDE(1), np.frexp(size)[1] - form.digits))


def rounded(values: Any, dtype: str) -> Array:
    """Rounded once, to nearest even."""
    wide = widened(values)
    unit = ulp(wide, dtype)
    return np.asarray(np.rint(wide / unit) * unit).astype(np.float64).astype(dtype_named(dtype))


def distance(got: Array, expected: Array) -> Array:
    """Never NaN: it is 0 where both are NaN, or `got` is the infinity that `expected` rounds to, and else infinite."""
    wide = widened(got)
    gap = np.abs(wide - expected)
    is_special = ~np.isfinite(gap)
    if not is_special.any():
        return np.asarray(gap)
    is_alike = (np.isnan(wide) & np.isnan(expected)) | (wide == widened(rounded(expected, got.dtype.name)))
    return np.where(is_special, np.where(is_alike, 0, np.inf), gap)


def differing_bits(got: Array, expected: Array) -> Array:
    """Where two arrays of one dtype differ. All NaNs count as the same."""
    raw = f"u{got.itemsize}"
    return np.asarray((got.view(raw) != expected.view(raw)) & ((got == got) | (expected == expected)))
