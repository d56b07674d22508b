"""One table's part in a plan: the launch that updates the rows of a row gradient, however many those are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...devices.protocol import Buffer, Command
from ...devices.runtime.launch import prepare
from ...devices.runtime.listening import unheard
from ...devices.runtime.memory import from_host
from ...devices.runtime.view import View
from ...kernels.dtypes import INT8, INT64, Array
from ...kernels.layout import Layout
from ...kernels.math.random import name_key
from ...kernels.update.fused import Update
from ...kernels.update.rows import update_loop
from .parameters import ParameterEntry
from .row_sums import RowSums


def _strides(layout: Layout) -> Array:
    """The stride between rows, and then each column's offset in a row."""
    offsets = np.zeros((), INT64)
    for length, stride in zip(layout.shape[1:], layout.strides[1:]):
        offsets = offsets[..., None] + np.arange(length, dtype=INT64) * stride
    return np.append(np.array(layout.strides[0], INT64), offsets)


class RowUpdate:
    def __init__(
        self, parameter: ParameterEntry, spec: Update, state: Mapping[str, View], shared: Sequence[Buffer]
    ) -> None:
        """`shared` are the coefficients, and the verdict if there is one."""
        if any(view.layout.dtype == INT8 for view in state.values()):
            raise ValueError(
                f"the gradient of {parameter.label}: got a RowGradient with state_dtype='int8', whose scales are "
                f"shared between rows; expected a dense gradient, or another state_dtype for that parameter's group"
            )
        weight, (length, *row_shape) = parameter.view, parameter.view.layout.shape
        layouts = [view.layout for view in (weight, *state.values())]
        is_dense = all(layout.is_dense for layout in layouts)
        self._device, self._columns = weight.device, math.prod(row_shape)
        self._loop = update_loop(spec, self._columns > 1, is_dense)
        self._scalars = self._loop.pack([length, self._columns, name_key(parameter.name), 0])
        self._before_sums = [weight.buffer]
        if not is_dense:
            self._before_sums.insert(
                0, unheard(from_host, weight.device, np.stack(list(map(_strides, layouts)))).buffer
            )
        self._after_sums = [*shared, *(view.buffer for view in state.values())]

    def bind(self, summed: RowSums) -> list[Command]:
        """No command if there is nothing to update."""
        rows, leaders, sums = summed
        plan = prepare(self._loop, self._device, (), (rows.layout.size, 1, self._columns))
        buffers = [rows.buffer, leaders.buffer, *self._before_sums, sums.buffer, *self._after_sums]
        return [] if plan is None else [plan.bind(self._device, buffers, self._scalars)]
