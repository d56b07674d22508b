"""Numbers in the cells of a table, with a decimal point or a decimal comma."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ....kernels.dtypes import Array
from ....matrix.io.names import shown
from ...io.refusal import Refusal
from ..choices import DECIMAL_MARKS
from ..classes import AS_ASCII, MISSING
from .grid import GAP, Grid

#: Indices into `readings` and `DECIMAL_MARKS`.
POINT, COMMA = 0, 1
_CELLS_AT_ONCE = 1 << 18
_LARGEST = float(np.finfo(np.float32).max)
_DIGITS = f"0123456789{GAP}".encode()
_CURRENCIES = "$€£¥₹"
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
_PLAIN, _LETTER = re.compile(r"-?[0-9]+([.,][0-9]+)?"), re.compile("[a-df-z]")
_AS_NAN = {spelling: "nan" for word in MISSING for spelling in (word, word.upper())}
_TWO_POINTS = re.compile(r"\.[0-9]{3}[. ]")


@lru_cache(maxsize=1 << 16)
def readings(cell: str) -> tuple[float, float]:
    """The value with a decimal point, and with a decimal comma. NaN where the cell is no such number."""
    text = cell.strip().lower()
    if not text.isascii() or "'" in text:
        text = text.translate(_PLAINER)
    if text in _TRUTH:
        return _TRUTH[text], _TRUTH[text]
    if _LETTER.search(text):
        return math.nan, math.nan
    text, scale = (text[:-1].rstrip(), 100) if text.endswith("%") else (text, 1)
    values = [math.nan, math.nan]
    for k, (mark, pattern, group) in enumerate(_STYLES):
        if pattern.fullmatch(text) and text.partition("e")[0].strip("+-.,"):
            values[k] = float(text.replace(group, "").replace(" ", "").replace(mark, ".")) / scale
    return values[0], values[1]


def is_number(cell: str) -> bool:
    return _PLAIN.fullmatch(cell) is not None or not all(map(math.isnan, readings(cell)))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def without_currency(text: str) -> str:
    """Amounts in two currencies stay text."""
    signs = [sign for sign in _CURRENCIES if sign in text]
    return text.replace(signs[0], "") if len(signs) == 1 else text


class Mark(NamedTuple):
    """A file's decimal mark."""

    style: int
    #: The place and the text of the cell that showed it.
    evidence: tuple[str, str] | None = None
    #: Whether neither a cell nor the user has told.
    is_assumed: bool = False

    @property
    def name(self) -> str | None:
        return None if self.is_assumed else DECIMAL_MARKS[self.style]


def _marked(grid: Grid, columns: Sequence[int]) -> Iterator[tuple[int, int, str]]:
    for row, text in enumerate(grid.rows):
        if "." in text or "," in text:
            cells = text.split(GAP)
            yield from (
                (row, k, without_currency(cells[k]).strip()) for k in columns if "." in cells[k] or "," in cells[k]
            )


def decimal_mark(grid: Grid, columns: Sequence[int]) -> Mark:
    """One cell that can be read in only one way settles the mark for the whole file."""
    if grid.decimal:
        return Mark(DECIMAL_MARKS.index(grid.decimal))
    # Semicolons come from countries where 1.234 may be over a thousand.
    may_be_comma, unsure = grid.separator == ";" or grid.earlier_decimal == "comma", None
    for row, column, cell in _marked(grid, columns):
        by_point, by_comma = map(math.isnan, readings(cell))
        if by_point != by_comma:
            return Mark(COMMA if by_point else POINT, (grid.place(row, column), cell))
        if unsure is None and not by_point and len(set(readings(cell))) > 1:
            unsure = grid.place(row, column), cell
            if not may_be_comma and not any("," in text or _TWO_POINTS.search(text) for text in grid.rows):
                break
    if grid.earlier_decimal:
        return Mark(DECIMAL_MARKS.index(grid.earlier_decimal))
    if unsure and (may_be_comma or "," in unsure[1]):
        raise Refusal(
            f"{unsure[0]}: got {shown(unsure[1])}, and no cell tells whether that mark is decimal or separates "
            "thousands; say which mark is decimal (--decimal point, or --decimal comma)"
        )
    return Mark(POINT, is_assumed=True)


def not_a_number(place: str, cell: str, mark: Mark, advice: str = "") -> Refusal:
    if abs(readings(cell)[1 - mark.style]) <= _LARGEST and math.isnan(readings(cell)[mark.style]):
        if mark.evidence is None:
            return Refusal(f"{place}: got {shown(cell)}, expected a number with a decimal {DECIMAL_MARKS[mark.style]}")
        comma, point = (mark.evidence, (place, cell))[:: 1 if mark.style == COMMA else -1]
        return Refusal(
            f"{comma[0]} has a decimal comma, {shown(comma[1])}, and {point[0]} has a decimal point, "
            f"{shown(point[1])}; expected one decimal mark in the whole file"
        )
    expected = "finite number that fits float32" if is_number(cell) or is_missing(cell) else "number"
    return Refusal(f"{place}: got {shown(cell) if cell else 'an empty cell'}, expected a {expected}{advice}")


class _Values(dict[str, float]):
    """Python's own parser takes the plain numbers. Any other cell is slow to read, and is remembered."""

    def __init__(self, style: int) -> None:
        self._style, self._other_mark = style, ",."[style]

    def __missing__(self, cell: str) -> float:
        if cell[:1] <= "9" and cell.isascii() and "_" not in cell and self._other_mark not in cell:
            try:
                return float(cell.replace(",", "."))
            except ValueError:
                pass
        self[cell] = value = readings(cell)[self._style]
        return value


def values_in(text: str, style: int) -> Array:
    """Cells that `GAP` joins, as float64. NaN stands for whatever is no number that float32 holds."""
    values = None
    if text.isascii() and "_" not in text and ",."[style] not in text:
        with suppress(ValueError):
            cells = text.replace(",", ".").split(GAP)
            values = np.fromiter(map(float, map(_AS_NAN.get, cells, cells)), np.float64)
    if values is None:
        values = np.fromiter(map(_Values(style).__getitem__, text.split(GAP)), np.float64)
    values[np.abs(values) > _LARGEST] = np.nan
    return values


def _compact(values: Array) -> Array:
    """Bytes where they hold the values. Joined with other chunks they widen again."""
    if values.min() >= 0 and values.max() <= 255 and np.array_equal(narrow := values.astype(np.uint8), values):
        return narrow
    return values.astype(np.float32)


def _plain(rows: list[str], columns: Sequence[int], style: int) -> Array | None:
    """By NumPy's parser, which is far faster, if every cell is a plain number."""
    if style == COMMA:
        # A point now separates thousands, so NumPy must fail on it.
        rows = [row.replace(".", "!").replace(",", ".") for row in rows]
    # Integers parse much faster. Older NumPy would truncate a fraction, so it is not simply tried.
    is_whole = "." not in rows[0] and not "".join(rows).encode().translate(None, _DIGITS)
    try:
        values = np.loadtxt(
            rows, np.int64 if is_whole else np.float64, comments=None, delimiter=GAP, usecols=columns, ndmin=2
        )
    except ValueError:
        return None
    return values if values.min() >= -_LARGEST and values.max() <= _LARGEST else None


def numbers(grid: Grid, columns: Sequence[int], mark: Mark) -> Array:
    """The columns as float32, or as uint8 if that holds them. Every cell must be a number."""
    step, chunks = max(1, _CELLS_AT_ONCE // len(columns)), []
    for start in range(0, len(grid.rows), step):
        rows = grid.rows[start : start + step]
        if (values := _plain(rows, columns, mark.style)) is None:
            cells = [row[column].strip() for row in (text.split(GAP) for text in rows) for column in columns]
            values = values_in(GAP.join(cells), mark.style).reshape(len(rows), len(columns))
            if (bad := np.flatnonzero(np.isnan(values))).size:
                row, k = divmod(int(bad[0]), len(columns))
                raise not_a_number(grid.place(start + row, columns[k]), cells[bad[0]], mark)
        chunks.append(_compact(values))
    return np.concatenate(chunks)
