"""The things that a layer holds, wherever they are nested."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def members(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in nested lists, tuples and dicts, by its dotted name."""
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from members(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value
