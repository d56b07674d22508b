"""Which layers and losses are built in, and the arguments that would make one again."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

#: By name. These are the classes that an archive can hold, and whose `forward` is known.
BUILT_IN: dict[str, type] = {}

Kind = TypeVar("Kind", bound=type)


def built_in(kind: Kind) -> Kind:
    """The class must keep each argument of its constructor, but `device` and `dtype`, as an attribute of that name.

    One that takes either of those has a parameter called `weight`, and says its shape in `_weight_shape`.
    """
    parts = [name in inspect.signature(kind).parameters for name in ("device", "dtype")] + [
        "_weight_shape" in vars(kind)
    ]
    if any(parts) != all(parts):
        raise TypeError(f"{kind.__name__}: expected all of the arguments device and dtype and a _weight_shape, or none")
    BUILT_IN[kind.__name__] = kind
    return kind


def is_built_in(item: object) -> bool:
    """A user's subclass is not."""
    return BUILT_IN.get(type(item).__name__) is type(item)


def options_of(item: Any) -> dict[str, Any]:
    """The arguments of a built-in's constructor, without sublayers. It is empty for a user's own class."""
    derived: dict[str, Any] = {"bias": lambda: item.bias is not None, "dtype": lambda: item.weight.dtype.name}
    arguments = inspect.signature(type(item)).parameters.values() if is_built_in(item) else ()
    names = [x.name for x in arguments if x.name != "device" and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if lost := [name for name in names if name not in derived and not hasattr(item, name)]:
        raise AttributeError(
            f"{type(item).__name__} is built in, so it must keep its argument {lost[0]!r} as an attribute"
        )
    return {name: derived[name]() if name in derived else getattr(item, name) for name in names}
