"""Row gradients among ranks: each gets the rows of all, so the traffic does not depend on a table's length."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...devices.runtime.memory import download, fill, from_host
from ...devices.runtime.view import allocate
from ...kernels.dtypes import INT64, Array, arithmetic
from ...kernels.layout import Layout
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops.arithmetic import ADD
from ...matrix.ops.loops import Places
from ...matrix.ops.selection import Selection, scatter
from ..step.parameters import ParameterEntry
from ..step.row_sums import RowSums, sum_rows
from .ranks import Ranks


def as_dense(parameter: ParameterEntry, summed: RowSums) -> Matrix:
    """For a step in which another rank has a dense gradient of this parameter."""
    (dtype, shape, _), (rows, _, sums) = parameter.original.layout, summed
    real, columns = sums.layout.dtype, sums.layout.shape[1]
    dense = allocate(sums.device, Layout.dense(real, (shape[0], columns)))
    fill(dense, 0)
    scatter(Selection(dense, Places(rows, shape[0], columns), columns, sums.layout.shape), sums, ADD)
    return wrap(dense.reshaped(Layout.dense(np.dtype(f"c{2 * real.itemsize}") if dtype.kind == "c" else real, shape)))


def _weighted(parameter: ParameterEntry, summed: RowSums | None, factors: Sequence[float]) -> tuple[Array, Array]:
    """This rank's distinct rows and their values, on the host, with the arithmetic that packs a dense gradient."""
    real = arithmetic(parameter.view.layout.dtype)
    if summed is None:
        return np.empty(0, INT64), np.empty(0, real)
    rows, leaders, sums = map(download, summed)
    is_leader = leaders == np.arange(leaders.size)
    values = sums[is_leader].astype(np.promote_types(real, sums.dtype), copy=False)
    with np.errstate(all="ignore"):
        for factor in factors:
            values *= values.dtype.type(factor)
        return rows[is_leader], values.astype(real, copy=False).reshape(-1)


def gather_rows(
    ranks: Ranks, tables: Mapping[int, ParameterEntry], own: Mapping[int, RowSums], factors: Sequence[float]
) -> dict[int, RowSums]:
    """The weighted rows of all ranks, summed in the order of the ranks. `own` lacks a table that has none here."""
    parts = [_weighted(parameter, own.get(at), factors) for at, parameter in tables.items()]
    own_counts = np.array([rows.size for rows, _ in parts], INT64)
    all_counts = ranks.gather(own_counts, [len(parts)] * ranks.size, for_all=True).reshape(ranks.size, -1).T.tolist()
    summed = {}
    for (at, parameter), (rows, values), counts in zip(tables.items(), parts, all_counts):
        device, columns = parameter.view.device, math.prod(parameter.view.layout.shape[1:])
        rows = ranks.gather(rows, counts, for_all=True)
        values = ranks.gather(values, [count * columns for count in counts], for_all=True)
        summed[at] = sum_rows(parameter, from_host(device, rows), from_host(device, values))
    return summed
