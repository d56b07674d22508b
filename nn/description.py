"""Which layers and losses are built in, and the arguments that would make one again."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

#: By name. These are the classes that an archive can hold, and whose `forward` is known.
BUILT_IN: dict[str, type] = {}

Kind = TypeVar("Kind", bound=type)


def built_in(kind: Kind) -> Kind:
    """The class must keep each argument of its constructor as an attribute, but for a layer's bias, dtype and device.

    One that takes a dtype and a device lists its weights in `_weight_shapes`. An argument that a released class gains
    also has its default as an attribute of the class, and is described only where it differs from that.
    """
    parts = [name in inspect.signature(kind).parameters for name in ("device", "dtype")]
    parts.append(sum("_weight_shapes" in vars(owner) for owner in kind.__mro__) > 1)
    if any(parts) != all(parts):
        raise TypeError(f"{kind.__name__}: expected all of the arguments device and dtype and _weight_shapes, or none")
    BUILT_IN[kind.__name__] = kind
    return kind


def is_built_in(item: object) -> bool:
    """A user's subclass is not."""
    return BUILT_IN.get(type(item).__name__) is type(item)


def options_of(item: Any) -> dict[str, Any]:
    """The arguments of a built-in's constructor, without sublayers. It is empty for a user's own class.

    Those that still have the class's own value are left out, so that releases which lack them can read the result.
    """
    options: dict[str, Any] = {}
    for name, argument in inspect.signature(type(item)).parameters.items() if is_built_in(item) else ():
        if name == "device" or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            continue
        if name == "bias":
            options[name] = any("bias" in key for key in item.state_dict())
        elif name == "dtype":
            if arrays := list(item.state_dict().values()):
                options[name] = arrays[0].dtype.name
        elif not hasattr(item, name):
            raise AttributeError(
                f"{type(item).__name__} is built in, so it must keep its argument {name!r} as an attribute"
            )
        elif not _is_as_in_class(item, name):
            options[name] = getattr(item, name)
    return options


def _is_as_in_class(item: object, name: str) -> bool:
    own, shared = getattr(item, name), getattr(type(item), name, ...)
    return type(own) is type(shared) and own == shared
