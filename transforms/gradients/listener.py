"""What the primitives and the ways out to the host call while a tape is alive."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...devices.runtime.listening import before_using, unheard
from ...devices.runtime.view import View
from . import steps
from .rules import RULES
from .tape import everywhere


class Reading(float):
    """What `.item()` gives of a value that is being differentiated. As an operand it would cut the gradient."""

    read_from: View

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy's functions pass the memory on to a number, and refuse to make an array of it."""
        if any(
            hasattr(item, "__array_namespace__") and not isinstance(item, np.ndarray | np.generic) for item in inputs
        ):
            return NotImplemented
        result = getattr(ufunc, method)(*(float(x) if type(x) is Reading else x for x in inputs), **options)
        if isinstance(result, np.floating) and everywhere:
            return _reading(float(result), self.read_from)
        if isinstance(result, np.ndarray) and result.dtype.kind == "f":
            before_using(self)
        return result


def _reading(value: Any, view: View) -> Any:
    if type(value) is float:
        value = Reading(value)
        value.read_from = view
    return value


def _remembering(name: str) -> Callable[..., Any]:
    return lambda self, *others: _reading(getattr(float, name)(self, *others), self.read_from)


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Reading, _method, _remembering(_method))
for _method in ("__neg__", "__pos__", "__abs__"):
    setattr(Reading, _method, _remembering(_method))


class TapeListener:
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        rule, written = RULES[function]
        if everywhere:
            return rule(partial(function, *args, **kwargs), *args, **kwargs)
        for view in written(*args, **kwargs):
            steps.before_writing(view)
        return unheard(function, *args, **kwargs)

    def before_writing(self, view: View) -> None:
        if everywhere:
            steps.refuse(
                [view], "an array that is being differentiated cannot be changed in this way; do that afterwards"
            )
        steps.before_writing(view)

    def before_leaving(self, view: View, action: str) -> None:
        if everywhere:
            steps.refuse(
                [view],
                f"got a value that is being differentiated, and {action} would lose its gradient; keep to the "
                f"functions of tercet.numpy, or make it a constant with tercet.stop_gradient",
            )

    def number(self, view: View, value: Any) -> Any:
        return _reading(value, view) if everywhere and steps.followers([view]) else value
