"""Errors about a file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(ValueError):
    """What is wrong with a file, from code that does not know the file's name."""


@contextmanager
def naming(label: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise ValueError(f"{label}: {refusal}") from None
