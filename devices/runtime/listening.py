"""Where gradients listen: the few functions on views that all others are written in, and every way out to the host.

`transforms/gradients/` lies above these functions, so it puts itself here. With no tape alive, each costs one test.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol, TypeVar

from ..protocol import Device
from .view import View

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")


class GradientError(TypeError):
    """A gradient cannot be found."""


class Listener(Protocol):
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a primitive."""

    def before_writing(self, view: View) -> None:
        """Something other than a primitive is about to change the view."""

    def before_leaving(self, view: View, action: str) -> None:
        """The view's values are about to go where no tape can follow them."""

    def number(self, view: View, value: Any) -> Any:
        """What to give for the only element of the view."""


class _Current(threading.local):
    #: Whether a primitive is running. What it calls is its own business.
    is_inside = False
    #: The device of the `grad` call or the layer that is running. Inside one, NumPy's functions always come to Tercet.
    device: Device | None = None
    #: Whether that is a layer which was called plainly, so that NumPy may still do what Tercet cannot.
    is_lenient = False


current = _Current()
#: The ids of the tapes that are alive, in any thread.
tapes: set[int] = set()
listener: Listener = None  # type: ignore[assignment]
#: Every primitive. Each has a gradient rule.
PRIMITIVES: list[Callable[..., Any]] = []


def primitive(function: Function) -> Function:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return listener.call(call, *args, **kwargs) if tapes and not current.is_inside else function(*args, **kwargs)

    PRIMITIVES.append(call)
    return call  # type: ignore[return-value]


def unheard(work: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call something that only looks at values, or that its caller has a rule for."""
    before, current.is_inside = current.is_inside, True
    try:
        return work(*args, **kwargs)
    finally:
        current.is_inside = before


def before_writing(view: View) -> None:
    if tapes and not current.is_inside:
        listener.before_writing(view)


def before_leaving(view: View, action: str) -> None:
    if tapes and not current.is_inside:
        listener.before_leaving(view, action)


def before_using(number: Any, action: str = "computing with the number that .item() gave") -> None:
    """A float from `.item()` may remember the view that it was read from. This also looks into lists and tuples."""
    if isinstance(number, list | tuple):
        for item in number:
            before_using(item, action)
    elif (view := getattr(number, "read_from", None)) is not None:
        before_leaving(view, action)


def before_sharing(view: View, action: str) -> None:
    """Another library gets the memory, and may write to it at any time from now on."""
    before_leaving(view, action)
    if view.writeable and view.storage is not None:
        before_writing(view)
        view.storage.root.is_exposed = True
