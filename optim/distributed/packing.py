"""Moves runs of many tensors' values into and out of one message, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from ...devices.interop.guard import ArrayGuard
from ...devices.protocol import Buffer, Command
from ...devices.runtime.launch import bind_each
from ...devices.runtime.memory import dense_copy
from ...devices.runtime.view import View
from ...kernels.dtypes import FLOAT64, DType
from ...kernels.ir.graph import cast
from ...kernels.ir.trace import Trace
from ...kernels.layout import Layout
from ...kernels.skeletons import basic
from ...kernels.skeletons.map import Map, Operands
from ..step.binding import NO_BUFFER, GradientLaunch
from ..step.parameters import ParameterEntry, as_reals, gradient_view

#: Tensors start at multiples of this many values in a message, so that wide loads and stores are aligned.
ALIGNMENT = 16


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def run_of(view: View, start: int, count: int, dtype: DType | None = None) -> View:
    """Consecutive values of a dense view, or of its memory read as another dtype."""
    dtype = view.layout.dtype if dtype is None else dtype
    return view.reshaped(Layout.dense(dtype, (count,)), start * dtype.itemsize)


def bind_copies(pairs: Sequence[tuple[View, View]]) -> list[Command]:
    """From the second view of each pair into the first. All have one dtype and device."""
    if not pairs:
        return []
    dtype = pairs[0][0].layout.dtype
    return bind_each(basic.copy(dtype, dtype), pairs)


class Run(NamedTuple):
    """The values of one parameter from `start` on, in index order, and their place in a message."""

    position: int
    start: int
    place: View


class Gradients(NamedTuple):
    """A step's gradients, checked, dense and as reals."""

    #: None for a missing one. The list stays the same object for as long as it is the same.
    dtypes: list[DType | None]
    #: Addresses where those are enough, and else buffers.
    places: list[Any]


class GradientChecker:
    """Checks gradients against their parameters, but only their addresses while the layouts stay the same."""

    def __init__(self, parameters: Sequence[ParameterEntry]) -> None:
        self._parameters = parameters
        self._guard = ArrayGuard([parameter.view.device for parameter in parameters])
        self._is_flat = all(parameter.view.device.info.memory != "opaque" for parameter in parameters)
        self._seen: Any = None
        self._dtypes: list[DType | None] = []
        self._needed: list[int] = []

    def __call__(self, gradients: list[Any]) -> Gradients:
        seen = self._guard.check(gradients) if self._is_flat else None
        # A tensor whose storage was freed claims to lie at 0.
        if seen and seen.layouts == self._seen and all(map(seen.addresses.__getitem__, self._needed)):
            return Gradients(self._dtypes, seen.addresses)
        views = [gradient_view(parameter, gradient) for parameter, gradient in zip(self._parameters, gradients)]
        for parameter, view in zip(self._parameters, views):
            if view is not None:
                ParameterEntry.check_gradient(parameter, view)
        reals = [view and as_reals(view) for view in views]
        dtypes = [view and view.layout.dtype for view in reals]
        # NumPy takes None for float64 in a comparison.
        if list(map(str, dtypes)) != list(map(str, self._dtypes)):
            self._dtypes = dtypes
        self._seen = seen.layouts if seen and all(view is None or view.layout.is_dense for view in reals) else None
        self._needed = [at for at, view in enumerate(reals) if view is not None and view.layout.size]
        dense = [view if view is None or view.layout.is_dense else dense_copy(view) for view in reals]
        return Gradients(self._dtypes, [NO_BUFFER if view is None else view.buffer for view in dense])


@cache
def _weighing(target: DType, source: DType) -> Map:
    """Streams: the message and a gradient. Scalars: the reciprocal of the gradient's scale, and the rank's weight."""
    trace, real = Trace(), FLOAT64 if FLOAT64 in (target, source) else target
    message, gradient = trace.stream(target), trace.stream(source)
    message.store(cast(gradient.load(), real) * trace.scalar(real) * trace.scalar(real))
    return Map(trace)


class Packer:
    """Fills a message with this rank's weighted gradients, and with zeros where it has none."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = [run for run in runs if run.place.layout.size]
        self._dtypes: list[DType | None] | None = None
        self._clear: list[Command] = []
        self._launches: list[tuple[GradientLaunch, Callable[[Sequence[float]], bytes]]] = []
        self._sources: list[tuple[int, int]] = []
        self._last: tuple[list[int], Sequence[float]] | None = None
        self._commands: list[Command] = []

    def _plan(self, dtypes: list[DType | None]) -> None:
        self._dtypes, self._clear, self._launches, self._sources, self._last = None, [], [], [], None
        by_dtype: dict[DType | None, list[Run]] = {}
        for run in self._runs:
            by_dtype.setdefault(dtypes[run.position], []).append(run)
        for dtype, runs in by_dtype.items():
            places = [run.place for run in runs]
            device, target = places[0].device, places[0].layout.dtype
            if dtype is None:
                self._clear += bind_each(basic.fill(target.itemsize), [[place] for place in places], [0])
                continue
            weighing = _weighing(target, dtype)
            (part,) = weighing.plan([Operands([x.layout, x.layout._replace(dtype=dtype)]) for x in places])
            numbers = range(len(self._sources), len(self._sources) + len(runs))
            self._launches.append(
                (GradientLaunch(device, part, numbers, [(x.buffer, NO_BUFFER) for x in places], 1), weighing.pack)
            )
            self._sources += [(run.position, run.start * dtype.itemsize) for run in runs]
        self._dtypes = dtypes

    def __call__(self, gradients: Gradients, factors: Sequence[float]) -> None:
        dtypes, places = gradients
        if dtypes is not self._dtypes:
            self._plan(dtypes)
        if isinstance(places[0], Buffer):
            buffers = [places[position].at(offset) for position, offset in self._sources]
            commands = [launch.bind(buffers, pack(factors)) for launch, pack in self._launches]
        else:
            addresses = [places[position] + offset for position, offset in self._sources]
            if self._last != (addresses, factors):
                self._commands = [launch.bind_at(addresses, pack(factors)) for launch, pack in self._launches]
                self._last = addresses, factors
            commands = self._commands
        for command in (*self._clear, *commands):
            command()
