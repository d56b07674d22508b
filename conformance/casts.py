"""Conversions between dtypes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..kernels.dtypes import Array, dtype_named
from ..matrix.matrix import Matrix
from ..matrix.user_kernel import kernel
from .case import Case
from .floats import rounded, widened
from .samples import DTYPES, FLOATS, INTEGERS, LONG, any_bits, edges, tamed
from .trial import Bound, Trial

_NARROW = tuple(dtype for dtype in DTYPES if dtype != "float64")
_to_narrow = kernel(lambda x: tuple(x.astype(dtype) for dtype in _NARROW))
_QUICK_FUSED = ("float64", "float32", "float16", "int64")
_QUICK = {("bfloat16", "float32")}


def _inputs(trial: Trial, dtype: str) -> Array:
    kind = dtype_named(dtype)
    if kind.itemsize == 2:
        return tamed(trial, np.arange(1 << 16, dtype=np.uint16).view(kind))
    parts = [edges(dtype), any_bits(trial, dtype, LONG)]
    if dtype in FLOATS:
        limits = [2.0**bits + step for bits in (0, 7, 8, 31, 63) for step in (-1, -0.5, 0, 0.5)]
        points = [np.array([*limits, 65520, 2.0**-25]), trial.rng.uniform(0, 300, 500)]
        for half in ("float16", "bfloat16"):
            below = trial.rng.integers(0, 0x7BFF if half == "float16" else 0x7F7F, 1000, np.uint16)
            points.append(sum(widened(bits.view(dtype_named(half))) for bits in (below, below + 1)) / 2)  # type: ignore[arg-type]
        # Ties, limits, and their nearest neighbours, which rounding twice gets wrong.
        exact = np.concatenate(points).astype(kind)
        near = np.concatenate([exact, np.nextafter(exact, kind.type(0)), np.nextafter(exact, kind.type(np.inf))])
        parts += [near, -near]
    elif dtype != "bool":
        parts.append(parts[1] >> trial.rng.integers(0, 8 * kind.itemsize, LONG).astype(kind))
    return tamed(trial, np.concatenate(parts))


def _judge(trial: Trial, values: Array, result: Matrix, target: str) -> None:
    source = values.dtype.name
    label = f"{source} to {target}"
    if target in FLOATS and source in FLOATS:
        trial.equal(label, result, rounded(values, target))
    elif target in FLOATS:
        trial.close(label, result, values, target, Bound(0.5, 0.5))
    elif target in INTEGERS and source in FLOATS:
        low, high = np.iinfo(target).min, np.iinfo(target).max
        numbers = values.astype(np.float64).tolist()
        trial.equal(
            label, result, np.array([0 if math.isnan(x) else int(min(max(x, low), high)) for x in numbers], target)
        )
    else:
        trial.equal(label, result, values != 0 if target == "bool" else values.astype(target))


def _astype(trial: Trial, source: str, target: str) -> None:
    values = _inputs(trial, source)
    _judge(trial, values, trial.put(values, 1).astype(target), target)


def _in_a_kernel(trial: Trial, source: str) -> None:
    values = _inputs(trial, source)
    for target, result in zip(_NARROW, _to_narrow(trial.put(values)), strict=True):
        _judge(trial, values, result, target)


def cases() -> Iterator[Case]:
    for source in DTYPES:
        check = partial(_in_a_kernel, source=source)
        yield Case("casts", f"{source}-in-a-kernel", check, quick=source in _QUICK_FUSED, float64=source == "float64")
        for target in DTYPES:
            if target != source:
                pair, check = (source, target), partial(_astype, source=source, target=target)
                yield Case("casts", f"{source}-{target}", check, quick=pair in _QUICK, float64="float64" in pair)
