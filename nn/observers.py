"""A subclass of a built-in may read values to the host, for a log, as long as that loses no gradient.

That is so if the built-in `forward` gets the very inputs, and its output is returned as it is. Until the subclass's
`forward` ends and this is known, the tape's refusals wait.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from ..devices.runtime.view import unwrap
from ..matrix.matrix import Matrix
from ..transforms import trees
from ..transforms.gradients import tape


class _Thread(threading.local):
    #: The built-in passes that the running subclass has made: the layer, its inputs, its output and the tapes' lengths.
    passes: list[Any] | None = None


_thread = _Thread()


def _lengths() -> list[int]:
    return [len(each.steps) for each in tape.thread.running]


def _was_written(tree: Any, since: list[int]) -> bool:
    storages = [unwrap(x).storage for x in trees.leaves(tree) if isinstance(x, Matrix)]
    return any(
        place is not None and place.variable in map(each.variable_of, storages)
        for each, start in zip(tape.thread.running, since)
        for step in each.steps[start:]
        for place in step.results
    )


def noted(layer: object, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
    """Run a built-in `forward`."""
    if (passes := _thread.passes) is None:
        return run()
    excused, _thread.passes, tape.thread.excused = tape.thread.excused, None, None
    try:
        output = run()
    finally:
        _thread.passes, tape.thread.excused = passes, excused
    passes.append((layer, args, output, _lengths()))
    return output


def free_to_look(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a subclass's `forward`."""

    def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        before, start = (_thread.passes, tape.thread.excused), _lengths()
        _thread.passes, tape.thread.excused = passes, refusals = list[Any](), list[Callable[[], None]]()
        try:
            output = forward(self, *args, **kwargs)
        finally:
            _thread.passes, tape.thread.excused = before
        if refusals and not any(
            layer is self
            and result is output
            and [*map(id, given)] == [*map(id, args)]
            and not (_was_written(args, start) or _was_written(output, end))
            for layer, given, result, end in passes
        ):
            for refuse in refusals:
                refuse()
        return output

    return call
