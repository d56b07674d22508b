"""Examples in memory, dealt into shuffled batches and among federated clients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...kernels.dtypes import UINT8, Array
from ...kernels.layout import Shape
from ...kernels.math.random import hashed_order, name_key, step_key
from ..pixels import Pixels, scaled

if TYPE_CHECKING:
    from ...formats.datasets.encoding import Encoding

#: Values that are gathered and scaled at once: enough to spread NumPy's cost per call, few enough to stay in cache.
_CHUNK = 1 << 17


@dataclass(frozen=True, eq=False)
class Examples:
    """Samples in their stored dtype, their class numbers or quantities, and what a model's input is divided by."""

    x: Array
    y: Array
    divisor: float
    #: How the rows of a table become inputs.
    table: Encoding | None = None

    def __iter__(self) -> Iterator[Any]:
        """For `x, y, divisor = examples`, which is all there is to images."""
        return iter((self.x, self.y, self.divisor))

    @property
    def sample(self) -> Shape:
        """The shape of one input."""
        return self.x.shape[1:] if self.table is None else (self.table.inputs,)

    def converted(self, stored: Array) -> Array:
        return scaled(stored, self.divisor) if self.table is None else self.table.widened(stored)

    def inputs(self, rows: Array | slice) -> Array:
        return self.converted(self.x[rows])


def shuffled(rows: Array, seed: int, epoch: int) -> Array:
    result: Array = rows[hashed_order(rows, step_key(step_key(seed, name_key("shuffle")), epoch))]
    return result


class Batches:
    """One client's batches, as a function of the seed and the step.

    Client `split` owns the first epoch's batches whose index modulo `splits` is `split`. Later epochs shuffle those
    same examples, so no two clients ever see the same one.
    """

    def __init__(self, examples: Examples, batch_size: int, seed: int, splits: int = 1, split: int = 0) -> None:
        count = len(examples.y)
        self._examples, self._size, self._seed = examples, min(batch_size, count), seed
        total = -(-count // self._size)
        if split >= total:
            raise ValueError(
                f"split {split} of {splits} is empty: {count:,} examples make {total:,} batch(es) of {batch_size:,}; "
                f"use fewer splits or a smaller batch size"
            )
        order = shuffled(np.arange(count), seed, 0)
        self.rows: Array = order[np.arange(count) // self._size % min(splits, total) == split]

    def __len__(self) -> int:
        """The steps of an epoch."""
        return -(-len(self.rows) // self._size)

    def rest_of_epoch(self, step: int) -> Iterator[tuple[Array | Pixels, Array]]:
        """The batches from the one that follows `step` completed steps to the end of its epoch."""
        epoch, done = divmod(step, len(self))
        order, size = shuffled(self.rows, self._seed, epoch), self._size
        examples = self._examples
        chunk = size * max(1, _CHUNK // (size * math.prod(examples.sample)))
        for start in range(done * size, len(order), chunk):
            rows = order[start : start + chunk]
            stored, y = examples.x.take(rows, axis=0), examples.y[rows]
            x = Pixels(stored, examples.divisor) if stored.dtype == UINT8 else examples.converted(stored)
            for at in range(0, len(rows), size):
                yield x[at : at + size], y[at : at + size]
