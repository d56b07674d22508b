"""From the bytes of a CSV file to the cells of each line, however a program or a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

from ...io.refusal import Refusal
from ..choices import Choices
from ..samples import unpacked
from .cells import is_number, without_currency
from .grid import GAP
from .header import Earlier, usual_width

#: The most bytes of text, after unpacking.
MAX_TEXT = 1 << 30
MAX_COLUMNS = 1 << 20
MAX_LINES = 1 << 24
# The layout is judged from this many lines.
SAMPLE = 60
_HEAD = 4096
_SEPARATORS = "\t;|,"
BLANK = GAP + " \t\u00a0"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"


def _encoding(head: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head.count(0) * 3 > len(head):
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if re.search(r"[\x00-\x08]", head.decode(encoding, "ignore")):
        got = "a spreadsheet's own format" if head.startswith(_OLD_WORKBOOK) else f"binary data, {head[:12]!r}"
        raise Refusal(f"got {got}; expected CSV text, an .npz archive or an IDX file")
    return encoding


def _read_lines(path: Path) -> list[str]:
    with unpacked(path) as read:
        encoding = _encoding(bytes(read(_HEAD)))
    with unpacked(path) as read:
        # Measured first, so that a small file that unpacks without end takes no memory.
        size = 0
        while piece := read(1 << 20):
            if (size := size + len(piece)) > MAX_TEXT:
                raise Refusal(f"got more than {MAX_TEXT:,} bytes of text, which is the limit; use .npz for such data")
    with unpacked(path) as read:
        data = read(size)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig":
            raise Refusal(f"byte {error.start:,}: the {encoding.upper()} text is damaged or cut short") from None
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
    del data
    if "\r" in text:
        # Python's csv module on Windows easily writes the first of these.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    for character in ("\0", GAP):
        if (at := text.find(character)) >= 0:
            line = text.count("\n", 0, at) + 1
            raise Refusal(f"line {line}: got the character {character!r}, expected text")
    if (count := text.count("\n")) > MAX_LINES:
        raise Refusal(f"got {count:,} lines, expected at most {MAX_LINES:,}")
    lines = text.rstrip("\x1a").split("\n")
    for number, row in enumerate(lines, 1):
        if len(row) >= MAX_COLUMNS and (count := max(map(row.count, _SEPARATORS + " "))) >= MAX_COLUMNS:
            raise Refusal(f"line {number}: got {count + 1:,} columns, expected at most {MAX_COLUMNS:,}")
    return lines


def _rows(lines: list[str], separator: str) -> Iterator[str]:
    """Each line's cells, joined by `GAP`. A line on which a quoted cell goes on is empty."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if '"' not in line:
            yield GAP.join(line.split()) if separator == " " else line.replace(separator, GAP)
            continue
        rest = (text + "\n" for text in chain([line], (text for _, text in numbered), ["\x02"]))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=separator != "\t")
        try:
            row = GAP.join(next(reader))
        except csv.Error:
            row = "\x02\n"
        if row.endswith("\x02\n"):
            raise Refusal(f"line {number}: got a quotation mark that is never closed, expected a second one")
        yield row.replace("\n", " ")
        yield from repeat("", reader.line_num - 1)


def filled_cells(row: str) -> list[str]:
    """Without the empty cells at its end."""
    return row.rstrip(BLANK).split(GAP)


class _Fit(NamedTuple):
    #: The share of cells that are numbers.
    numbers: float = 0.0
    width: int = 0
    #: Whether every row, the header too, has that many cells.
    is_even: bool = False


def _fit(lines: list[str], separator: str) -> _Fit:
    texts: list[str] = []
    with suppress(Refusal):
        for text in islice((row for row in _rows(lines, separator) if row.strip(BLANK)), SAMPLE):
            texts.append(text)
    if not (rows := list(map(filled_cells, texts))) or max(map(len, rows)) < 2:
        return _Fit()
    is_even = len(texts) > 1 and len({text.count(GAP) for text in texts}) == 1
    if (width := usual_width(rows)) < 2:
        return _Fit(0.0, texts[0].count(GAP) + 1, is_even)
    cells = [without_currency(cell) for row in rows if len(row) == width for cell in row[:SAMPLE] if cell.strip()]
    return _Fit((sum(map(is_number, cells)) + 0.5) / len(cells), width, is_even)


def _is_one_column(lines: list[str], choices: Choices, earlier: Earlier) -> bool:
    """Whether it has a model's only feature, in whose cells a comma or a space separates nothing."""
    sample = [line.strip() for line in islice(filter(str.strip, lines), SAMPLE)]
    if earlier.features != 1 or not sample or any(mark in line for line in sample for mark in "\t;|"):
        return False
    if [sample[0].strip('"').casefold()] == [name.casefold() for name in earlier.names]:
        return True
    if any("," in line for line in sample):
        return (choices.decimal or earlier.decimal) == "comma" and all(map(is_number, sample))
    return earlier.separator != " "


def _separator(lines: list[str], header: int | None) -> str:
    """Blanks a line that names the separator, and what is above the header's line."""
    said = re.fullmatch(r'"?sep=([^"\w])"?[,;\t]*', lines[0].strip(" "), re.IGNORECASE)
    above = min(max((header or 1) - 1, bool(said)), len(lines))
    lines[:above] = [""] * above
    if said:
        return said[1]
    fits = {separator: _fit(lines, separator) for separator in _SEPARATORS}
    # Commas are in numbers too, so they and spaces count only when nothing else splits the lines as well.
    best = max(fits, key=lambda separator: fits[separator].numbers / (2 if separator == "," else 1))
    for other, fit in fits.items():
        # In a table of mostly words, the numbers say little.
        if fit.is_even and fit.width >= fits[best].width and not fits[best].is_even:
            return other
    return best if fits[best].numbers or not _fit(lines, " ").numbers else " "


def split(path: Path, choices: Choices, earlier: Earlier, to_predict: bool) -> tuple[list[str], list[str], str | None]:
    """The lines, their cells, and the separator, which a model's only feature has none of."""
    lines = _read_lines(path)
    separator = _separator(lines, choices.header)
    if to_predict and _is_one_column(lines, choices, earlier):
        return lines, list(_rows(lines, "\t")), None
    return lines, list(_rows(lines, separator)), separator
