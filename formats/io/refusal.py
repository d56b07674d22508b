"""Errors about a file. What they quote from it is escaped and cut short."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_LISTED = 20
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel, _BRIEF.maxlist, _BRIEF.maxtuple = 200, 2, 8, 8

shown = _BRIEF.repr


class Refusal(ValueError):
    """What is wrong with a file, from code that does not know the file's name."""


@contextmanager
def naming(label: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{label}: {refusal}") from None


def joined(phrases: Iterable[str]) -> str:
    items = list(phrases)
    return (", ".join(items[:_LISTED]) or "none") + (f" and {len(items) - _LISTED:,} more" if items[_LISTED:] else "")


def listed(names: Iterable[object]) -> str:
    return joined(map(shown, names))
