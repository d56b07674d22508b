"""Which layers and losses are built in, and the arguments that would make one again."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

#: By name. These are the classes that an archive can hold, and whose `forward` is known.
BUILT_IN: dict[str, type] = {}

Kind = TypeVar("Kind", bound=type)


def built_in(kind: Kind) -> Kind:
    """The class must keep each argument of its constructor, but `device` and `dtype`, as an attribute of that name."""
    BUILT_IN[kind.__name__] = kind
    return kind


def is_built_in(item: object) -> bool:
    """A user's subclass is not."""
    return BUILT_IN.get(type(item).__name__) is type(item)


def options_of(item: Any) -> dict[str, Any]:
    """None for a user's own class, and no sublayers."""
    derived: dict[str, Any] = {"bias": lambda: item.bias is not None, "dtype": lambda: item.weight.dtype.name}
    arguments = inspect.signature(type(item)).parameters.values() if is_built_in(item) else ()
    names = [x.name for x in arguments if x.name != "device" and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return {name: derived[name]() if name in derived else getattr(item, name) for name in names}
