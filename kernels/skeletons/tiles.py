"""How a CPU cuts a product into tasks. The bits do not depend on it."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from ..dtypes import DType
from ..layout import Layout

_ROWS, _COLUMN_BYTES, _DEPTH = 528, 512, 320
#: The largest tile, for the sizes of the kernel's arrays.
LIMITS = {"MAX_ROWS": _ROWS, "MAX_COLUMN_BYTES": _COLUMN_BYTES, "MAX_DEPTH": _DEPTH}
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
#: So much of B stays in the fastest cache while rows of A pass through it.
_NEAR_BYTES = 24 << 10
#: Rough costs, in multiply-adds: to start a task, to start a row of its epilogue, and to pack one element of an operand
#: that lies dense along its columns, dense along k, or neither.
_TASK, _ROW, _COPY, _TURN, _GATHER = 6000, 200, 5, 9, 40


class Tile(NamedTuple):
    height: int
    width: int
    #: Bit 0 to pack A, and bit 1 to pack B. Else each is read where it lies.
    packs: int
    #: Of one pass over k.
    depth: int


def _counts(least: int, most: int) -> list[int]:
    return sorted({min(least * factor, max(most, least)) for factor in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)})


def cpu_tile(a: Sequence[Layout], b: Sequence[Layout], matrices: int, depth: int, compute: DType) -> Tile:
    """`a` is its rows and its k, and `b` its k and its columns. Of a few ways to cut, it takes the cheapest."""
    (a_rows, a_k), (b_k, b_columns), size = a, b, compute.itemsize
    rows, columns, line = a_rows.size, b_columns.size, 64 // size
    # Strides of a large power of two would crowd one cache set.
    packs_a = a_k.dtype != compute or (a_k.walk()[0][1] * size % 1024 == 0 and columns > 32 and depth > 16)
    pitch, packing = abs(b_k.walk()[0][1]) * size, _COPY
    if not b_columns.is_dense:
        packing = _TURN if pitch == size else _GATHER
    can_stay = b_columns.is_dense and len(b_k.walk()) == 1 and b_k.dtype == compute and depth > 0
    # The lines of rows that are far apart fall into few sets of the cache.
    near_depth = _NEAR_BYTES // max(min(columns * size, _COLUMN_BYTES), math.gcd(pitch, 4096)) // 4 * 4
    stays = can_stay and (rows <= 12 or near_depth >= min(depth, 64))

    def tile(down: int, across: int) -> tuple[int, int]:
        return -(-rows // (6 * down)) * 6, -(-columns // (line * across)) * line

    def cost(shape: tuple[int, int]) -> float:
        height, width = min(shape[0], rows), min(shape[1], columns)
        tasks = matrices * -(-rows // height) * -(-columns // width)
        # Each value of A is loaded once for all the vectors of a row, of which wide processors take four.
        each = _TASK + height * (_ROW + depth * (width + line // 2 + _TURN * packs_a))
        each += depth * width * (1 if stays else packing)
        # A core that starts late, or is shared, holds the others up by about half a task.
        return each * (-(-tasks // _CORES) + (0.3 if _CORES > 1 < tasks else 0))

    downs = _counts(-(-rows // _ROWS), rows // 12)
    acrosses = _counts(-(-columns * size // _COLUMN_BYTES), -(-columns // line))
    height, width = min((tile(down, across) for down in downs for across in acrosses), key=cost)
    most = min(max(near_depth, 16), _DEPTH) if stays and rows > 1 else _DEPTH
    return Tile(height, width, packs_a + 2 * (not stays), most)
