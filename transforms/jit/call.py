"""One call of a jitted function that has to run its Python: plainly, or under a recorder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...devices.interop.foreign import NUMPY_TYPES
from ...devices.protocol import Device
from ...devices.runtime import listening, recording
from ...devices.runtime.recording import RecordingError
from ...devices.runtime.view import View
from ...kernels.dtypes import SUPPORTED, Array
from ...matrix.matrix import Matrix, wrap
from .. import trees
from ..gradients.tape import on_device
from ..programs.memories import Memory
from ..programs.program import run_once, salvage
from ..programs.recorder import Recorder
from ..programs.slots import Slot, are_alike, is_plain
from ..programs.watch import Watch
from .arguments import Arguments, Twins
from .guards import guarding
from .outcome import Frame, Given, Outcome, views_in
from .replay import Replay


class Call:
    def __init__(
        self,
        function: Callable[..., Any],
        tree: Sequence[Any],
        arguments: Arguments,
        inputs: Sequence[View],
        slots: Sequence[Slot],
        device: Device,
    ) -> None:
        """The tree has the positional arguments, the named ones, and the values of the slots."""
        self._function, self._tree, self._slots, self.device = function, tree, slots, device
        self.arguments, self.inputs = arguments, inputs

    def named_leaves(self) -> Iterator[tuple[str, Any]]:
        args, kwargs, state = self._tree
        for name, item in (("args", args), *kwargs.items(), *zip((slot.name for slot in self._slots), state)):
            yield from trees.named_leaves(item, name)

    def counter(self, state: Sequence[Any]) -> str | None:
        """The name of a slot in which the function has left another plain value, so that the next call differs."""
        pairs = zip(self._slots, self._tree[2], state)
        return next((slot.name for slot, old, new in pairs if is_plain(new) and not are_alike(old, new)), None)

    def given(self, arrays: Sequence[Matrix], is_traced: bool) -> tuple[list[Any], Given]:
        twins = Twins(self.arguments, arrays, is_traced)
        parts = [twins.of(part, at < 2) if part else part for at, part in enumerate(self._tree)]
        return parts, Given.of(arrays, twins.containers)

    def invoke(self, twins: Sequence[Any]) -> Any:
        """The function finds the twins of the slots' values in them, and leaves its own in the twins' place."""
        args, kwargs, state = twins
        before = [*self._tree[2]]
        try:
            for slot, value in zip(self._slots, state):
                slot.set(value)
            with on_device(self.device) if listening.current.device is None else nullcontext():
                return trees.mapped(self._as_result, self._function(*args, **kwargs))
        finally:
            state[:] = [slot.get() for slot in self._slots]
            for slot, value in zip(self._slots, before):
                slot.set(value)

    def _as_result(self, item: Any) -> Any:
        if isinstance(item, float) and recording.current.recorder is not None:
            recording.current.recorder.from_numpy()
        is_numpy = (type(item) in NUMPY_TYPES or isinstance(item, np.generic)) and item.dtype in SUPPORTED
        return Matrix(item, device=self.device) if is_numpy else item

    def deliver(self, result: Any, given: Given, stand_ins: Mapping[int, Any], outcomes: Mapping[int, Any]) -> Any:
        """Where the arrays in the result have their values."""
        if not stand_ins and all(given.containers[at] is self.arguments.containers[at] for at in given.changed()):
            return result
        return Outcome(result, given, stand_ins, lambda _: False).apply(
            Frame(self.arguments.arrays, self.arguments.containers, self.inputs, (), outcomes)
        )

    def plainly(self) -> Any:
        arrays = [x if type(x) is Matrix else wrap(view) for x, view in zip(self.arguments.arrays, self.inputs)]
        twins, given = self.given(arrays, False)
        return self.deliver(self.invoke(twins), given, {}, {})


class Trace:
    """The function has run under a recorder. Either `replay` is set, or `finish` completes the call."""

    def __init__(
        self, call: Call, name: str, watch: Watch, may_stop: bool, guarded: Sequence[tuple[str, Array]] = ()
    ) -> None:
        """If it `may_stop`, something that cannot be recorded makes the rest of the function run plainly."""
        self._call, self._watch, self._recorder = call, watch, (recorder := Recorder(name, watch))
        #: What rules out replays for good, and what has ruled out one of this trace.
        self.obstacle: str | None = None
        self.effect: str | None = None
        self.changes: list[tuple[Slot, Any]] = []
        self.replay: Replay | None = None
        self._outcomes: Mapping[int, Any] | None = None
        self._views = [recorder.as_input(view, at) for at, view in enumerate(call.inputs)]
        twins, self._given = call.given(list(map(wrap, self._views)), True)
        self._interiors = interiors = watch.interiors()
        recorder.on_interrupt = self._stop if may_stop else None
        try:
            with recording.running(recorder), guarding(guarded, watch.slots if guarded else ()):
                self._result = call.invoke(twins)
                recorder.make_checks()
                changed = interiors.changed() if self._outcomes is None else []
                if both := [name for name, _ in recorder.written_numpy.values() if name in changed]:
                    raise RecordingError(f"{name} cannot replay writes to {both[0]} by both NumPy and Tercet")
        except BaseException as error:
            self.abandon()
            # NumPy puts an error of its own in front of one that an assignment meets.
            if type(error) is ValueError and isinstance(error.__cause__, RecordingError):
                raise error.__cause__ from None
            raise
        finally:
            recorder.on_interrupt = None
            for action in recorder.actions:
                action()
        if self._outcomes is not None:
            return
        self.changes = watch.changes()
        self.obstacle = next((f"it draws random numbers from {generator}" for generator in interiors.drawn()), None)
        self.effect = next((f"it changes {name}" for name in (*watch.reshaped(), *changed)), None)
        self.counter = call.counter(twins[2])
        self._look_at_arrays()

    def _look_at_arrays(self) -> None:
        recorder, given = self._recorder, self._given
        values = [slot.get() for slot, _ in self.changes]
        #: The changed slots that hold something which the function has computed.
        self.computed = [x for (x, _), new in zip(self.changes, values) if any(map(recorder.own_memory, views_in(new)))]
        self._kept, is_explained = recorder.kept(views_in([self._result, given.containers, values]))
        self._recorded = recorder.finish(self._kept)
        outcome = Outcome(
            self._result, given, recorder.stand_ins, lambda x: id(x) in self._watch.known, recorder.own_memory
        )
        if outcome.obstacle is not None:
            self.effect = (
                self.effect or f"it gives a {outcome.obstacle.__name__}, and not lists, tuples and dicts of arrays"
            )
        elif not is_explained:
            self.effect = self.effect or "it stores one of its arrays where no later call could"
        if not (self.effect or self.obstacle or self.changes):
            self.replay = Replay(recorder, self._recorded, outcome, self._call.inputs, self._watch)

    def _run(self, kept: Mapping[Memory, View], recorded: Any, optimizes: bool) -> None:
        inputs = {memory: view for view in self._views if (memory := self._recorder.own_memory(view))}
        self._outcomes = run_once(recorded, {**kept, **inputs}, optimizes)
        for at, stand_in in self._recorder.stand_ins.items():
            stand_in.settle(self._outcomes[at])

    def _stop(self, action: str) -> None:
        recorder = self._recorder
        recorder.make_checks()
        recording.stop(recorder)
        self.obstacle = f"it cannot replay {action}"
        kept, _ = recorder.kept(())
        listening.unheard(self._run, kept, recorder.finish(kept), False)

    def abandon(self) -> None:
        """Nothing has run, so the function's changes in Python are taken back."""
        if self._outcomes is None:
            self._watch.undo()
            self._interiors.undo()
            salvage(self._recorder)

    def finish(self) -> Any:
        if self._outcomes is None:
            try:
                self._run(self._kept, self._recorded, not (self.effect or self.obstacle))
            except BaseException:
                self._watch.undo()
                raise
        return self._call.deliver(self._result, self._given, self._recorder.stand_ins, self._outcomes or {})
