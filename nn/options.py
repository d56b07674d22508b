"""Notices when the options of a layer or a loss change, since a recorded step has the old ones built in."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from typing import Any

import numpy as np

from ..matrix.matrix import Parameter

_PLAIN = (int, float, str, Enum, np.generic, type(None))


def members(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in nested lists, tuples and dicts, by its dotted name."""
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from members(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


class HasOptions:
    #: Replaced whenever an option is set on any instance, so that a step need not look at every layer.
    #: A change inside a list or a dict is found only at the start of a run.
    _edition = [object()]  # noqa: RUF012

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        is_option = name[0] != "_" and isinstance(value, (*_PLAIN, list, tuple, dict, HasOptions, Parameter))
        if is_option or name in getattr(type(self), "buffers", ()):
            note_change()


def note_change() -> None:
    HasOptions._edition[0] = object()


def edition() -> object:
    return HasOptions._edition[0]


def current_options(item: object) -> tuple[Any, ...]:
    """An object's mode, and the plain values among its public attributes, also inside lists, tuples and dicts."""
    public = {name: value for name, value in vars(item).items() if name[0] != "_"}
    return tuple(member for member in members({"training": True} | public) if isinstance(member[1], _PLAIN))
