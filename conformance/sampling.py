"""Seeded random values, against the generator's definition."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..kernels.dtypes import Array
from ..kernels.math.random import step_key
from ..matrix.matrix import Matrix
from .case import Case
from .floats import WIDE, computed_in, ulp, widened
from .samples import FLOATS
from .trial import Bound, Trial

_DRAWS = ((0, (67, 131)), (2**63 - 1, (257,)), (7, ()), (7, (0, 3)))
_QUICK = {"float16-uniform", "float32-normal"}


def threefry(key: int, low: Array, high: Array) -> tuple[Array, Array]:
    """Threefry-2x32-20 of counters given as two arrays of uint32."""
    keys = [key & 0xFFFFFFFF, key >> 32, (key ^ key >> 32 ^ 0x1BD11BDA) & 0xFFFFFFFF]
    a, b = low + keys[0], high + keys[1]
    for turn in range(20):
        rotation = (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
        a = a + b
        b = (b << rotation | b >> 32 - rotation) ^ a
        if turn % 4 == 3:
            count = turn // 4 + 1
            a, b = a + keys[count % 3], b + keys[(count + 1) % 3] + count
    return a, b


def _words(key: int, shape: tuple[int, ...], high: int = 0) -> list[Array]:
    index = np.arange(math.prod(shape), dtype=np.uint32)
    return [word.astype(np.uint64).reshape(shape) for word in threefry(key, index, np.full_like(index, high))]


def _fraction(first: Array, second: Array, digits: int) -> Array:
    return np.asarray(widened((first << 32 | second) >> 64 - digits) / 2**digits)


def _uniform(trial: Trial, dtype: str) -> None:
    low, high = -1.0, 2.5
    for seed, shape in _DRAWS:
        first, second = _words(step_key(seed, 0), shape)
        expected = low + (high - low) * _fraction(first, second, 53 if dtype == "float64" else 24)
        label = f"seed {seed}, shape {shape}"
        got = trial.fetch(
            label, Matrix.uniform(shape, low, high, seed=seed, dtype=dtype, device=trial.device), dtype, shape
        )
        trial.require(np.all((got >= low) & (got < high)), f"{label}: got a value outside [{low}, {high})")
        # A 16-bit value is rounded down, so it lies within the unit below.
        half_unit = ulp(expected, dtype) / 2 if got.itemsize == 2 else 0
        allowed = half_unit + ulp(widened(high - low), computed_in(dtype))
        trial.within(label, got, expected - half_unit, allowed, ulp(widened(high - low), dtype))


def _normal(trial: Trial, dtype: str) -> None:
    mean, std = 0.5, 2.0
    for seed, shape in _DRAWS:
        first, second = _words(key := step_key(seed, 1), shape)
        if dtype == "float64":
            more = _words(key, shape, 0xFFFFFFFF)
            chance, turns = 1 - _fraction(first, second, 53), _fraction(more[0], more[1], 53)
        else:
            top = np.asarray(first >> 1).astype(np.float32) + np.float32(0.5)
            chance, turns = widened(top) / 2**31, _fraction(second, first, 24)
        radius = std * np.sqrt(-2 * np.log(chance))
        expected = mean + radius * np.cos(8 * np.arctan(WIDE(1)) * turns)
        result = Matrix.normal(shape, mean, std, seed=seed, dtype=dtype, device=trial.device)
        trial.close(f"seed {seed}, shape {shape}", result, expected, dtype, Bound(4, 8), scale=mean + radius)


def cases() -> Iterator[Case]:
    for dtype in FLOATS:
        for title, check in (("uniform", _uniform), ("normal", _normal)):
            name = f"{dtype}-{title}"
            yield Case("random", name, partial(check, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
