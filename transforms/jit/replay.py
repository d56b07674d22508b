"""One trace, ready to run again: what it holds for, and how a call's arrays get in and out."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

from ...devices.interop.foreign import is_instance, mark_written
from ...devices.runtime import listening
from ...devices.runtime.overlap import address_space, byte_range
from ...devices.runtime.view import View, new_view
from ..programs.contents import Contents
from ..programs.graph import Role
from ..programs.memories import Memory, Span, clusters
from ..programs.program import Arenas, Program, compile_kernels
from ..programs.recorder import Recorded, Recorder
from ..programs.schedule import schedule_of
from ..programs.watch import Watch
from .outcome import Frame, Outcome

_new = tuple.__new__


class _Ranges:
    """Tells quickly whether a range of bytes meets any of some others."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spaces: dict[Hashable, tuple[list[int], list[int]]] = {}
        for space in {span.space for span in spans}:
            own = sorted(span[1:3] for span in spans if span.space == space)
            self._spaces[space] = [low for low, _ in own], list(accumulate((high for _, high in own), max))

    def meet(self, view: View, low: int, high: int) -> bool:
        """`low` and `high` are the view's extent."""
        if (own := self._spaces.get(address_space(view))) is None:
            return False
        address = view[1][1]
        return (at := bisect_left(own[0], address + high)) > 0 and own[1][at - 1] > address + low


class _Sharing:
    """Which arguments overlap each other or fixed memory, where something is written. The order of work rests on it."""

    def __init__(self, memories: Sequence[Memory], inputs: Sequence[View]) -> None:
        self._inputs = [(memory.position, memory.is_written) for memory in memories if memory.role is Role.ARGUMENT]
        self._fixed = [memory.span for memory in memories if memory.role is Role.FIXED and memory.data is None]
        self._written = _Ranges([span for span in self._fixed if span.is_written])
        self._storages = {x.view.storage.root for x in memories if x.role is Role.FIXED and x.view and x.view.storage}
        self._extents = [(at, *inputs[at].layout.extent) for at, _ in self._inputs]
        self._writes_inputs = any(is_written for _, is_written in self._inputs)
        self._pattern, self._last = self._pattern_of(inputs), self._places(inputs)
        self.matters = bool(self._inputs) and (self._writes_inputs or any(span.is_written for span in self._fixed))

    def _places(self, inputs: Sequence[View]) -> list[tuple[int, int]]:
        return [(hash(address_space(inputs[at])), inputs[at].buffer.address) for at, _ in self._inputs]

    def _pattern_of(self, inputs: Sequence[View]) -> list[list[tuple[int, int]]]:
        spans = [Span(address_space(inputs[at]), *byte_range(inputs[at]), flag) for at, flag in self._inputs]
        spans += self._fixed
        groups = (group for group in clusters(spans) if group[0] < len(self._inputs))
        return [[(at, spans[at].low - spans[group[0]].low) for at in group] for group in groups]

    def is_as_traced(self, inputs: Sequence[View]) -> bool:
        if not (self._pattern or self._writes_inputs):
            for at, low, high in self._extents:
                # Only its own views reach an allocation that no other library has seen.
                storage = inputs[at][4]
                is_apart = storage and not (storage.parent or storage.is_exposed or storage in self._storages)
                if not is_apart and self._written.meet(inputs[at], low, high):
                    return False
            return True
        if (places := self._places(inputs)) != self._last:
            if self._pattern_of(inputs) != self._pattern:
                return False
            self._last = places
        return True


class Replay:
    def __init__(
        self, recorder: Recorder, recorded: Recorded, outcome: Outcome, inputs: Sequence[View], watch: Watch
    ) -> None:
        self.operations, self.devices, self._values = len(recorded.graph.nodes), recorded.devices, recorded.values
        self.schedule = schedule_of(recorded.graph, recorded.limits)
        self._outcome, self._actions, self._dependencies = outcome, recorder.actions, recorder.dependencies
        self._fixed = recorded.fixed_views()
        self._program: Program | None = None
        #: Whether a second trace has given the same.
        self.is_confirmed = False

        memories = [memory for members, _ in recorded.contents for memory in members]
        self._sharing = _Sharing(memories, inputs)
        self._outputs = [(memory.device, memory.layout, memory.layout.nbytes or 1) for memory in outcome.outputs]
        #: For each block that moves: whether it is a result, which array it lies in, and how far from that it starts.
        self._moving: list[tuple[int, bool, int, int]] = []
        for at, (block, ((first, *_), start)) in enumerate(zip(recorded.graph.blocks, recorded.contents)):
            if block.role not in (Role.FIXED, Role.TEMPORARY):
                is_result = block.role is Role.RESULT
                position = outcome.outputs[first] if is_result else first.position
                self._moving.append((at, is_result, position, start - first.address))
        changed = [memory for memory in memories if memory.is_written and memory.view is not None]
        self._written_inputs = [memory.position for memory in changed if memory.role is Role.ARGUMENT]
        self._written = [memory.view for memory in changed if memory.role is Role.FIXED and memory.view]
        outcome.outputs = {}

        # What NumPy has worked out from an array is built in, so the replay holds only while that array is the same.
        contents = [(id(array), Contents(name, array, recorder.constant_bytes)) for name, array in watch.arrays]
        self._contents = [each for key, each in contents if key not in recorder.written_numpy]
        self.written_numpy = list(recorder.written_numpy.values())
        self._written_contents = [each for key, each in contents if key in recorder.written_numpy]
        self._graph, self._places = recorded.graph, recorded.places()
        self._trace = recorded.values, self._moving, self._outputs, outcome.form

    def agrees_with(self, other: Replay) -> bool:
        is_alike = self._trace == other._trace and self._graph.is_like(other._graph)
        return is_alike and self._places.agree_with(other._places)

    def confirm(self) -> None:
        """Another trace agrees. For an array that the program writes to, that shows nothing unless it has changed."""
        self._contents += [contents for contents in self._written_contents if contents.is_current()]
        self.is_confirmed, self._written_contents = True, []

    def objection(self, inputs: Sequence[View]) -> str | None:
        """Why it does not hold for a call with the same key."""
        if self._sharing.matters and not self._sharing.is_as_traced(inputs):
            return "the arrays share memory in another way"
        for name, read, value in self._dependencies:
            if not (now := read()) == value:  # noqa: SIM201
                return f"{name} is {now!r}, and was {value!r}"
        for contents in self._contents:
            if not contents.is_current():
                return f"the NumPy array {contents.name} has other values"
        return None

    def unbind(self) -> None:
        self._program = None

    def bind(self, arenas: Arenas) -> Program:
        compile_kernels(self.schedule, self.devices)
        fixed = {block: view.buffer for block, view in self._fixed.items()}
        buffers = arenas.buffers(self.schedule, self.devices)
        self._program = Program(self.schedule, self.devices, self._values, fixed, buffers)
        return self._program

    @property
    def is_bound(self) -> bool:
        return self._program is not None

    def run(self, arrays: Sequence[Any], containers: Sequence[Any], inputs: Sequence[View]) -> Any:
        program = self._program
        assert program is not None
        outputs, moving = [], {}
        for device, layout, nbytes in self._outputs:
            outputs.append(new_view(device, device.allocate(nbytes), layout))
        for block, is_result, at, offset in self._moving:
            buffer = (outputs if is_result else inputs)[at][1]
            moving[block] = buffer.at(offset) if offset else buffer
        if listening.tapes:
            for view in (*self._written, *(inputs[at] for at in self._written_inputs)):
                listening.before_writing(view)
        if self._written_inputs:
            mark_written([arrays[at] for at in self._written_inputs if is_instance(arrays[at], "torch", "Tensor")])
        program.run(moving)
        for action in self._actions:
            action()
        return self._outcome.apply(_new(Frame, (arrays, containers, inputs, outputs, program.outcomes)))
