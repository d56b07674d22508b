"""Operations that move values and compute nothing. Every bit must arrive, a NaN's payload too."""

from __future__ import annotations

import io
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..kernels.dtypes import Array, dtype_named
from ..matrix.functions import concatenate, one_hot
from ..matrix.matrix import Matrix
from .case import Case
from .samples import DTYPES, LENGTHS, any_bits
from .trial import Trial

_SHAPE = (11, 13, 67)
_INDICES: tuple[Any, ...] = (
    np.s_[::2],
    np.s_[::-1, 1:, ::-3],
    np.s_[..., 5],
    np.s_[3, None, 2:11, 1:],
    np.s_[:, 4:4],
)
_QUICK = {"float32-fills", "float32-reads", "float32-writes", "float32-joins", "float32-streams"}
_QUICK |= {"float16-rows", "int8-one-hot"}


def _same(trial: Trial, label: str, result: Matrix, expected: Array) -> None:
    got, raw = trial.fetch(label, result, expected.dtype.name, expected.shape), f"u{expected.itemsize}"
    trial.equal(label, got.view(raw), expected.view(raw))


def _fills(trial: Trial, dtype: str) -> None:
    for length in LENGTHS:
        _same(trial, f"{length} zeros", Matrix.zeros(length, dtype, trial.device), np.zeros(length, dtype_named(dtype)))
        x = trial.blank((length,), dtype, 1)
        x[...] = 1
        _same(trial, f"{length} ones at an offset", x, np.ones(length, dtype_named(dtype)))


def _reads(trial: Trial, dtype: str) -> None:
    values = any_bits(trial, dtype, _SHAPE)
    x = trial.put(values, 1)
    for index in _INDICES:
        _same(trial, f"x[{index}]", x[index].copy(), values[index])
    _same(trial, "a plain copy", x.copy(), values)
    _same(trial, "transpose", x.transpose(2, 0, 1).copy(), values.transpose(2, 0, 1))
    _same(trial, "reshape of a transpose", x.T.reshape(-1, 11), values.T.reshape(-1, 11))
    _same(trial, "broadcast_to", x[:, :1].broadcast_to(_SHAPE).copy(), np.broadcast_to(values[:, :1], _SHAPE))


def _writes(trial: Trial, dtype: str) -> None:
    expected = any_bits(trial, dtype, _SHAPE)
    x = trial.put(expected, 3, writable=True)
    for index in _INDICES:
        expected[index] = values = any_bits(trial, dtype, expected[index].shape)
        x[index] = trial.put(values)
        _same(trial, f"x[{index}] = y", x, expected)
    flat = x.reshape(-1)
    flat[1:] = flat[:-1]
    expected.reshape(-1)[1:] = expected.reshape(-1)[:-1]
    _same(trial, "x[1:] = x[:-1]", x, expected)


def _spreads(trial: Trial, dtype: str) -> None:
    expected, row = any_bits(trial, dtype, _SHAPE), any_bits(trial, dtype, 67)
    x = trial.put(expected, writable=True)
    x[1::3], x[..., ::5] = trial.put(row), 1
    expected[1::3], expected[..., ::5] = row, 1
    _same(trial, "a row and a number, assigned to slices", x, expected)


def _rows(trial: Trial, dtype: str) -> None:
    values, index = any_bits(trial, dtype, (101, 67)), trial.rng.integers(-101, 101, (3, 29))
    x = trial.put(values, 1)
    _same(trial, "rows by a Matrix", x[trial.put(index)], values[index])
    _same(trial, "rows of a view by a list", x.T[[66, 0, 0, -2]], values.T[[66, 0, 0, -2]])
    _same(trial, "no rows", x[[]], values[:0])


def _joins(trial: Trial, dtype: str) -> None:
    for axis in (0, 1):
        parts = [any_bits(trial, dtype, (n, 67) if axis == 0 else (67, n)) for n in (3, 0, 71, 1)]
        _same(trial, f"axis {axis}", concatenate(map(trial.put, parts), axis), np.concatenate(parts, axis))


def _one_hot(trial: Trial, dtype: str) -> None:
    labels = trial.rng.integers(0, 11, 401)
    _same(trial, "one_hot", one_hot(trial.put(labels), 11, dtype), np.eye(11)[labels].astype(dtype_named(dtype)))


def _streams(trial: Trial, dtype: str) -> None:
    values, stream = any_bits(trial, dtype, _SHAPE), io.BytesIO()
    x = trial.blank(_SHAPE[::-1], dtype, 1)
    x.T.copy_from(io.BytesIO(values.tobytes()))
    _same(trial, "copy_from", x, values.T)
    x.T.copy_to(stream)
    trial.equal("copy_to", np.frombuffer(stream.getvalue(), np.uint8), values.reshape(-1).view(np.uint8))
    _same(trial, "to another device", x.to("numpy"), values.T)
    _same(trial, "from the host", Matrix(values, device=trial.device), values)


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        for check in (_fills, _reads, _writes, _spreads, _rows, _joins, _one_hot, _streams):
            name = dtype + check.__name__.replace("_", "-")
            yield Case("views", name, partial(check, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
