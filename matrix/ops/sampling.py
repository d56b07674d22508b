"""Seeded random arrays, which are equal on every exact device."""

from __future__ import annotations

import math
import secrets
from functools import cache
from typing import Any

import numpy as np

from ...devices.runtime import recording
from ...devices.runtime.checks import check_count, check_number
from ...devices.runtime.launch import launch
from ...devices.runtime.view import View
from ...kernels.dtypes import FLOAT64, HALVES, INT64, DType, arithmetic
from ...kernels.ir.convert import to_half, widen
from ...kernels.ir.graph import Value, where
from ...kernels.ir.trace import Trace
from ...kernels.math import random
from ...kernels.skeletons.map import Map
from .operands import as_scalar


@cache
def _sampler(dtype: DType, is_normal: bool) -> Map:
    trace, real = Trace(), arithmetic(dtype)
    key, first, second = random.words(trace.scalar(INT64)), trace.scalar(real), trace.scalar(real)
    if is_normal:
        value = first + second * random.standard_normal(key, trace.counter, real)
    else:
        unit = random.unit_interval(random.threefry(key, trace.counter), real, 53 if real == FLOAT64 else 24)
        value = first + (second - first) * unit
        value = _rounded_down(value, dtype) if dtype in HALVES else value
        # Rounding may reach the upper end, which is excluded.
        value = where(value < second, value, first)
    trace.stream(dtype).store(value)
    return Map(trace)


def _rounded_down(value: Value, half: DType) -> Value:
    """Rounding to nearest would take one bfloat16 value in 512 to the upper end of [0, 1)."""
    bits = to_half(value, half)
    return widen(where(widen(bits, half) > value, where(value < 0, bits + 1, bits - 1), bits), half)


def _key(seed: Any, is_normal: bool) -> int:
    if seed is None:
        recording.forbid("drawing random numbers with no seed (pass them in as an argument)")
    return random.step_key(secrets.randbits(63) if seed is None else check_count(seed, "seed"), is_normal)


def _check_size(value: Any, argument: str, dtype: DType, low: float = -math.inf) -> float:
    number = check_number(value, argument, low, above=low == -math.inf)
    with np.errstate(over="ignore"):
        if not math.isfinite(dtype.type(number)):
            raise ValueError(f"{argument}: got {value!r}, which {dtype} cannot hold")
    return number


def fill_uniform(view: View, low: Any, high: Any, seed: Any) -> None:
    dtype = view.layout.dtype
    low = _check_size(low, "low", dtype)
    high = _check_size(high, "high", dtype, low)
    _check_size(high - low, "high - low", arithmetic(dtype))
    launch(
        _sampler(dtype, False),
        [view],
        [_key(seed, False), as_scalar(low, dtype, "low"), as_scalar(high, dtype, "high")],
    )


def fill_normal(view: View, mean: Any, std: Any, seed: Any) -> None:
    dtype = view.layout.dtype
    numbers = _check_size(mean, "mean", dtype), _check_size(std, "std", dtype, 0.0)
    launch(_sampler(dtype, True), [view], [_key(seed, True), *numbers])
