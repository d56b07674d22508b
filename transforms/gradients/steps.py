"""Running a piece of work as one step on every tape that follows an input of it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...devices.runtime import listening
from ...devices.runtime.view import Storage, View, ViewOwner, unwrap
from ...kernels.dtypes import FLOATS
from .tape import Backward, Step, Tape, everywhere, thread
from .totals import Place

#: The views that a backward pass needs, given which inputs need gradients.
Keep = Callable[[Sequence[bool]], Sequence[Any]]


def _view(item: Any) -> View | None:
    return item if type(item) is View else unwrap(item) if isinstance(item, ViewOwner) else None


def followers(views: Sequence[View | None]) -> list[tuple[Tape, list[Place | None]]]:
    """The running tapes that follow any of the views, each with its places for them."""
    if len(everywhere) > len(thread.running):
        _check_unseen([view for view in views if view is not None])
    found = [(tape, [view and tape.place_of(view) for view in views]) for tape in thread.running]
    return [(tape, places) for tape, places in found if any(places)]


def _check_unseen(views: Sequence[View]) -> None:
    for view in views:
        for tape, allowed, name in thread.hidden:
            if view.storage is None or (variable := tape.variable_of(view.storage)) is None:
                continue
            root = view.storage.root
            if allowed is None or not (root in allowed or (tape.trusts_layers and root.is_trained)):
                tape.fail(variable.sources, f"{name} uses a value that is being differentiated; pass it as an argument")
        # Any thread may read a Parameter.
        for tape in [*everywhere] if view.storage and not view.storage.root.is_trained else ():
            if tape.thread != threading.get_ident() and not tape.is_lenient and tape.variable_of(view.storage):
                raise listening.GradientError("a value that is being differentiated was used in another thread")


def sources_of(places: Sequence[Place | None]) -> int:
    sources = 0
    for place in filter(None, places):
        sources |= place.variable.sources
    return sources


def refuse(views: Sequence[Any], message: str) -> None:
    """Raise if a tape follows any of them."""
    for tape, places in followers(list(map(_view, views))):
        if thread.excused is None:
            tape.fail(sources_of(places), message)
        else:
            thread.excused.append(partial(tape.fail, sources_of(places), message))


def before_writing(view: View) -> None:
    for tape in thread.running:
        tape.check_write(view)
    if view.storage is not None and (keepers := (root := view.storage.root).keepers):
        root.keepers = ()
        for reference in keepers:
            if (keeper := reference()) is not None:
                keeper.before_write(root)


@contextmanager
def hiding(name: str, allowed: set[Storage] | None = None) -> Iterator[None]:
    """Around a user's function that has a gradient of its own. It would miss that of anything else which it reads."""
    running, hidden = thread.running, thread.hidden
    thread.running, thread.hidden = (), (*hidden, *((tape, allowed, name) for tape in running))
    try:
        yield
    finally:
        thread.running, thread.hidden = running, hidden


@contextmanager
def suspended() -> Iterator[None]:
    """Around work for which the caller notes a step, whatever it turns out to read."""
    running, hidden, thread.running, thread.hidden = thread.running, thread.hidden, (), ()
    inside, listening.current.is_inside = listening.current.is_inside, False
    try:
        yield
    finally:
        thread.running, thread.hidden, listening.current.is_inside = running, hidden, inside


def step(
    work: Callable[[], Any],
    inputs: Sequence[Any],
    backward: Backward,
    keep: Keep | Sequence[Any] = (),
    *,
    keeps_results: bool | Callable[[Sequence[bool]], bool] = False,
    writes: Sequence[View] = (),
    updates: bool = False,
) -> Any:
    """Run `work`, which gives its results or else `writes` them. Inputs may be views, Matrix objects or anything else.

    `backward` is called with the needs, a gradient for each result, what is to `keep`, and perhaps the results.
    """
    if not listening.tapes or listening.current.is_inside:
        return work()
    tapes = followers([*map(_view, inputs), *writes]) if everywhere else []
    needs = [any(places[at] for _, places in tapes) for at in range(len(inputs))]
    lists: list[list[View | None]] = [[] for _ in tapes]
    if any(needs) or (tapes and updates):
        views = list(map(_view, keep(needs) if callable(keep) else keep))
        for (tape, _), kept in zip(tapes, lists):
            tape.keep(kept, views)
    for view in writes:
        before_writing(view)
    outcome = listening.unheard(work)
    if tapes:
        results: list[Any] = [*writes] or list(map(_view, outcome if type(outcome) in (list, tuple) else [outcome]))
        note(tapes, lists, len(inputs), results, backward, updates)
        if any(needs) and (keeps_results(needs) if callable(keeps_results) else keeps_results):
            for (tape, _), kept in zip(tapes, lists):
                tape.keep(kept, results)
    return outcome


def note(
    tapes: Sequence[tuple[Tape, list[Place | None]]],
    lists: Sequence[list[View | None]],
    inputs: int,
    results: Sequence[View | None],
    backward: Backward,
    updates: bool = False,
) -> None:
    """Add a step that has run to each tape. The first of each one's places are those of the inputs."""
    for (tape, places), kept in zip(tapes, lists):
        sources = sources_of(places[:inputs])
        own = [
            tape.place_for_result(x, sources) if x is not None and x.layout.dtype in FLOATS else None for x in results
        ]
        if any(own):
            tape.steps.append(Step(backward, places[:inputs], own, kept, updates))
