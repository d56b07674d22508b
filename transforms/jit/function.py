"""`jit`, and the function that it gives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, overload

from ...devices.runtime.checks import check_flag
from ...matrix.io.stored import Watched
from .report import JitReport
from .tracer import Tracer


class Jitted(Watched):
    """What `tercet.jit` makes. Call it as the function itself."""

    _UNWATCHED = ("_tracer", "_function", "_check")

    def __init__(self, function: Callable[..., Any], check: bool) -> None:
        if not callable(function):
            raise TypeError(f"function: got {type(function).__name__}, expected something to call")
        self._function, self._check = function, check_flag(check, "check")
        name = getattr(function, "__name__", type(function).__name__)
        self._tracer = Tracer(function, f"jit({name})", checks=check)
        # A layer's attributes are not for the wrapper.
        update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tracer(args, kwargs)

    def report(self) -> JitReport:
        """What the last call ran, and why the function was traced."""
        return self._tracer.report()

    def _watched_parts(self) -> Iterable[tuple[str, Any]]:
        return [(getattr(self, "__name__", "the function"), self._function)]

    def __get__(self, instance: object, _: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"jit({self._function!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By its name, as a function is pickled; without one, as its function. Nothing that it has built is kept."""
        found: Any = sys.modules.get(self.__module__)
        for part in (name := getattr(self, "__qualname__", "")).split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._function, self._check))


@overload
def jit(function: Callable[..., Any], *, check: bool = False) -> Jitted: ...
@overload
def jit(*, check: bool = False) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, *, check: bool = False) -> Any:
    """Compile a function of arrays. A call gives the bits and effects of the plain one, or raises with nothing changed.

    With `check`, every call traces the function again and compares, which is slow and finds what a replay would miss.
    """
    return partial(Jitted, check=check) if function is None else Jitted(function, check)
