"""From the bytes of a CSV file to its header and rows, however a program or a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ....matrix.io.names import shown
from ...io.refusal import Refusal
from ..choices import NO_HEADER, Choices
from ..samples import Report, unpacked
from .cells import is_number
from .grid import GAP, Doubt, Grid
from .header import Earlier, Header, find_header, usual_width

#: The most bytes of text, after unpacking.
MAX_TEXT = 1 << 30
MAX_COLUMNS = 1 << 20
MAX_LINES = 1 << 24
# The layout is judged from this many lines.
_SAMPLE = 60
_HEAD = 4096
_SEPARATORS = "\t;|,"
_BLANK = GAP + " \t\u00a0"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"


class _Record(NamedTuple):
    line: int
    #: Without the empty cells at its end.
    text: str
    #: The number of cells, with the empty ones at the end.
    width: int
    is_quoted: bool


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


def _records(lines: list[str], separator: str) -> Iterator[_Record]:
    """The rows that have a cell, be it empty."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if '"' in line:
            rest = (text + "\n" for text in chain([line], (text for _, text in numbered), ["\x02"]))
            try:
                row = GAP.join(next(csv.reader(rest, delimiter=separator, skipinitialspace=separator != "\t")))
            except csv.Error:
                row = "\x02\n"
            if row.endswith("\x02\n"):
                raise Refusal(f"line {number}: got a quotation mark that is never closed, expected a second one")
            row = row.replace("\n", " ")
        else:
            row = GAP.join(line.split()) if separator == " " else line.replace(separator, GAP)
        if (text := row.rstrip(_BLANK)) or GAP in row or '"' in line:
            yield _Record(number, text, row.count(GAP) + 1, line[0] == '"')


def _fit(lines: list[str], separator: str) -> float:
    """The share of cells that are numbers when the lines are split so."""
    rows: list[list[str]] = []
    try:
        for record in islice((record for record in _records(lines, separator) if record.text), _SAMPLE):
            rows.append(record.text.split(GAP))
    except Refusal:
        if not rows:
            return 0.0
    if not rows or (width := usual_width(rows)) < 2:
        return 0.0
    cells = [cell for row in rows if len(row) == width for cell in row[:_SAMPLE] if cell.strip()]
    return (sum(map(is_number, cells)) + 0.5) / len(cells)


def _separator(lines: list[str], header: int | None) -> str:
    """Blanks a line that names the separator, and what is above the header's line."""
    said = re.fullmatch(r'"?sep=([^"\w])"?[,;\t]*', lines[0].strip(" "), re.IGNORECASE)
    above = min(max((header or 1) - 1, bool(said)), len(lines))
    lines[:above] = [""] * above
    if said:
        return said[1]
    fits = {separator: _fit(lines, separator) for separator in _SEPARATORS}
    # Commas are in numbers too, so they and spaces count only when nothing else splits the lines as well.
    best = max(fits, key=lambda separator: fits[separator] / (2 if separator == "," else 1))
    return best if fits[best] or not _fit(lines, " ") else " "


def _header(records: list[_Record], choices: Choices, earlier: Earlier) -> Header:
    if choices.header == NO_HEADER:
        return Header(None, 0)
    if choices.header is not None:
        if records[0].line != choices.header:
            raise Refusal(f"the header: got line {choices.header}, which is empty, expected the line with the names")
        return Header(0, 1)

    def recurs(row: int, text: str) -> bool:
        return any(text in record.text for record in islice(records, row + 1, None))

    sample = records[:_SAMPLE]
    rows, lines = [record.text.split(GAP) for record in sample], [record.line for record in sample]
    return find_header(rows, lines, choices.label, earlier, recurs)


def _without_comments(records: list[_Record], width: int, is_settled: bool) -> tuple[list[_Record], list[Doubt]]:
    """A line that starts with "# " is a comment, but one that has a row's cells could be a row with such a label."""
    marked = [record for record in records if record.text.startswith("# ") or record.text == "#"]
    if not marked:
        return records, []
    full = [record for record in marked if record.width >= width > record.text.count(GAP) > 0]
    unsure = [] if is_settled or len(marked) == len(records) else [record for record in full if not record.is_quoted]
    skipped = {record.line for record in marked}.difference(record.line for record in full)
    skipped.update(record.line for record in unsure)
    doubts = [
        Doubt(
            f"skipping {len(unsure):,} line(s) that start with '# ', from line {record.line}, though they have the "
            "cells of a row; to read them as rows, give the header's line (--header LINE, or --header none)"
        )
        for record in unsure[:1]
    ]
    return [record for record in records if record.line not in skipped], doubts


def _of_width(records: list[_Record], width: int, separator: str) -> list[str]:
    # A column at the end may be left out all the way down, as the labels of a test file are.
    least = min(width, max(record.width for record in records))
    rows = []
    for line, text, written, _ in records:
        filled = text.count(GAP) + 1
        if filled > width or (written < least and text):
            hint = "; a decimal comma needs quotes or another separator" * (separator == "," and filled > width)
            raise Refusal(f"line {line}: got {filled:,} cell{'s' * (filled > 1)}, expected {width:,}{hint}")
        rows.append(text + GAP * (width - filled))
    return rows


def read_grid(path: Path, choices: Choices, earlier: Earlier, report: Report, *, to_predict: bool = False) -> Grid:
    """With `to_predict`, one column is enough, and a row of empty cells counts unless only such rows follow it."""
    lines = _read_lines(path)
    if choices.header is not None and choices.header > len(lines):
        raise Refusal(f"the header: got line {choices.header}, expected one of the file's {len(lines):,}")
    separator = _separator(lines, choices.header)
    every = list(_records(lines, separator))
    del lines
    records = [record for record in every if record.text]
    sample = [record.text.split(GAP) for record in records[:_SAMPLE]]
    if not sample or (max(map(len, sample)) < 2 and not to_predict):
        got = f"one column, {shown(sample[0][0])} on line {records[0].line}" if sample else "an empty file"
        raise Refusal(f"got {got}; expected features and a label, separated by commas, semicolons, tabs or spaces")
    header, first, doubt = _header(records, choices, earlier)
    if 0 < (top := first if header is None else header) < len(records):
        report(f"{path}: skipping what is above line {records[top].line}: {shown(sample[0][0])}")
    names, width = None, usual_width(sample)
    if header is not None:
        # NumPy's savetxt puts "# " before a header.
        text = records[header].text.removeprefix("#" + (GAP if separator == " " else " "))
        names = [" ".join(name.split()) for name in text.split(GAP)]
        width = len(names)
    elif len({record.width for record in islice(records, first, None)}) == 1:
        # The last cell may be empty in most rows, or in all rows to predict.
        width = records[-1].width if to_predict else max(record.text.count(GAP) for record in records[first:]) + 1
    if to_predict and first < len(records):
        start, end = records[top].line + (header is not None), records[-1].line
        if every[-1].line > end:
            report(f"{path}: skipping the rows after line {end}, which are empty")
        records = [record for record in every if start <= record.line <= end]
    else:
        records = records[first:]
    records, doubts = _without_comments(records, width, (choices.header, earlier.header) != (None, None))
    if not records:
        hint = "; if its only line is a row, say so (--header none)" * (len(sample) == 1 and choices.header is None)
        raise Refusal(f"found no rows of numbers, expected features and a label on each line{hint}")
    rows, numbers = _of_width(records, width, separator), [record.line for record in records]
    doubts = [doubt, *doubts] if doubt else doubts
    return Grid(names, width, rows, numbers, separator, choices.decimal, earlier.decimal, tuple(doubts))
