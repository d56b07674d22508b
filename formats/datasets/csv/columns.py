"""One column of a table: what its training rows hold, and its cells as numbers or as levels."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from ....kernels.dtypes import Array
from ....matrix.io.names import shown
from ..classes import name_of
from ..samples import Report
from .cells import COMMA, POINT, Mark, is_missing, is_number, not_a_number, values_in, without_currency
from .grid import GAP, Grid
from .roles import MAX_LABEL

MAX_LEVELS = 1000
#: A column holds numbers if it has this many different ones for each different word.
_NUMBERS_A_WORD = 5
_DIGIT = re.compile(r"\d")


def level_of(cell: str) -> str:
    """One spelling for each level, and "" for a missing one."""
    return "" if is_missing(cell) else name_of(" ".join(cell.split()))


class Column:
    """It keeps its cells as one text, and `rows` is always a mask."""

    def __init__(self, grid: Grid, index: int, text: str) -> None:
        self._grid, self._index, self._text = grid, index, text
        self._has_marks = "," in text or "." in text
        self._values: dict[int, Array] = {}

    @property
    def title(self) -> str:
        return self._grid.title(self._index)

    def cells(self) -> list[str]:
        return self._text.split(GAP)

    def values(self, style: int | None = None) -> Array:
        """NaN where there is no number. Until the file's decimal mark is settled, the column's own is used."""
        if style is None or not self._has_marks:
            style = COMMA if "," in self._text else POINT
        if style not in self._values:
            self._values = {style: values_in(without_currency(self._text), style)}
        return self._values[style]

    def _others(self, rows: Array) -> set[str]:
        """The different cells among these rows that are not missing."""
        return (
            {cell for cell in set(compress(self.cells(), rows.tolist())) if not is_missing(cell)}
            if rows.any()
            else set()
        )

    def is_empty(self, rows: Array) -> bool:
        return all(map(is_missing, compress(self.cells(), rows.tolist())))

    def holds_numbers(self, rows: Array) -> bool:
        is_read = ~np.isnan(values := self.values())
        if is_read[rows].all():
            return True
        others = self._others(rows & ~is_read)
        with_other_mark = sum(is_number(without_currency(cell)) for cell in others if "." in cell or "," in cell)
        numbers = len(np.unique(values[rows & is_read])) + with_other_mark
        return numbers >= max(1, _NUMBERS_A_WORD * (len(others) - with_other_mark))

    def numbers(self, mark: Mark, is_lenient: bool, owner: object, report: Report) -> Array:
        """A word counts as missing. A cell with a digit, such as "12 kg", holds a value that would then be lost."""
        is_unread = np.isnan(values := self.values(mark.style))
        if words := self._others(is_unread):
            cells = self.cells()
            found = [row for row in np.flatnonzero(is_unread).tolist() if cells[row] in words]
            for row in found:
                if _DIGIT.search(cells[row]) and (not is_lenient or is_number(cells[row])):
                    advice = (
                        "; mend it, or train with such cells as missing (--number-columns), the column as a category "
                        "(--category-columns) or without it (--drop-columns)"
                    )
                    raise not_a_number(self._grid.place(row, self._index), cells[row], mark, advice)
            self._remark(found, cells, "no number", owner, report)
        return values

    def levels(self, rows: Array, least: int) -> tuple[list[str], int, int]:
        """The commonest that occur `least` times, sorted; the rows whose cell occurs so often; those not missing."""
        counts: Counter[str] = Counter()
        spellings = Counter(compress(self.cells(), rows.tolist()))
        # Free text has as many spellings as rows, and the rarest of so many make no level.
        commonest = dict(spellings.most_common(10 * MAX_LEVELS))
        for cell, count in commonest.items():
            counts[level_of(cell)] += count
        filled = spellings.total() - counts.pop("", 0)
        usable = [level for level, count in counts.items() if count >= least and len(level) <= MAX_LABEL]
        recurring = sum(counts[level] for level in usable)
        recurring += sum(count for cell, count in spellings.items() if count >= least and cell not in commonest)
        return sorted(sorted(usable, key=lambda level: (-counts[level], level))[:MAX_LEVELS]), recurring, filled

    def codes(self, levels: Sequence[str], owner: object, report: Report | None) -> Array:
        """The index of each cell's level, or else of the only one that differs in case alone, or NaN."""
        cells, index = self.cells(), {level: k for k, level in enumerate(levels)}
        variants = Counter(level.casefold() for level in levels)
        folded = {level.casefold(): k for level, k in index.items() if variants[level.casefold()] == 1}
        level_by_cell = {cell: level_of(cell) for cell in set(cells)}
        code_by_cell = {cell: index.get(own, folded.get(own.casefold(), np.nan)) for cell, own in level_by_cell.items()}
        if report and (
            unknown := {cell for cell, code in code_by_cell.items() if math.isnan(code) and level_by_cell[cell]}
        ):
            found = [row for row, cell in enumerate(cells) if cell in unknown]
            self._remark(found, cells, "a category that is unseen, or too rare, in training", owner, report)
        return np.fromiter(map(code_by_cell.__getitem__, cells), np.float32, len(cells))

    def _remark(self, rows: list[int], cells: list[str], what: str, owner: object, report: Report) -> None:
        more = f", as do {len(rows) - 1:,} more in that column" if len(rows) > 1 else ""
        place = self._grid.place(rows[0], self._index)
        report(f"warning: {owner}: {place}: {shown(cells[rows[0]])} is {what}, and counts as missing{more}")


def columns_of(grid: Grid, wanted: Sequence[int]) -> dict[int, Column]:
    return {k: Column(grid, k, text) for k, text in zip(wanted, grid.texts(wanted))}
