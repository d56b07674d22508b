"""The cells of a table, as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....matrix.io.names import listed, shown
from ...io.refusal import Refusal
from ..classes import is_whole

#: Stands between the cells of a row, whatever the file has. A list for each row would take twenty times the memory.
GAP = "\x01"
_CELLS_AT_ONCE = 1 << 18


class Doubt(NamedTuple):
    """A reading that could be wrong, with the flag that settles it."""

    text: str
    #: Whether the other reading is at least as likely.
    is_grave: bool = False


@dataclass(frozen=True)
class Grid:
    #: The name of each column, where there is a header.
    names: list[str] | None
    width: int
    #: Each has `width` cells, joined by `GAP`.
    rows: list[str]
    #: The line on which each row starts.
    lines: Sequence[int]
    separator: str = ","
    #: The decimal mark that the user chose; and the one in training, which holds if no cell shows another.
    decimal: str | None = None
    earlier_decimal: str | None = None
    doubts: tuple[Doubt, ...] = ()
    #: What `lines` counts.
    unit: str = "line"

    def name(self, column: int) -> str:
        return self.names[column] if self.names else ""

    def title(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({shown(name)})" if (name := self.name(column)) else "")

    def place(self, row: int, column: int) -> str:
        return f"{self.unit} {self.lines[row]}, {self.title(column)}"

    def cells(self, column: int) -> Iterator[str]:
        if (after := self.width - column) < column:
            return (row.rsplit(GAP, after)[1].strip() for row in self.rows)
        return (row.split(GAP, column + 1)[column].strip() for row in self.rows)

    def texts(self, columns: Sequence[int]) -> list[str]:
        """The cells of each column, joined by `GAP`. Each row is split once, however many columns are wanted."""
        if len(columns) <= 2:
            return [GAP.join(self.cells(column)) for column in columns]
        pieces: list[list[str]] = [[] for _ in columns]
        step = max(16, _CELLS_AT_ONCE // self.width)
        for start in range(0, len(self.rows), step):
            cells = GAP.join(self.rows[start : start + step]).split(GAP)
            for piece, column in zip(pieces, columns):
                piece.append(GAP.join(map(str.strip, cells[column :: self.width])))
        return [GAP.join(piece) for piece in pieces]

    def named(self, wanted: Sequence[str]) -> list[list[int]]:
        """For each name, the columns that have it, or else those that have it in another case."""
        exact: dict[str, list[int]] = {}
        folded: dict[str, list[int]] = {}
        for column, name in enumerate(self.names or []):
            exact.setdefault(name, []).append(column)
            folded.setdefault(name.casefold(), []).append(column)
        return [exact.get(name) or folded.get(name.casefold(), []) for name in wanted]

    def chosen(self, choices: Sequence[str | int], argument: str) -> list[int]:
        """Columns by name, or by number: 1 is the first, and -1 the last."""
        result = []
        for choice, found in zip(choices, self.named([" ".join(str(choice).split()) for choice in choices])):
            if found and isinstance(choice, str):
                if len(found) > 1:
                    raise Refusal(f"got {len(found)} columns named {shown(choice)}, expected one; give its number")
                result.append(found[0])
            elif is_whole(str(choice)) and 1 <= abs(number := int(choice)) <= self.width:
                result.append(number - 1 if number > 0 else self.width + number)
            else:
                either = f"one of {listed(self.names)}, or " if self.names else ""
                hint = "" if self.names else "; if the file has a header, give its line (--header)"
                raise Refusal(
                    f"{argument}: got {shown(choice)}, expected {either}a number from 1 to {self.width}{hint}"
                )
        return result
