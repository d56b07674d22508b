"""The tape: which allocations depend on the arguments, and the steps that lead back to them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ...devices.protocol import Device
from ...devices.runtime import listening, recording
from ...devices.runtime.listening import GradientError
from ...devices.runtime.overlap import overlaps
from ...devices.runtime.view import Storage, View
from ...matrix.matrix import Matrix, wrap
from .snapshots import Snapshots
from .totals import Place, Totals, Variable

#: The kinds of source. A layer's parameters can have gradients even where that of its input is lost.
INPUT, PARAMETER = 1, 2
ANY = INPUT | PARAMETER

#: Takes which inputs need a gradient, the gradient of each result and the kept arrays. Gives one for each input.
Backward = Callable[..., Sequence[Any]]


class Step(NamedTuple):
    backward: Backward
    inputs: Sequence[Place | None]
    results: Sequence[Place | None]
    #: A write replaces the views in this list by copies.
    kept: list[View | None]
    #: Whether it changes a few elements of its only result. It is then given that gradient to change in place.
    updates: bool


class _Thread(threading.local):
    #: Outermost first.
    running: tuple[Tape, ...] = ()
    #: Tapes that must see nothing while a function with a gradient of its own runs, and, if it is a layer,
    #: the parameters that it answers for.
    hidden: tuple[tuple[Tape, set[Storage] | None, str], ...] = ()
    #: While it is a list, refusals wait in it.
    excused: list[Callable[[], None]] | None = None


thread = _Thread()
#: The tapes that are running in any thread.
everywhere: list[Tape] = []


class Tape:
    def __init__(self, device: Device, *, is_lenient: bool = False) -> None:
        """A lenient tape belongs to a layer whose gradient may never be asked for, so it keeps its errors for then."""
        self.device, self.is_lenient = device, is_lenient
        self.steps: list[Step] = []
        #: The first error for each kind of source.
        self.errors: dict[int, GradientError] = {}
        #: Whether a write ends its use, rather than making it copy what it keeps.
        self.is_spent = False
        #: Parameters that it does not follow, and why reading one would give a wrong gradient.
        self.refuses: Callable[[Storage], str | None] | None = None
        #: Whether a layer with a `backward` of its own may read others' parameters, as constants.
        self.trusts_layers = False
        #: The ids of such layers that have run.
        self.opaque: set[int] = set()
        self.thread = threading.get_ident()
        self._variables: dict[Storage, Variable] = {}
        self._arguments: dict[Storage | None, list[View]] = {}
        self._kept: dict[Storage, list[tuple[list[View | None], int]]] = {}
        self._snapshots = Snapshots()
        #: The recording that its steps are part of, if any.
        self._recorder = recording.current.recorder
        self._self = weakref.ref(self)
        listening.tapes.add(id(self))

    def __del__(self, alive: set[int] = listening.tapes) -> None:
        alive.discard(id(self))

    @contextmanager
    def running(self) -> Iterator[None]:
        before, thread.running = thread.running, (*thread.running, self)
        everywhere.append(self)
        try:
            with on_device(self.device, is_lenient=all(tape.is_lenient for tape in thread.running)):
                yield
        finally:
            thread.running = before
            everywhere.remove(self)
            self._arguments, self._snapshots = {}, Snapshots()

    def close(self) -> None:
        """Let go of all memory, even if a traceback still holds the tape."""
        self.steps, self._kept, self._variables = [], {}, {}
        listening.tapes.discard(id(self))

    # Following values

    def follow(self, view: View, source: int) -> Place:
        """Start from a view of a whole allocation or alias."""
        assert view.storage is not None
        if view.storage not in self._variables:
            self._variables[view.storage] = Variable(view.device, view.storage, source)
            if source == INPUT:
                self._arguments.setdefault(_memory_of(view), []).append(view)
        return self._place(self._variables[view.storage], view)

    def follows(self, storage: Storage) -> bool:
        """Under this very name."""
        return storage in self._variables

    def variable_of(self, storage: Storage | None) -> Variable | None:
        while storage is not None:
            if (variable := self._variables.get(storage)) is not None or storage.is_stop:
                return variable
            storage = storage.parent
        return None

    def place_of(self, view: View) -> Place | None:
        if (variable := self.variable_of(view.storage)) is not None:
            return self._place(variable, view)
        if self.refuses and view.storage is not None and (reason := self.refuses(view.storage)):
            self.fail(ANY, reason)
        return None

    def place_for_result(self, view: View, sources: int) -> Place | None:
        variable = self.variable_of(view.storage)
        if variable is None and sources:
            if view.storage is None or view.storage.layout.dtype != view.layout.dtype:
                self.fail(
                    sources,
                    "cannot write a value that is being differentiated into another library's memory; "
                    "make the array with np.zeros_like(m) or tercet.numpy.zeros, write a = a + b for a += b, "
                    "or write tercet.stop_gradient(value) if it is only for the record",
                )
                return None
            variable = self._variables[view.storage.root] = Variable(view.device, view.storage.root, sources)
        if variable is None:
            return None
        variable.sources |= sources
        return self._place(variable, view)

    @staticmethod
    def _place(variable: Variable, view: View) -> Place:
        return Place(variable, view.layout, (view.buffer.address - variable.address) // view.layout.dtype.itemsize)

    def fail(self, sources: int, message: str) -> None:
        if not self.is_lenient:
            raise GradientError(message)
        for source in (INPUT, PARAMETER):
            if source & sources:
                self.errors.setdefault(source, GradientError(message))

    def check_write(self, view: View) -> None:
        """An argument is an alias, so the tape would miss a write to its memory under another name."""
        for argument in self._arguments.get(_memory_of(view), ()):
            if self.variable_of(view.storage) is not self._variables[argument.storage] and overlaps(view, argument):  # type: ignore[index]
                self.fail(ANY, "an argument that is being differentiated was changed under another name; pass a copy")

    # Keeping values for the backward pass

    def keep(self, kept: list[View | None], views: Sequence[View | None]) -> None:
        for view in views:
            if view is not None and (view.storage is None or view.storage.root.is_exposed):
                view = self._snapshots.of_exposed(view)
            if view is not None and view.storage is not None:
                root = view.storage.root
                if root not in self._kept:
                    self._kept[root] = []
                    root.keepers = (*(each for each in root.keepers if each() is not None), self._self)
                self._kept[root].append((kept, len(kept)))
            kept.append(view)

    def keeps_anything(self) -> bool:
        return any(view is not None for step in self.steps for view in step.kept)

    def before_write(self, root: Storage) -> None:
        """Copy what is kept of an allocation. No view is copied twice, so a loop of writes stays linear."""
        entries = [(kept, at) for kept, at in self._kept.pop(root, ()) if kept]
        if entries and self.is_spent:
            self.close()
            self.fail(ANY, "the weights or the values of the forward pass have changed since; run it again first")
        elif entries:
            # A recording that began after this tape would put the copy off, and repeat it in every replay.
            with recording.switched_to(self._recorder):
                copies = Snapshots()
                for kept, at in entries:
                    kept[at] = copies.of(kept[at])  # type: ignore[arg-type]

    # The backward pass

    def backward(self, totals: Totals, *, is_last: bool = False) -> None:
        """If it `is_last`, each step's arrays are freed as soon as it has run."""
        if self._recorder not in recording.active:
            recording.forbid("the backward pass of a forward pass that ran outside the function")
        with on_device(self.device):
            for backward, inputs, results, kept, updates in reversed(self.steps):
                if any(place is not None and totals.has(place) for place in results):
                    needs = [place is not None for place in inputs]
                    given = [
                        place and (wrap(totals.region(place)) if updates else totals.take(place)) for place in results
                    ]
                    if any(needs) or updates:
                        _add_all(
                            totals, inputs, needs, backward(needs, *given, *(view and wrap(view) for view in kept))
                        )
                    del given
                if is_last:
                    kept.clear()


def _memory_of(view: View) -> Storage | None:
    """Views may overlap only if this is the same for them."""
    return None if view.storage is None or view.storage.root.is_exposed else view.storage.root


def _add_all(totals: Totals, inputs: Sequence[Place | None], needs: Sequence[bool], gradients: Sequence[Any]) -> None:
    for place, is_needed, gradient in zip(inputs, needs, gradients, strict=True):
        if place is not None and is_needed and gradient is not None:
            totals.add(place, gradient)


@contextmanager
def on_device(device: Device | None, *, is_lenient: bool = False) -> Iterator[None]:
    state = listening.current
    before, state.device, state.is_lenient = (state.device, state.is_lenient), device, is_lenient
    try:
        yield
    finally:
        state.device, state.is_lenient = before


def alias_of(view: View, *, is_stop: bool = False) -> View:
    """The same memory under a new identity. To be followed, its elements must have no gaps or repeats."""
    storage = Storage()
    storage.layout, storage.address = view.layout, view.buffer.address
    storage.parent, storage.is_stop, storage.is_exposed = view.storage, is_stop, view.storage is None
    return view._replace(storage=storage, writeable=view.writeable and not is_stop)


def alias(view: View, *, is_stop: bool = False) -> Matrix:
    return wrap(alias_of(view, is_stop=is_stop))
