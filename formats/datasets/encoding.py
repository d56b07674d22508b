"""How the columns of a table become a network's inputs. docs/files.md gives the stored form."""

from __future__ import annotations

import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np

from ...kernels.dtypes import Array


def moments(values: Array) -> tuple[Array, Array]:
    """The mean and the standard deviation along the first axis, of the values that are not NaN."""
    present = ~np.isnan(values)
    count = np.maximum(present.sum(axis=0), 1)
    # `cumsum` adds in order, so the bits are the same on every machine, which `sum` does not promise.
    mean = np.cumsum(np.where(present, values, 0), axis=0, dtype=np.float64)[-1] / count
    deviations = np.where(present, values - mean, 0)
    return mean, np.sqrt(np.cumsum(deviations * deviations, axis=0)[-1] / count)


@dataclass(frozen=True)
class Number:
    """One input, `(value - mean) / scale`, which is 0 where the value is missing."""

    name: str
    mean: float
    scale: float
    #: Whether a second input is 1 where the value is missing.
    indicator: bool = False
    #: Whether a cell such as "12 kg" counts as missing, and is not refused.
    lenient: bool = False

    def __post_init__(self) -> None:
        if not (math.isfinite(self.mean) and 0 < self.scale < math.inf):
            raise ValueError(f"got mean {self.mean} and scale {self.scale}, expected finite ones and a positive scale")

    @classmethod
    def fitted(cls, name: str, values: Array, lenient: bool = False) -> Number:
        mean, deviation = map(float, moments(values))
        if np.nanmin(values) == np.nanmax(values):
            # The deviation of equal values would be only their sum's rounding.
            mean, deviation = float(np.nanmin(values)), 0.0
        return cls(name, mean, deviation or 1.0, bool(np.isnan(values).any()), lenient)

    def standardised(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return ((values - self.mean) / self.scale).astype(np.float32)

    def restored(self, outputs: Array) -> Array:
        """In the column's own unit, without the digits that a float32 output does not have."""
        decimals = min(7 - Decimal(self.scale).adjusted(), 100)
        return np.round(outputs.astype(np.float64) * self.scale + self.mean, decimals)


@dataclass(frozen=True)
class Category:
    """One input for each level, of which the cell's is 1. All are 0 where it is missing or none of them."""

    name: str
    levels: tuple[str, ...]


@dataclass(frozen=True)
class Encoding:
    """Rows are kept with one float32 for each column, and are widened a batch at a time.

    That value is a standardised number or the index of a level, and NaN where it is missing.
    """

    columns: tuple[Number | Category, ...]
    #: The label, if it is a quantity.
    quantity: Number | None = None

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError("got no columns, expected at least one")

    @cached_property
    def numbers(self) -> Array:
        return np.flatnonzero([isinstance(column, Number) for column in self.columns])

    @cached_property
    def _indicated(self) -> Array:
        return np.flatnonzero([isinstance(column, Number) and column.indicator for column in self.columns])

    @cached_property
    def _categories(self) -> Array:
        return np.flatnonzero([isinstance(column, Category) for column in self.columns])

    @cached_property
    def _starts(self) -> Array:
        """The first input of each category, and then the number of all inputs."""
        sizes = [len(column.levels) for column in self.columns if isinstance(column, Category)]
        return np.cumsum([len(self.numbers) + len(self._indicated), *sizes])

    @property
    def inputs(self) -> int:
        return int(self._starts[-1])

    def widened(self, rows: Array) -> Array:
        """The network's inputs: the numbers, then their indicators, then the categories."""
        result, missing, count = np.zeros((len(rows), self.inputs), np.float32), np.isnan(rows), len(self.numbers)
        np.copyto(result[:, :count], rows[:, self.numbers], where=~missing[:, self.numbers])
        result[:, count : self._starts[0]] = missing[:, self._indicated]
        row, k = np.nonzero(~missing[:, self._categories])
        result[row, self._starts[k] + rows[row, self._categories[k]].astype(np.intp)] = 1
        return result
