"""Decides for each call whether to replay, to trace, or to call the function plainly."""

from __future__ import annotations

import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any

from ...devices.protocol import Device
from ...devices.registry import host_device
from ...devices.runtime import listening, recording
from ...devices.runtime.recording import RecordingError
from ...devices.runtime.view import View
from ...kernels.ir.graph import is_tracing
from ..gradients import tape
from ..programs.program import Arenas
from ..programs.watch import Watch
from .arguments import Arguments, view_for
from .call import Call, Trace
from .express import Express
from .guards import ArrayRead
from .replay import Replay
from .report import JitReport, descriptions, difference, report_of
from .scope import Key, Scope

MOST_SCOPES = 16
#: So many traces in a row that cannot be used again end the tracing. A few are needed for state that is made lazily.
_MOST_FAILURES = 3
#: So many traces for other reasons than new shapes earn a warning, if they are more than a quarter of the calls.
MANY_TRACES = 32
_LARGE_ARENA = 1 << 22
_NOTHING: list[Any] = []
_form_of = itemgetter(0, 2, 3)


def _taken_apart(args: Sequence[Any], kwargs: dict[str, Any], watched: Collection[int] = ()) -> Arguments:
    arguments = Arguments(watched)
    arguments.add(args)
    if kwargs:
        arguments.add_part("named", kwargs, True)
    return arguments


class Tracer:
    def __init__(self, function: Callable[..., Any], name: str, *, checks: bool, is_lenient: bool = False) -> None:
        """A lenient one goes on plainly where another raises for something that cannot be recorded."""
        self._function, self._name, self._checks, self._is_lenient = function, name, checks, is_lenient
        self._scopes: dict[tuple[Any, ...], Scope] = {}
        # One call runs at a time, so all replays share their temporaries' memory.
        self._arenas, self._lock = Arenas(), threading.Lock()
        self._thread: int | None = None
        self._calls = self._avoidable_traces = 0
        self._has_warned = False
        self._reasons: deque[str] = deque(maxlen=MANY_TRACES)
        self._described: dict[str, tuple[bool, str]] | None = None
        self._last: Replay | None = None
        self._express: Express | None = None

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        own = tape.thread
        if is_tracing():
            return self._function(*args, **kwargs)
        # Inside another transform the function's operations are that one's business.
        if own.running or own.hidden or recording.current.recorder or self._thread == threading.get_ident():
            arguments, tree = _taken_apart(args, kwargs), (args, kwargs, list[Any]())
            device = arguments.device() or listening.current.device or self._device_of_closure(arguments)
            inputs = [view_for(array, device) for array in arguments.arrays]
            return Call(self._function, tree, arguments, inputs, (), device).plainly()
        with self._lock:
            try:
                self._thread = threading.get_ident()
                if (express := self._express) and not kwargs and (found := express.inputs_of(args)):
                    self._calls += 1
                    return express.replay.run(found[0], (), found[1])
                self._express = None
                return self._call(args, kwargs)
            finally:
                self._thread = None

    def _roots(self, arguments: Arguments) -> list[tuple[str, object]]:
        return [(self._name, self._function), *((type(item).__name__, item) for item in arguments.objects)]

    def _device_of_closure(self, arguments: Arguments) -> Device:
        return Watch(self._roots(arguments)).device or host_device()

    def _scope_for(self, arguments: Arguments) -> Scope:
        identities = arguments.identities if arguments.objects else ()
        scope = self._scopes.pop(identities, None) or Scope(self._roots(arguments))
        self._scopes[identities] = scope
        if len(self._scopes) > MOST_SCOPES:
            del self._scopes[next(iter(self._scopes))]
        if scope.obstacle is None and not scope.watch.is_current():
            scope.catch_up()
        return scope

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = _taken_apart(args, kwargs)
        scope = self._scope_for(arguments)
        if arguments.containers or scope.moving:
            arguments.watched = known = scope.watch.known
            if not known.isdisjoint(map(id, arguments.containers)):
                arguments = _taken_apart(args, kwargs, known)
        slots, before, state = scope.moving, _NOTHING, _NOTHING
        if slots:
            slots, objects, before = [*slots], len(arguments.objects), [slot.get() for slot in slots]
            arguments.add_part("state", state := before.copy(), False)
            if len(arguments.objects) > objects:
                scope.keep_still()
                return self._call(args, kwargs)
        device = arguments.device() or scope.watch.device or listening.current.device or host_device()
        inputs = [view_for(array, device) for array in arguments.arrays]
        key = tuple(arguments.tokens), tuple(map(_form_of, inputs))
        self._calls += 1

        replay = objection = None
        for each in scope.replays.get(key, ()):
            if (objection := each.objection(inputs)) is None:
                replay = each
                break
        if replay is not None and replay.is_confirmed:
            result, warning, scope.failures = self._run(replay, arguments, inputs), None, 0
            if not slots:
                self._express = None if kwargs else Express.after(args, arguments, inputs, scope.watch, replay)
                return result
        else:
            slots = [*slots]
            call = Call(self._function, (args, kwargs, state or []), arguments, inputs, slots, device)
            if scope.obstacle is not None:
                return call.plainly()
            result, warning = self._trace(scope, call, key, replay, objection)
        for slot, old, new in zip(slots, before, state):
            if new is not old:
                slot.set(new)
        if warning and not self._has_warned:
            self._has_warned = True
            warnings.warn(warning, RuntimeWarning, stacklevel=_users_level())
        return result

    def _run(self, replay: Replay, arguments: Arguments, inputs: Sequence[View]) -> Any:
        if not replay.is_bound:
            if not self._arenas.suffice(replay.schedule, replay.devices):
                self._unbind()
                # The trace's temporaries, or a smaller arena, would otherwise stay in the pool beside the new one.
                for at, nbytes in replay.schedule.arenas:
                    if nbytes >= _LARGE_ARENA:
                        replay.devices[at].release_memory()
            replay.bind(self._arenas)
        self._last = replay
        return replay.run(arguments.arrays, arguments.containers, inputs)

    def _unbind(self) -> None:
        for scope in self._scopes.values():
            for replays in scope.replays.values():
                for replay in replays:
                    replay.unbind()
        self._last = None

    def _trace(
        self, scope: Scope, call: Call, key: Key, earlier: Replay | None, objection: str | None
    ) -> tuple[Any, str | None]:
        """The call's result, and a warning. `earlier` is a replay for this very call that has yet to be confirmed."""
        self._note_reason(scope, call, earlier, objection)
        if call.device.info.memory != "host" and self._arenas.nbytes >= _LARGE_ARENA:
            # There a trace takes real memory, about as much as the plain call, so it must not come on top.
            self._unbind()
            self._arenas = Arenas()
            call.device.release_memory()
        trace = Trace(call, self._name, scope.watch, self._is_lenient)
        replay, obstacle, effect = trace.replay, trace.obstacle, trace.effect
        if replay is None:
            result = trace.finish()
            if obstacle is None:
                name = trace.changes[0][0].name if trace.changes else ""
                can_move = scope.follow(trace.changes, effect or f"it has changed {name}", trace.computed)
                effect = effect or (None if can_move else f"it changes {name}")
        else:
            effect = trace.counter and f"it changes {trace.counter}"
            del trace
            if earlier is None and replay.written_numpy and (obstacle := self._reader_of_numpy(scope, call, replay)):
                replay = None
            elif earlier is None:
                self._confirm_by_kin(scope, call, key, replay)
                scope.add(key, replay)
            elif replay.agrees_with(earlier):
                replay = earlier
                if not self._checks:
                    replay.confirm()
            else:
                obstacle = _HIDDEN
            result = call.plainly() if replay is None else self._run(replay, call.arguments, call.inputs)
        scope.failures = scope.failures + 1 if effect else 0
        is_wasteful = self._avoidable_traces >= max(MANY_TRACES, self._calls / 4)
        waste = f"it has been traced {self._avoidable_traces} times, last because {self._reasons[-1]}"
        obstacle = obstacle or (effect if scope.failures >= _MOST_FAILURES else None)
        obstacle = obstacle or (waste if is_wasteful and self._is_lenient else None)
        if obstacle is not None:
            self._unbind()
            scope.give_up(obstacle)
            self._reasons.append(f"it runs plainly from now on: {obstacle}")
            self._arenas = Arenas()
            return result, f"{self._name} runs plainly, and so more slowly, from now on: {obstacle}"
        advice = "pass what keeps changing as an array or a NumPy scalar"
        return result, f"{self._name} gains nothing: {waste}; {advice}" if is_wasteful else None

    def _compare(self, scope: Scope, call: Call, replay: Replay) -> None:
        """With another trace of the same call, in which the NumPy arrays that it changes are under guard."""
        second = Trace(call, self._name, scope.watch, False, replay.written_numpy)
        second.abandon()
        if second.replay is None or not second.replay.agrees_with(replay):
            scope.give_up(_HIDDEN)
            raise RecordingError(f"{self._name} cannot be replayed: {_HIDDEN}")

    def _reader_of_numpy(self, scope: Scope, call: Call, replay: Replay) -> str | None:
        try:
            self._compare(scope, call, replay)
        except ArrayRead as read:
            return f"NumPy or Python reads {read}, which it also changes (keep that array as a Matrix)"
        return None

    def _confirm_by_kin(self, scope: Scope, call: Call, key: Key, replay: Replay) -> None:
        """One comparison serves for all shapes. If the second call has new ones, it is traced twice."""
        kin = scope.kin(key)
        if self._checks or self._is_lenient or replay.written_numpy or not kin:
            return
        if not any(other.is_confirmed for other in kin):
            self._compare(scope, call, replay)
        for each in (*kin, replay):
            if not each.written_numpy:
                each.confirm()

    def _note_reason(self, scope: Scope, call: Call, earlier: Replay | None, objection: str | None) -> None:
        before, self._described = self._described, descriptions(call.named_leaves())
        is_for_shapes, change = difference(before, self._described) if before is not None else (True, None)
        if earlier is not None:
            self._reasons.append("its trace is compared with the one before")
        elif objection or (not scope.replays and not (change and scope.is_new)):
            self._reasons.append(objection or scope.reason)
            self._avoidable_traces += 1
        else:
            self._reasons.append(change or "the arguments are nested in another way")
            self._avoidable_traces += not is_for_shapes
        scope.is_new = False

    def report(self) -> JitReport:
        return report_of(tuple(self._reasons), self._last, self._arenas.nbytes)

    def clear(self) -> None:
        """Free all replays and their memory."""
        self._scopes, self._arenas, self._last, self._express = {}, Arenas(), None, None


_HIDDEN = "two traces of the same call differ, as they do if it reads a clock, a counter or NumPy's random numbers"


def _users_level() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == "tercet":
        frame, level = frame.f_back, level + 1
    return level
