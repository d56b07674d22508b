"""Where `jit` and `scan` listen: while a thread is recording, its launches are noted instead of run.

Memory is still allocated, but holds no values yet. `transforms/` lies above this code, so it puts its recorder here.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...kernels.dtypes import Array
from ...kernels.layout import Layout
from ..protocol import Buffer, Command, Device
from .view import View, on_allocation


class RecordingError(RuntimeError):
    """A traced function did something that a replay could not repeat."""


class Task(ABC):
    """Work that is not one generated kernel."""

    #: What it does with each of its arrays, as for a kernel's `Definition`.
    access: tuple[int, ...]
    #: Whether it calls Python code that has effects of its own.
    runs_python = False
    #: About how many launches it costs to bind.
    launches = 1

    @abstractmethod
    def commands(self, device: Device, arrays: Sequence[tuple[Buffer, Layout]], values: Sequence[Any]) -> list[Command]:
        """`values` are those that it was recorded with."""


class HostCall(NamedTuple):
    """Python that runs at its place in every replay. It is compared from trace to trace, so it holds no closure."""

    #: Takes the views and the arguments. It gives a function that makes the call and may be used many times.
    prepare: Callable[..., Callable[[], Any]]
    arguments: tuple[Hashable, ...] = ()


class Recorder(ABC):
    @abstractmethod
    def allocated(self, view: View) -> None: ...

    @abstractmethod
    def add(
        self,
        work: Any,
        device: Device,
        views: Sequence[View],
        values: bytes | Sequence[Any] = b"",
        settings: tuple[int, ...] = (),
    ) -> None:
        """Note the launch of a `Definition` with its packed scalars, or a `Task`."""

    @abstractmethod
    def upload(self, target: View, array: Array) -> None:
        """The array's present values are a constant."""

    @abstractmethod
    def defer(self, call: HostCall, reads: Sequence[View], writes: Sequence[View], stand_in: Any = None) -> None:
        """Where the function returns `stand_in`, the caller gets what the call gave.

        If it keeps the stand-in in some other way, that is told the outcome through its method `settle`.
        """

    @abstractmethod
    def check(self, call: HostCall, least: View, most: View) -> None:
        """A call that raises for integers out of range. It is made before anything is changed that could use them."""

    @abstractmethod
    def from_numpy(self) -> None:
        """A value that NumPy may have computed is being used."""

    @abstractmethod
    def depend(self, name: str, read: Callable[[], Any]) -> None:
        """The trace holds only for as long as this gives an equal value."""

    @abstractmethod
    def has_deferred(self, owner: object) -> bool:
        """Whether a call with this among its arguments has been noted."""

    @abstractmethod
    def after_each_call(self, action: Callable[[], object]) -> None: ...

    @abstractmethod
    def interrupt(self, action: str) -> None:
        """Raise, or else run what has been noted and stop recording."""

    @abstractmethod
    def is_unwritten(self, view: View) -> bool:
        """Whether the view is of memory that has been allocated during the recording."""


class _Current(threading.local):
    recorder: Recorder | None = None


current = _Current()
#: The recorders of all threads. While there is none, a launch pays one test for all this.
active: list[Recorder] = []


def _note_allocation(view: View) -> None:
    if current.recorder is not None:
        current.recorder.allocated(view)


@contextmanager
def running(recorder: Recorder) -> Iterator[None]:
    active.append(recorder)
    on_allocation.append(_note_allocation)
    try:
        with switched_to(recorder):
            yield
    finally:
        on_allocation.pop()
        if recorder in active:
            active.remove(recorder)


@contextmanager
def switched_to(recorder: Recorder | None) -> Iterator[None]:
    """Around work that belongs to an outer recording. It runs at once if that has ended, or with None."""
    before, current.recorder = current.recorder, recorder if recorder in active else None
    try:
        yield
    finally:
        current.recorder = before if before in active else None


def paused() -> Any:
    """Around work on host values that gives a constant."""
    return switched_to(None)


def stop(recorder: Recorder) -> None:
    """From here on, work runs at once."""
    active.remove(recorder)
    current.recorder = None


def forbid(action: str) -> None:
    if current.recorder is not None:
        current.recorder.interrupt(action)


def check_written(views: Sequence[View]) -> None:
    """Before work that runs at once while something is being recorded, which may be in another thread."""
    if any(recorder.is_unwritten(view) for recorder in [*active] for view in views):
        raise RecordingError("an array of a function that is being traced was used in another thread")
