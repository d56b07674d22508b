"""Places in Python that hold a value, and the values that count by equality rather than by identity."""

from __future__ import annotations

from collections.abc import Hashable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
_PLAIN = (int, float, complex, str, bytes, range, frozenset, Enum, np.dtype, np.generic, type(None), type(...))


def is_plain(value: object) -> bool:
    """Whether it never changes, and any equal value would do as well."""
    return isinstance(value, _PLAIN) or value is MISSING or type(value) is slice


def plain_key(value: Any) -> tuple[type, Any]:
    """It tells 1 from 1.0 and 0.0 from -0.0, and a NaN is equal to itself."""
    is_spelt = isinstance(value, float | complex | np.generic | slice)
    return type(value), repr(value) if is_spelt else value


def are_alike(a: object, b: object) -> bool:
    return a is b or (is_plain(a) and is_plain(b) and plain_key(a) == plain_key(b))


class Slot(NamedTuple):
    """A place that holds a value: an item of a container, or else an attribute."""

    holder: Any
    key: Any
    is_item: bool
    name: str

    @property
    def identity(self) -> Hashable:
        return id(self.holder), self.key

    def get(self) -> Any:
        try:
            return self.holder[self.key] if self.is_item else getattr(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        if value is not MISSING:
            self.holder.__setitem__(self.key, value) if self.is_item else setattr(self.holder, self.key, value)
        elif self.get() is not MISSING:
            self.holder.__delitem__(self.key) if self.is_item else delattr(self.holder, self.key)
