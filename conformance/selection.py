"""Advanced indexing, scatter-add, sorting and searching. Every result is fully defined, so every bit must agree."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..kernels.dtypes import Array
from ..matrix.namespace import selecting, sorting, ufuncs
from ..transforms.jit.function import jit
from .case import Case
from .floats import computed_in
from .samples import DTYPES, FLOATS, any_bits, edges, ordinary, tamed
from .trial import Failure, Trial

_QUICK = {"float32-gather", "float32-add-at", "float32-sort", "int8-scatter", "bool-masks", "float32-replay"}


def _placed(trial: Trial, index: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(trial.put(item) if isinstance(item, np.ndarray) else item for item in index)


def _indices(trial: Trial) -> list[tuple[Any, ...]]:
    """For shape (11, 13, 67). There are repeats, and more rows than a GPU writes without sorting them."""
    a, b, c = (trial.rng.integers(-n, n, shape) for n, shape in ((11, (5, 1)), (13, 71), (67, 71)))
    return [(a,), (slice(None, None, -1), b), (a, b), (a, slice(1, 4), c), (..., c), (2, None, b, c)]


def _gather(trial: Trial, dtype: str) -> None:
    values = ordinary(trial, dtype, (11, 13, 67))
    x = trial.put(values, 1)
    for number, index in enumerate(_indices(trial)):
        trial.equal(f"index {number}", x[_placed(trial, index)], values[index])
    along = trial.rng.integers(0, 13, (11, 3, 67))
    trial.equal(
        "take_along_axis", selecting.take_along_axis(x, trial.put(along), 1), np.take_along_axis(values, along, 1)
    )


def _scatter(trial: Trial, dtype: str) -> None:
    expected = ordinary(trial, dtype, (11, 13, 67))
    x = trial.put(expected, 3, writable=True)
    for number, index in enumerate(_indices(trial)):
        expected[index] = values = ordinary(trial, dtype, expected[index].shape)
        x[_placed(trial, index)] = trial.put(values)
        trial.equal(f"index {number}, where the last of equal indices wins", x, expected)


def _add_at(trial: Trial, dtype: str) -> None:
    """The sum for each place is in the order of the indices, as NumPy's is."""
    for shape, count in (((7, 67), 29), ((5, 16), 301), ((3, 272), 37), ((9,), 4099)):
        expected, rows = ordinary(trial, dtype, shape), trial.rng.integers(-shape[0], shape[0], count)
        x, values = trial.put(expected, 1, writable=True), ordinary(trial, dtype, (count, *shape[1:]))
        ufuncs.add.at(x, trial.put(rows), trial.put(values))
        np.add.at(expected, rows, values)
        trial.equal(f"{count} rows into shape {shape}", x, expected)


def _masks(trial: Trial, dtype: str) -> None:
    expected, mask = ordinary(trial, dtype, (37, 67)), any_bits(trial, "bool", (37, 67))
    x, chosen = trial.put(expected, writable=True), trial.put(mask)
    for axis, (got, wanted) in enumerate(zip(selecting.nonzero(chosen), mask.nonzero(), strict=True)):
        trial.equal(f"nonzero on axis {axis}", got, wanted.astype(np.int64))
    trial.equal("x[mask]", x[chosen], expected[mask])
    expected[mask] = values = ordinary(trial, dtype, int(mask.sum()))
    x[chosen] = trial.put(values)
    trial.equal("x[mask] = y", x, expected)
    x[chosen[:, 0]] = expected[mask[:, 0]] = 1
    trial.equal("x[rows] = 1", x, expected)


def _comparable(values: Array) -> Array:
    return values.astype(computed_in(values.dtype.name)) if values.dtype.name in FLOATS else values


def _sort(trial: Trial, dtype: str) -> None:
    pool = tamed(trial, np.concatenate([edges(dtype), ordinary(trial, dtype, 300)]))
    for shape in ((5, 67), (2, 1031)):
        values = trial.rng.choice(pool, shape)
        order = np.argsort(_comparable(values), kind="stable").astype(np.int64)
        trial.equal(f"argsort of shape {shape}", sorting.argsort(trial.put(values, 1)), order)
    row = values[0, order[0]]
    trial.equal("sort", sorting.sort(trial.put(values[0])), row)
    places = np.searchsorted(_comparable(row), _comparable(pool)).astype(np.int64)
    trial.equal("searchsorted", sorting.searchsorted(trial.put(row), trial.put(pool)), places)


def _replay(trial: Trial, dtype: str) -> None:
    """A replay follows new indices. A bad one raises, and nothing is written."""
    expected, numbers = ordinary(trial, dtype, (7, 16)), np.array([6, 0, -1, 3])
    x, step = trial.put(expected, writable=True), jit(lambda x, rows: ufuncs.add.at(x, rows, x[rows]))
    for rows in (numbers, numbers[::-1].copy(), numbers // 2):
        step(x, trial.put(rows))
        np.add.at(expected, rows, expected[rows])
    try:
        step(x, trial.put(np.array([6, 7, -8, 2**40])))
    except IndexError:
        trial.equal("the array after the replays", x, expected)
    else:
        raise Failure("a bad index in a replay raised nothing")


def cases() -> Iterator[Case]:
    for dtype in DTYPES:
        for check in (_gather, _scatter, _add_at, _masks, _sort, _replay):
            name = dtype + check.__name__.replace("_", "-")
            yield Case("indexing", name, partial(check, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
