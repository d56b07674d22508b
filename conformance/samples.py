"""Input values for cases."""

from __future__ import annotations

import numpy as np

from ..kernels.dtypes import Array, dtype_named
from .floats import FORMATS, computed_in, rounded, widened
from .trial import Trial

FLOATS = tuple(FORMATS)
INTEGERS = ("int8", "uint8", "int32", "int64")
DTYPES = (*FLOATS, *INTEGERS, "bool")

#: Around a GPU's four lanes, a block of 256 and a map's chunk of 4,096.
LENGTHS = (0, 1, 2, 3, 4, 5, 7, 31, 255, 256, 257, 1021, 4095, 4096, 4097, 8209)
#: A prime past two chunks of a map.
LONG = 8209

Size = int | tuple[int, ...]


def ordinary(trial: Trial, dtype: str, shape: Size) -> Array:
    """Floats of either sign with sizes from 0.5 to 2, so that none can go missing unseen; or any integers."""
    if dtype not in FLOATS:
        return any_bits(trial, dtype, shape)
    values = np.asarray(trial.rng.uniform(0.5, 2, shape) * trial.rng.choice([-1, 1], shape))
    return values.astype(dtype_named(dtype))


def any_bits(trial: Trial, dtype: str, shape: Size) -> Array:
    kind = dtype_named(dtype)
    end = 2 if dtype == "bool" else 1 << 8 * kind.itemsize
    return np.asarray(trial.rng.integers(0, end, shape, np.uint64)).astype(f"u{kind.itemsize}").view(kind)


def edges(dtype: str) -> Array:
    """The values at which arithmetic tends to go wrong."""
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, high - 1, high) if n >= low], dtype)
    form = FORMATS[dtype]
    step, tiny = 2.0 ** (1 - form.digits), form.smallest_normal
    sizes = [0, tiny * step, tiny * (1 - step), tiny, 0.25, 0.5, 1 - step / 2, 1, 1 + step, 2, 3, form.largest, np.inf]
    return rounded([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def tamed(trial: Trial, values: Array) -> Array:
    """With zeros in place of subnormals, for a device that may read them as either."""
    if trial.strict or values.dtype.name not in FLOATS:
        return values
    is_subnormal = np.abs(widened(values)) < FORMATS[computed_in(values.dtype.name)].smallest_normal
    return np.where(is_subnormal, values * values.dtype.type(0), values)
