"""The norm over all of a step's gradients, which decides clipping and skipping before any parameter changes.

Every tensor's chunks have a fixed place in one list of partial sums, so the order of the total does not depend on
which device holds what. With several devices the lists are joined on the host, which waits. A row gradient has one
place, for the total of its chunks, so that the list stays the same however many rows come.
"""

from __future__ import annotations

import math
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...devices.protocol import Buffer, Command, DeviceInfo
from ...devices.registry import host_device
from ...devices.runtime.launch import LaunchPlan, launch
from ...devices.runtime.memory import allocate_arena, dense_copy, download, upload
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import FLOAT32, FLOAT64, UINT8, DType, arithmetic
from ...kernels.layout import Layout
from ...kernels.skeletons.reduce import Rows, count_chunks
from ...kernels.update import norm
from ...kernels.update.rows import joined_squares
from ..result import StepResult
from .binding import NO_BUFFER, GradientLaunch
from .parameters import ParameterEntry

_VERDICT = Layout.dense(UINT8, (norm.VERDICT_BYTES,))


class Limits(NamedTuple):
    """An optimizer's settings that need the norm."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool = False

    @property
    def need_norm(self) -> bool:
        return self.skip_nonfinite or self.max_grad_norm is not None


def _summed_in(weight: View, gradient: DType) -> DType:
    return FLOAT64 if FLOAT64 in (arithmetic(weight.layout.dtype), gradient) else FLOAT32


def _three_rows(partials: View, first: int, count: int) -> list[View]:
    """The three sums of some chunks."""
    real, (_, chunks), _ = partials.layout
    return [partials.reshaped(Layout.dense(real, (count,)), (row * chunks + first) * real.itemsize) for row in range(3)]


class GlobalNorm:
    def __init__(
        self,
        parameters: Sequence[ParameterEntry],
        gradients: Mapping[int, View],
        row_dtypes: Mapping[int, DType],
        join: Callable[[View], None] | None,
    ) -> None:
        """With sharded state, `join` adds the other ranks' sums of squares to this rank's."""
        self._join = join
        devices = {parameters[at].view.device.info: parameters[at].view.device for at in (*gradients, *row_dtypes)}
        #: The device that finishes the sum.
        self._home = next(iter(devices.values())) if len(devices) == 1 else host_device()
        devices.setdefault(self._home.info, self._home)
        #: Where each device's update kernels find the verdict.
        self.verdicts = {info: allocate_arena(device, [_VERDICT])[0] for info, device in devices.items()}

        chunks: dict[DType, int] = {}
        kernels: dict[tuple[DeviceInfo, DType, DType], list[tuple[int, int]]] = {}
        for at, gradient in gradients.items():
            weight = parameters[at].view
            real = _summed_in(weight, gradient.layout.dtype)
            first = chunks.get(real, 0)
            kernels.setdefault((weight.device.info, real, gradient.layout.dtype), []).append((at, first))
            chunks[real] = first + count_chunks(gradient.layout.size)
        tables: dict[int, tuple[DeviceInfo, DType, int]] = {}
        for at, dtype in row_dtypes.items():
            real = _summed_in(parameters[at].view, dtype)
            tables[at] = parameters[at].view.device.info, real, chunks.get(real, 0)
            chunks[real] = chunks.get(real, 0) + 1

        self._partials: dict[tuple[DeviceInfo, DType], View] = {}
        for info, real, _ in [*((self._home.info, real, 0) for real in chunks), *kernels, *tables.values()]:
            if (info, real) not in self._partials:
                self._partials[info, real] = allocate_arena(devices[info], [Layout.dense(real, (3, chunks[real]))])[0]
        #: The places in the list of partial sums that each other device fills, to be copied to the home one.
        self._remote_chunks: dict[tuple[DeviceInfo, DType], list[int]] = {}
        self.launches: list[GradientLaunch] = []
        for (info, real, stored), members in kernels.items():
            start, layouts = self._partials[info, real].buffer, [gradients[at].layout for at, _ in members]
            buffers = [
                [NO_BUFFER, *(start.at((row * chunks[real] + first) * real.itemsize) for row in range(3))]
                for _, first in members
            ]
            parts = norm.partial_squares(stored, real).plan([Rows([x], len(x.shape)) for x in layouts], info.schedule)
            self.launches += [GradientLaunch(devices[info], p, [at for at, _ in members], buffers, 0) for p in parts]
            if info is not self._home.info:
                own = self._remote_chunks.setdefault((info, real), [])
                for (_, first), layout in zip(members, layouts):
                    own += range(first, first + count_chunks(layout.size))
        self._row_totals: dict[int, list[View]] = {}
        for at, (info, real, place) in tables.items():
            self._row_totals[at] = _three_rows(self._partials[info, real], place, 1)
            if info is not self._home.info:
                self._remote_chunks.setdefault((info, real), []).append(place)

        self._real = FLOAT64 if FLOAT64 in chunks else FLOAT32
        self._settings = allocate(self._home, Layout.dense(self._real, (3,)))
        self._finish = self._bind_verdict(chunks)
        self._last: weakref.ref[StepResult] | None = None

    def _bind_verdict(self, chunks: Mapping[DType, int]) -> list[Command]:
        """With both dtypes, the float32 sums get a verdict of their own, whose norm the final one includes."""
        home, commands = self._home, []
        earlier: list[Buffer] = []
        for real in sorted(chunks, key=lambda dtype: dtype.itemsize):
            target = self.verdicts[home.info] if real == self._real else allocate(home, _VERDICT)
            definition, row = norm.verdict(real, bool(earlier)), Layout.dense(real, (chunks[real],))
            (part,) = definition.plan([Rows([row] * 3, 1)], home.info.schedule)
            sums = [self._partials[home.info, real].buffer.at(n * row.nbytes) for n in range(3)]
            words = [target.buffer.at(8 * n) for n in range(len(definition.outputs))]
            commands.append(LaunchPlan(home, part).bind(home, [*sums, self._settings.buffer, *earlier, *words]))
            earlier = [target.buffer]
        return commands

    def measure_rows(self, at: int, sums: View) -> None:
        """Put the squares of a row gradient's sums in their place. This comes before `decide`."""
        totals, flat = self._row_totals[at], sums.reshaped(Layout.dense(sums.layout.dtype, (sums.layout.size,)))
        real, chunks = totals[0].layout.dtype, count_chunks(flat.layout.size)
        partials = _three_rows(allocate(flat.device, Layout.dense(real, (3, chunks))), 0, chunks)
        launch(norm.partial_squares(flat.layout.dtype, real), [flat, *partials], settings=(0,))
        launch(joined_squares(real), [*partials, *totals], settings=(0,))

    def decide(self, commands: Sequence[Command], limits: Limits, grad_scale: float) -> StepResult:
        """Run the bound `launches`, and leave the verdict on every device."""
        home, verdict = self._home, self.verdicts[self._home.info]
        last = self._last and self._last()
        if last and last._pending:
            # Someone still holds the last result, whose verdict is about to be overwritten.
            last._pending = (dense_copy(verdict), *last._pending[1:])
        limit = math.inf if limits.max_grad_norm is None else limits.max_grad_norm
        if self._real == FLOAT32 and limit > float(np.finfo(np.float32).max):
            limit = math.inf
        home.write(
            self._settings.buffer, struct.pack(f"3{self._real.char}", limit, 1 / grad_scale, limits.skip_nonfinite)
        )
        for command in commands:
            command()
        for (info, real), places in self._remote_chunks.items():
            joined = download(self._partials[home.info, real])
            joined[:, places] = download(self._partials[info, real])[:, places]
            upload(self._partials[home.info, real], joined)
        if self._join is not None:
            for (info, _), partials in self._partials.items():
                if info is home.info:
                    self._join(partials)
        for command in self._finish:
            command()
        if len(self.verdicts) > 1:
            words = download(verdict).tobytes()
            for other in self.verdicts.values():
                other.device.write(other.buffer, words)
        result = StepResult(pending=(verdict, self._real, grad_scale))
        self._last = weakref.ref(result)
        return result
