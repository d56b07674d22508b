"""Notices when the options of a layer or a loss change, since a recorded step has the old ones built in."""

from __future__ import annotations

from typing import Any

import numpy as np

_PLAIN = (int, float, str, np.generic, type(None))


def _is_option(name: str, value: object) -> bool:
    parts = value if isinstance(value, tuple | list) else (value,)
    return name[0] != "_" and all(isinstance(part, _PLAIN) for part in parts)


class HasOptions:
    #: Replaced whenever an option is set on any instance, so that a step need not look at every layer.
    _edition = [object()]  # noqa: RUF012

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if _is_option(name, value):
            HasOptions._edition[0] = object()


def edition() -> object:
    return HasOptions._edition[0]


def current_options(item: object) -> tuple[Any, ...]:
    """An object's mode, and its public attributes that are plain values."""
    return tuple(
        (name, tuple(value) if isinstance(value, list) else value)
        for name, value in ({"training": True} | vars(item)).items()
        if _is_option(name, value)
    )
