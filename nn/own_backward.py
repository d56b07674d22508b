"""A layer or a loss with a `backward` of the user's, as one step on a tape."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from ..devices.runtime.listening import unheard
from ..devices.runtime.view import Storage, View, unwrap
from ..kernels.dtypes import FLOATS
from ..matrix.matrix import Matrix, Parameter
from ..matrix.namespace.making import zeros_like
from ..transforms import trees
from ..transforms.gradients.custom import checked, copied
from ..transforms.gradients.steps import followers, hiding, note
from ..transforms.gradients.tape import ANY, on_device, thread


def _view(item: Any) -> View | None:
    return unwrap(item) if isinstance(item, Matrix) else None


class _Watch:
    """Notices whether anything writes to a parameter's `.grad`."""

    def __init__(self, parameter: Parameter, is_repeat: bool) -> None:
        if not isinstance(parameter.grad, Matrix):
            parameter.grad = zeros_like(parameter)
        #: A `backward` may add to `.grad`, so that of an earlier call must find it as this one did.
        self._values = parameter.grad.copy() if is_repeat else None
        self._before, storage = parameter.grad, unwrap(parameter.grad).storage
        self._is_written = storage is None or storage.root.is_exposed
        if storage is not None:
            storage.root.keepers = (*(each for each in storage.root.keepers if each()), weakref.ref(self))

    def before_write(self, _: Storage) -> None:
        self._is_written = True

    def gradient(self, parameter: Parameter) -> Any:
        """None where `backward` has passed the parameter over, and so left the gradient of an earlier pass."""
        g = parameter.grad
        g = None if g is self._before and not self._is_written else g.copy() if isinstance(g, Matrix) else g
        if self._values is not None:
            parameter.grad = self._values
        return g


@contextmanager
def _thawed(parameters: Sequence[Parameter]) -> Iterator[None]:
    """The user's `backward` expects each parameter to have a `.grad`."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad = True
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad = False


#: A list or a dict, and its items at some time.
Contents = tuple[Any, dict[Any, Any]]


def _contents(parts: Sequence[object]) -> list[Contents]:
    """Every place where a pass may keep things: attributes, and the containers and plain records among them."""
    found: dict[int, Contents] = {}
    pending: list[Any] = list(map(vars, parts))
    while pending:
        item = pending.pop()
        item = (
            getattr(item, "__dict__", None) if isinstance(item, SimpleNamespace) or is_dataclass(type(item)) else item
        )
        if isinstance(item, list | dict) and id(item) not in found:
            found[id(item)] = item, (items := _items(item))
            pending += items.values()
        elif isinstance(item, tuple):
            pending += item
    return list(found.values())


def _items(holder: Any) -> dict[Any, Any]:
    return dict(holder if isinstance(holder, dict) else enumerate(holder))


@contextmanager
def _as_it_was(states: Sequence[Contents]) -> Iterator[None]:
    """A later call has replaced what this one kept. A list of another length is a stack or a log, and is left alone."""
    changes = [
        (holder, key, old, latest[key])
        for holder, items in states
        if isinstance(holder, dict) or len(holder) == len(items)
        for latest in [dict.fromkeys(items) | _items(holder)]
        for key, old in items.items()
        if latest[key] is not old
    ]
    for holder, key, old, _ in changes:
        holder[key] = old
    try:
        yield
    finally:
        for holder, key, old, new in changes:
            if _items(holder).get(key) is old:
                holder[key] = new


def as_one_step(
    forward: Callable[..., Any],
    backward: Callable[[Any], Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parts: Sequence[object],
    parameters: Sequence[Parameter],
    differentiated: int | None,
) -> Any:
    """`parts` are the layer and all inside it. `backward` gives the gradients of so many leading arguments."""
    name, given = type(parts[0]).__name__, args[:differentiated]
    inputs = list(map(_view, trees.leaves(given)))
    tapes = followers([*inputs, *map(unwrap, parameters)])
    # The user's code may write to what it is given, and give back what it keeps.
    own = [unheard(x.copy) if any(at[n] for _, at in tapes) else x for n, x in enumerate(trees.leaves(given))]
    allowed = {storage for storage in (unwrap(x).storage for x in parameters) if storage}
    label = f"{name}, which has a backward of its own,"
    with hiding(label, allowed), on_device(None):
        output = forward(*trees.refilled(given, own), *args[len(given) :], **kwargs)
        if not tapes:
            return output
        like = next(view for view in [*inputs, *map(unwrap, parameters)] if view and view.layout.dtype in FLOATS)
        output = trees.mapped(lambda item: copied(item, like), output)

    call = vars(parts[0])["_taped_calls"] = vars(parts[0]).get("_taped_calls", 0) + 1
    states, is_repeat = _contents(parts), any(id(parts[0]) in tape.opaque for tape, _ in tapes)
    arrays = [(state, key) for _, state in states for key, x in state.items() if type(x) is Matrix]
    results = list(map(_view, trees.leaves(output)))
    shapes = [view and view._replace(buffer=None) for view in (*inputs, *results)]  # type: ignore[arg-type]
    forms, outer = trees.mapped(lambda _: None, (given, output)), {id(tape) for tape, _ in tapes}

    def step(needs: Sequence[bool], *found: Matrix | None) -> Sequence[Any]:
        for tape in thread.running:
            if id(tape) in outer:
                tape.fail(ANY, f"{label} has no second derivative; leave its backward out, and Tercet derives it")
        incoming = [
            g.copy() if g is not None else view and Matrix.zeros(view.layout.shape, view.layout.dtype, view.device)
            for g, view in zip(found, shapes[len(needs) - len(parameters) :])
        ]
        earlier = [] if vars(parts[0])["_taped_calls"] == call else states
        for (state, key), kept in zip(arrays, found[len(incoming) :]):
            state[key] = state[key] if unwrap(state[key]) is _view(kept) else kept
        with hiding(label, allowed), on_device(None), _as_it_was(earlier), _thawed(parameters):
            watches = [_Watch(parameter, is_repeat) for parameter in parameters]
            returned = backward(trees.refilled(forms[1], incoming))
            to_parameters = [watch.gradient(parameter) for watch, parameter in zip(watches, parameters)]
        if not any(needs[: -len(parameters) or None]):
            return [None] * (len(needs) - len(parameters)) + to_parameters
        pairs = trees.matching((returned,) if len(forms[0]) == 1 else returned, forms[0], f"{name}.backward's result")
        to_inputs = [
            checked(g, view, own) if is_needed and view else None
            for (own, g), view, is_needed in zip(pairs, shapes, needs)
        ]
        return to_inputs + to_parameters

    lists: list[list[View | None]] = [[] for _ in tapes]
    for (tape, _), kept in zip(tapes, lists):
        tape.opaque.add(id(parts[0]))
        tape.keep(kept, [unwrap(state[key]) for state, key in arrays])
    note(tapes, lists, len(inputs) + len(parameters), results, step)
    return output
