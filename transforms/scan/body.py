"""The body of a loop, traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...devices.protocol import Device
from ...devices.runtime import recording
from ...devices.runtime.memory import dense_copy
from ...devices.runtime.recording import HostCall, RecordingError
from ...devices.runtime.view import View, allocate
from ...kernels.layout import Layout
from ..gradients.steps import suspended
from ..gradients.tape import on_device
from ..programs.graph import Graph, Operand
from ..programs.program import salvage
from ..programs.recorder import Recorder
from ..programs.watch import Watch

#: From the carries and one row of each input to the next carries and the step's outputs.
Function = Callable[[list[View], list[View]], tuple[Sequence[View], Sequence[View]]]


class StoredArray(RecordingError):
    """It may be a table in a cache, which a second trace will find filled."""


class Step(NamedTuple):
    """A graph, and which of its blocks are what. Each operand here is dense, and is its whole block."""

    graph: Graph
    carries: tuple[Operand, ...]
    rows: tuple[Operand, ...]
    #: The memory from outside that it uses.
    closure: tuple[Operand, ...]
    #: For each carry its next value, which is the carry itself if that is changed in place or not at all.
    next_carries: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    #: Carries and parts of the closure whose values before each step are wanted too.
    saved: tuple[Operand, ...] = ()
    #: And results on the way, which the gradient would otherwise compute again.
    residuals: tuple[Operand, ...] = ()

    @property
    def stacked(self) -> tuple[Operand, ...]:
        """All that is stored for each step."""
        return *self.outputs, *self.saved, *self.residuals

    @property
    def written(self) -> set[int]:
        return {operand.block for node in self.graph.nodes for operand in node.written}


class Body:
    def __init__(
        self, function: Function, device: Device, carries: Sequence[Layout], rows: Sequence[Layout], watch: Watch | None
    ) -> None:
        recorder = Recorder("scan", watch)
        recorder.is_loop = True
        with recording.paused():
            places = [allocate(device, layout) for layout in (*carries, *rows)]
        inputs = [recorder.as_input(view, at) for at, view in enumerate(places)]
        given = inputs[: len(carries)]
        try:
            with recording.running(recorder), suspended(), on_device(device):
                results = self._results(function, recorder, given, inputs[len(carries) :])
        except BaseException:
            salvage(recorder)
            raise
        finally:
            for action in recorder.actions:
                action()
        #: The calls that check indices. The last outputs are the least and the greatest index for each.
        self.checks: list[HostCall] = [call for call, _, _ in recorder.checks]
        recorder.checks = []
        kept, is_explained = recorder.kept(results)
        if not is_explained:
            salvage(recorder)
            raise StoredArray("scan: the body stores one of its arrays, of which it has no values yet; return it")
        for name, _ in recorder.written_numpy.values():
            raise RecordingError(f"scan: the body writes into the NumPy array {name}; make that a Matrix or a carry")
        memories = [memory for view in (*inputs, *results) if (memory := recorder.own_memory(view))]
        recorded = recorder.finish(kept, also=memories, joins=False)
        if any(other.info is not device.info for other in recorded.devices):
            raise RecordingError(f"scan: the body works on devices {recorded.devices}, expected only {device}")
        block_of = {members[0]: block for block, (members, _) in enumerate(recorded.contents)}
        operands = tuple(Operand(block_of[memory], 0, memory.layout) for memory in memories)
        fixed, count = recorded.fixed_views(), len(carries)
        own = operands[: len(inputs)], operands[len(inputs) :]
        closure = tuple(Operand(block, 0, view.layout) for block, view in fixed.items())
        self.step = Step(recorded.graph, own[0][:count], own[0][count:], closure, own[1][:count], own[1][count:])
        self.values: list[Any] = recorded.values
        self._places = recorded.places()
        self.closure: list[View] = list(fixed.values())
        #: A view under each name by which it has used memory from outside, since gradients go by those.
        self.names: list[View] = list(recorder.names.values())
        if (parent := recorder.parent) is not None:
            # The recording around this one sees only the closure's bits.
            for view in self.names:
                parent.note_name(view)
            parent.actions += recorder.actions

    def agrees_with(self, other: Body) -> bool:
        is_alike = (self.step[1:], self.values) == (other.step[1:], other.values)
        return is_alike and self.step.graph.is_like(other.step.graph) and self._places.agree_with(other._places)

    @staticmethod
    def _results(function: Function, recorder: Recorder, carries: list[View], rows: list[View]) -> list[View]:
        after, outputs = function(carries, [row._replace(writeable=False) for row in rows])
        limits = [view for _, *pair in recorder.checks for view in pair]
        stays = [
            recorder.own_memory(new) is recorder.own_memory(old)
            and (new.buffer.address, new.layout) == (old[1][1], old[2])
            for old, new in zip(carries, after)
        ]
        next_carries = [old if same else dense_copy(new) for old, new, same in zip(carries, after, stays)]
        return [*next_carries, *map(dense_copy, (*outputs, *limits))]
