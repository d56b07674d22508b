"""The one shape that data of every format is given: pixels as images, and a share held out."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from ...kernels.dtypes import Array
from ...kernels.math.random import hashed_order
from .samples import FEWEST_PIXELS, Report


@dataclass(frozen=True, eq=False)
class Dataset:
    """A training set and a test set, as NumPy arrays."""

    #: (N, C, H, W) for images, else (N, features). A model's input is `x / divisor`.
    train_x: Array = field(repr=False)
    #: int64 indices into `labels`.
    train_y: Array = field(repr=False)
    test_x: Array = field(repr=False)
    test_y: Array = field(repr=False)
    #: 255.0 for 8-bit pixels, else 1.0.
    divisor: float
    #: The names of the classes.
    labels: tuple[str, ...]
    #: The share that became the test set because the source had none, else 0.0.
    held_out: float


def _fits_a_byte(x: Array) -> bool:
    return bool(x.min() >= 0 and x.max() <= 255)


def as_inputs(xs: list[Array], is_pixels: bool | None) -> tuple[list[Array], float]:
    """Rows of pixels as images, pixels from 0 to 255 as bytes, and what to divide them by."""
    shape = xs[0].shape[1:]
    side = math.isqrt(shape[0])
    is_square = len(shape) == 1 and side > 1 and side * side == shape[0]
    if is_pixels is None:
        looks_so = shape == (784,) or xs[0].dtype == np.uint8 or (is_square and _fits_a_byte(xs[0]))
        is_pixels = len(shape) > 1 or (shape[0] >= FEWEST_PIXELS and looks_so)
    if not is_pixels:
        return xs, 1.0
    if is_square:
        xs = [x.reshape(-1, 1, side, side) for x in xs]
    # Black-and-white pictures and one-hot features are scaled already.
    if xs[0].max() <= 1:
        return xs, 1.0
    if any(x.dtype != np.uint8 for x in xs):
        if not all(map(_fits_a_byte, xs)):
            return xs, 1.0
        narrow = [x.astype(np.uint8) for x in xs]
        return (narrow, 255.0) if all(map(np.array_equal, narrow, xs)) else (xs, 1.0)
    return xs, 255.0


def held_out_rows(total: int, share: float, name: str, report: Report) -> Array:
    """A mask, which is the same every time."""
    mask = np.zeros(total, bool)
    if share:
        if total < 2:
            raise ValueError(f"{name}: got 1 sample and no test set, expected at least 2, to hold one out")
        count = min(max(round(total * share), 1), total - 1)
        report(f"no test set: holding out {100 * share:g}% of the data, {count:,} of {total:,} samples")
        mask[hashed_order(np.arange(1, total + 1))[:count]] = True
    return mask
