"""What the user has said about a CSV file, in place of the reader's guesses."""

from __future__ import annotations

from dataclasses import dataclass

from ...matrix.io.names import shown

#: The `header` of a file that has none.
NO_HEADER = 0
DECIMAL_MARKS = ("point", "comma")


@dataclass(frozen=True)
class Choices:
    """Columns are given by name, or by number from 1."""

    label: str | int | None = None
    dropped: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    #: The line that has the names, or `NO_HEADER`.
    header: int | None = None
    #: One of `DECIMAL_MARKS`.
    decimal: str | None = None


def check_header(value: object, argument: str) -> int | None:
    if value is None:
        return None
    if (text := str(value).strip().lower()) == "none":
        return NO_HEADER
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text)):
        raise ValueError(f"{argument}: got {shown(value)}, expected the number of a line, from 1, or 'none'")
    return int(text)


def check_decimal(value: object, argument: str) -> str | None:
    if value is not None and not (isinstance(value, str) and value in DECIMAL_MARKS):
        raise ValueError(f"{argument}: got {shown(value)}, expected 'point' or 'comma'")
    return value
