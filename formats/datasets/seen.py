"""A short summary of the data that a model was trained on, by which later data is recognised or found to differ."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

import numpy as np

from ...kernels.dtypes import Array
from .encoding import moments

#: Wider data, such as images, is summarised as a whole.
_MOST_COLUMNS = 100
_SAMPLED_VALUES = 1 << 18
#: Fewer rows say little about a spread.
_FEWEST_ROWS = 20


@dataclass(frozen=True)
class Split:
    """The rows of a file from which a share was held out."""

    #: Checksums of the rows: as they stand, and in any order.
    in_order: int
    any_order: int
    held_out: int

    @classmethod
    def of(cls, train: Array, test: Array, held: Array) -> Split:
        """`held` marks where the test rows stood among the others."""
        sums = np.empty(len(held), "<u4")
        for x, mask in ((train, ~held), (test, held)):
            sums[mask] = [zlib.crc32(row.data) for row in np.ascontiguousarray(x)]
        return cls(zlib.crc32(sums.tobytes()), zlib.crc32(np.sort(sums).astype("<u4").tobytes()), len(test))

    def leak(self, later: Split, scored: int) -> str | None:
        """Why the `scored` rows of a later file include some that were trained on, if they are known to."""
        if later.any_order != self.any_order:
            return None
        if later.in_order != self.in_order:
            return "has the rows of the training file in another order"
        return (
            f"is the training file, of which {self.held_out:,} rows were held out" if scored > self.held_out else None
        )


@dataclass(frozen=True)
class Scale:
    """The mean and the standard deviation of each column, over a sample of the rows."""

    rows: int
    means: tuple[float, ...]
    deviations: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.rows < 1 or len(self.means) != len(self.deviations):
            raise ValueError("got a damaged scale, expected some rows, and a deviation for each mean")

    @classmethod
    def of(cls, x: Array, divisor: float, columns: Array | None = None) -> Scale:
        sample = x[:: max(1, min(x.size // _SAMPLED_VALUES, len(x) // 64)) | 1]
        values = sample.reshape(len(sample), -1)[:, slice(None) if columns is None else columns] / np.float64(divisor)
        with np.errstate(invalid="ignore"):
            means, deviations = moments(values if values.shape[1] <= _MOST_COLUMNS else values.reshape(-1, 1))
        return cls(len(sample), tuple(means.tolist()), tuple(deviations.tolist()))

    def misfits(self, later: Scale) -> list[int]:
        """The columns that show another scale in later data: many that differ clearly, or any that does vastly."""
        if len(later.means) != len(self.means) or not (varied := np.flatnonzero(self.deviations)).size:
            return []
        mean, deviation, later_mean, later_deviation = (
            np.array(values)[varied] for values in (self.means, self.deviations, later.means, later.deviations)
        )
        with np.errstate(all="ignore"):
            shift, spread = np.abs(later_mean - mean) / deviation, later_deviation / deviation
        if min(self.rows, later.rows) < _FEWEST_ROWS:
            spread[:] = 1
        # Rows of one class vary less than all do, so a narrow spread must be more widespread to count.
        outside, narrow = (shift > 2 + 4 / math.sqrt(later.rows)) | (spread > 3), (spread > 0) & (spread < 1 / 3)
        found = (shift > 10) | (spread > 10) | (narrow & (spread < 1 / 300))
        found |= outside if outside.mean() >= 0.5 else narrow if narrow.mean() > 0.75 else False
        return list(map(int, varied[found]))
