"""Users' own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from ..matrix.functions import where
from ..matrix.user_kernel import FusedKernel, kernel
from .case import Case
from .floats import widened
from .reductions import SUM
from .samples import FLOATS, INTEGERS, any_bits, ordinary
from .trial import Bound, Trial

_QUICK = {"float32-map", "bfloat16-sum"}


@kernel
def _leaky(x: Any, bias: Any, slope: Any) -> tuple[Any, Any]:
    y = x + bias
    return where(y > 0, y, slope * y) * x + bias, y > 0


@kernel
def _hash(x: Any, shift: Any) -> Any:
    return ((x << shift) ^ (x >> 3)) * 5 + 1


@cache
def _weighted(reduce: str) -> FusedKernel:
    return kernel(lambda x, y, weight: weight * x * y, reduce=reduce)


def _map(trial: Trial, dtype: str) -> None:
    for shape, slope in (((67, 131), 0.125), ((5, 3), -0.75), ((0, 3), 0.5)):
        x, bias = ordinary(trial, dtype, shape), ordinary(trial, dtype, shape[1])
        operands = trial.put(x, 1), trial.put(bias), slope
        trial.require(_leaky.source(*operands).strip(), "the kernel shows no source")
        out, is_positive = _leaky(*operands, out=(trial.blank(shape, dtype, 3), trial.blank(shape, "bool", 1)))
        y = widened(x) + widened(bias)
        product = np.where(y > 0, y, slope * y) * widened(x)
        scale = np.abs(product) + np.abs(widened(bias))
        trial.close(f"the first result, shape {shape}", out, product + widened(bias), dtype, Bound(3, 3), scale=scale)
        trial.equal(f"the second result, shape {shape}", is_positive, y > 0)


def _integers(trial: Trial, dtype: str) -> None:
    x = any_bits(trial, dtype, 4099)
    for shift in (0, 7):
        trial.equal(f"a hash with a shift of {shift}", _hash(trial.put(x), shift), ((x << shift) ^ (x >> 3)) * 5 + 1)


def _reduce(trial: Trial, dtype: str, reduce: str, length: int) -> None:
    x, y = ordinary(trial, dtype, (7, length)), ordinary(trial, dtype, length)
    terms = -0.5 * widened(x) * widened(y)
    scale = getattr(np.abs(terms), reduce)(1, keepdims=True) if reduce in ("sum", "mean") else None
    result = _weighted(reduce)(trial.put(x, 1), trial.put(y), -0.5, axis=1, keepdims=True)
    trial.close(f"{reduce} of {length}", result, getattr(terms, reduce)(1, keepdims=True), dtype, SUM, scale=scale)


def cases() -> Iterator[Case]:
    for dtype in FLOATS:
        checks = {"map": partial(_map), "long-sum": partial(_reduce, reduce="sum", length=8209)}
        checks |= {reduce: partial(_reduce, reduce=reduce, length=1021) for reduce in ("sum", "mean", "min", "max")}
        for title, check in checks.items():
            name = f"{dtype}-{title}"
            yield Case("kernels", name, partial(check, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
    for dtype in INTEGERS:
        yield Case("kernels", f"{dtype}-map", partial(_integers, dtype=dtype), quick=False)
