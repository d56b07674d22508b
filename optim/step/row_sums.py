"""A `RowGradient` on its way into a step: it is checked, and the values of each repeated row are summed.

No shape here depends on which rows repeat, so nothing has to be read back from the device, and no work depends on the
table's length.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...devices.interop.foreign import is_device_array, view_of
from ...devices.runtime import checks, recording
from ...devices.runtime.listening import unheard
from ...devices.runtime.memory import dense_copy, fill
from ...devices.runtime.view import View, ViewOwner, allocate
from ...kernels.dtypes import INT64, DType, arithmetic
from ...kernels.layout import Layout
from ...matrix.io.names import shown
from ...matrix.ops import loops
from ...matrix.ops.arithmetic import ADD
from ...matrix.ops.indexing import counting, whole_numbers
from ...matrix.ops.loops import Places
from ...matrix.ops.selection import Selection, scatter
from ...matrix.rows import RowGradient
from .parameters import ParameterEntry, as_reals, gradient_view


class RowSums(NamedTuple):
    """All three are dense, with an entry for each index. The last index that names a row is that row's leader."""

    #: int64 indices, which may count from the end.
    rows: View
    #: The position of each index's leader.
    leaders: View
    #: At a leader's position the sum of its row's values, as reals, and zeros elsewhere.
    sums: View


def has_rows(gradients: Sequence[Any]) -> bool:
    return any(isinstance(gradient, RowGradient | RowSums) for gradient in gradients)


def split_rows(parameters: Sequence[ParameterEntry], gradients: list[Any]) -> tuple[list[Any], dict[int, RowSums]]:
    """The gradients with None for each `RowGradient`, and the sums of those by position."""
    dense, summed = gradients.copy(), {}
    for at, gradient in enumerate(gradients):
        if isinstance(gradient, RowSums):
            dense[at], summed[at] = None, gradient
        elif isinstance(gradient, RowGradient):
            # A step is never differentiated, so a gradient tape need not follow this work.
            dense[at], summed[at] = None, unheard(_checked_sums, parameters[at], gradient)
    return dense, summed


def _checked_sums(parameter: ParameterEntry, gradient: RowGradient) -> RowSums:
    shape, label = parameter.original.layout.shape, f"the values of the gradient of {parameter.label}"
    if not shape:
        raise ValueError(
            f"the gradient of {parameter.label}: got a RowGradient for a parameter of shape (), expected a dense one"
        )
    rows, values = _checked_rows(parameter, gradient.rows), gradient_view(parameter, gradient.values, label)
    if values is None:
        raise TypeError(f"{label}: got None, expected an array")
    parameter.check_values(values, label, (*rows.layout.shape, *shape[1:]))
    return sum_rows(parameter, rows, as_reals(values))


def _checked_rows(parameter: ParameterEntry, rows: Any) -> View:
    label, table = f"the rows of the gradient of {parameter.label}", parameter.view
    if isinstance(rows, ViewOwner) or is_device_array(rows):
        rows = view_of(rows, label, table.device)
        checks.check_same_device(rows, label, table, "the parameter")
    else:
        try:
            rows = np.asarray(rows)
        except (TypeError, ValueError):
            raise IndexError(f"{label}: got {shown(rows)}, expected an array of integers") from None
    length = table.layout.shape[0]
    return whole_numbers(rows, table, -length, length, label)


def _densely(view: View, dtype: DType, shape: tuple[int, ...]) -> View:
    dense = view if view.layout.dtype == dtype and view.layout.is_dense else dense_copy(view, dtype)
    return dense.reshaped(Layout.dense(dtype, shape))


def sum_rows(parameter: ParameterEntry, rows: View, values: View) -> RowSums:
    """Each sum is taken in the order of the indices, and in float32 for 16-bit values."""
    device, (length, *row_shape) = parameter.view.device, parameter.view.layout.shape
    count, columns, real = rows.layout.size, math.prod(row_shape), arithmetic(values.layout.dtype)
    rows, values = _densely(rows, INT64, (count,)), _densely(values, real, (count, columns))
    # Each index writes its position at its row, where the last one stays, and then reads what has stayed.
    # So only entries that have just been written are read, and this array never has to be cleared.
    if (positions := parameter.last_positions) is None or recording.current.recorder is not None:
        positions = allocate(device, Layout.dense(INT64, (length,)))
        parameter.last_positions = parameter.last_positions if recording.current.recorder else positions
    places = Places(rows, length)
    scatter(Selection(positions, places, 1, (count,)), counting(device, count))
    leaders = loops.gather(positions, places, 1, (count,))
    sums = allocate(device, values.layout)
    fill(sums, 0)
    scatter(Selection(sums, Places(leaders, count, columns), columns, (count, columns)), values, ADD)
    return RowSums(rows, leaders, sums)
