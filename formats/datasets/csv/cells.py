"""Numbers in the cells of a table, with a decimal point or a decimal comma."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from ....kernels.dtypes import Array
from ....matrix.io.names import shown
from ...io.refusal import Refusal
from ..classes import AS_ASCII, MISSING

#: Stands between the cells of a row, whatever the file has. A list for each row would take twenty times the memory.
GAP = "\x01"
_CELLS_AT_ONCE = 1 << 18
_LARGEST = float(np.finfo(np.float32).max)
_DIGITS = f"0123456789{GAP}".encode()
_TRUTH = {"true": 1.0, "false": 0.0}
_PLAINER = AS_ASCII | dict.fromkeys(map(ord, "\u00a0\u202f\u2009\u2019'"), ord(" "))
_STYLES = [
    (
        mark,
        re.compile(rf"[+-]?([0-9]*|[1-9][0-9]{{0,2}}([ {group}][0-9]{{3}})+)([{mark}][0-9]*)?(e[+-]?[0-9]+)?"),
        group,
    )
    for mark, group in (".,", ",.")
]
# A point that cannot be one between thousands.
_SURE_POINT = re.compile(r"\.(?![0-9]{3}(?![0-9]))|(?<![0-9])0?\.|[0-9]{4}\.")


@lru_cache(maxsize=1 << 16)
def readings(cell: str) -> tuple[float, float]:
    """The value with a decimal point, and with a decimal comma. NaN where the cell is no such number."""
    text = cell.strip().lower().translate(_PLAINER)
    if text in _TRUTH:
        return _TRUTH[text], _TRUTH[text]
    text, scale = (text[:-1].rstrip(), 100) if text.endswith("%") else (text, 1)
    values = [math.nan, math.nan]
    for k, (mark, pattern, group) in enumerate(_STYLES):
        if pattern.fullmatch(text) and text.partition("e")[0].strip("+-.,"):
            values[k] = float(text.replace(group, "").replace(" ", "").replace(mark, ".")) / scale
    return values[0], values[1]


def is_number(cell: str) -> bool:
    return not all(map(math.isnan, readings(cell)))


def _compact(values: Array) -> Array:
    """Bytes where they hold the values. Joined with other chunks they widen again."""
    if values.min() >= 0 and values.max() <= 255 and np.array_equal(narrow := values.astype(np.uint8), values):
        return narrow
    return values.astype(np.float32)


class _Numbers:
    def __init__(self, rows: Sequence[str], columns: list[int], place: Callable[[int, int], str]) -> None:
        self._rows, self._columns, self._place = rows, columns, place
        self._step = max(1, _CELLS_AT_ONCE // len(columns))
        self._starts = range(0, len(rows), self._step)

    def _at(self, start: int, mask: Array) -> tuple[str, str]:
        """The place and the text of the first marked cell of a chunk."""
        row, k = divmod(int(mask.argmax()), len(self._columns))
        return self._place(start + row, self._columns[k]), self._rows[start + row].split(GAP)[self._columns[k]].strip()

    def _both_readings(self, start: int) -> tuple[Array, Array]:
        rows = (row.split(GAP) for row in self._rows[start : start + self._step])
        pairs = (readings(cells[column]) for cells in rows for column in self._columns)
        values = np.fromiter(chain.from_iterable(pairs), np.float64).reshape(-1, len(self._columns), 2)
        values[np.abs(values) > _LARGEST] = np.nan
        if (bad := np.isnan(values[..., 0]) & np.isnan(values[..., 1])).any():
            place, cell = self._at(start, bad)
            got = shown(cell) if cell else "an empty cell"
            finite = is_number(cell) or cell.lower() in MISSING
            raise Refusal(f"{place}: got {got}, expected a {'finite number that fits float32' if finite else 'number'}")
        return values[..., 0], values[..., 1]

    def plain(self) -> list[Array] | None:
        """By NumPy's parser, which is far faster, if every cell is a number as Python writes them."""
        chunks = []
        for start in self._starts:
            rows = self._rows[start : start + self._step]
            # Integers parse much faster. Older NumPy would truncate a fraction, so it is not simply tried.
            dtype = np.float64 if "".join(rows).encode().translate(None, _DIGITS) else np.int64
            try:
                values = np.loadtxt(rows, dtype, comments=None, delimiter=GAP, usecols=self._columns, ndmin=2)
            except ValueError:
                values = None
            if values is None or not (values.min() >= -_LARGEST and values.max() <= _LARGEST):
                # A bad cell is reported without going over the rows before it again.
                self._both_readings(start)
                return None
            chunks.append(_compact(values))
        return chunks

    def localized(self, separator: str) -> list[Array]:
        """One cell that can be read in only one way settles the decimal mark for the whole file."""
        chunks: tuple[list[Array], list[Array]] = [], []
        against: dict[int, tuple[str, str]] = {}
        unsure = None
        for start in self._starts:
            both = self._both_readings(start)
            for style, values in enumerate(both):
                if style not in against and (bad := np.isnan(values)).any():
                    against[style] = self._at(start, bad)
                if style not in against:
                    chunks[style].append(_compact(values))
            if len(against) == 2:
                raise Refusal(
                    f"{against[0][0]} has a decimal comma, {shown(against[0][1])}, and {against[1][0]} has a decimal "
                    f"point, {shown(against[1][1])}; expected one decimal mark in the whole file"
                )
            if not against and unsure is None and (differs := both[0] != both[1]).any():
                unsure = self._at(start, differs)
        if unsure and not against and (separator == ";" or "," in unsure[1]):
            raise Refusal(
                f"{unsure[0]}: got {shown(unsure[1])}, and no cell tells whether that mark is decimal or separates "
                "thousands; save the file without thousands separators, or with another number of decimals"
            )
        return chunks[0 in against]


def numbers(rows: Sequence[str], columns: list[int], separator: str, place: Callable[[int, int], str]) -> Array:
    """The columns as float32, or as uint8 if that holds them. `place` says where a row's column is in the file."""
    reader = _Numbers(rows, columns, place)
    # Semicolons come from countries where 1.234 may be over a thousand.
    dotted = [row for row in rows if "." in row] if separator == ";" else []
    cells = (row.split(GAP) for row in dotted)
    is_unsure = bool(dotted) and not any(_SURE_POINT.search(row[column]) for row in cells for column in columns)
    return np.concatenate((None if is_unsure else reader.plain()) or reader.localized(separator))
