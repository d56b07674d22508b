"""From the bytes of a CSV file to its header and rows, however a program or a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ....matrix.io.names import shown
from ...io.refusal import Refusal
from ..samples import Report, unpacked
from .cells import GAP, is_number, readings

#: The most bytes of text, after unpacking.
MAX_TEXT = 1 << 30
MAX_COLUMNS = 1 << 20
MAX_LINES = 1 << 24
LABEL_NAMES = ("label", "labels", "class", "target", "category", "species", "digit", "outcome")
# The layout is judged from this many lines.
_SAMPLE = 60
_HEAD = 4096
_SEPARATORS = "\t;|,"
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY = {b"\xd0\xcf\x11\xe0": "a spreadsheet's own format", b"\x93NUMPY": "an .npy file, which has no labels"}


@dataclass(frozen=True)
class Grid:
    #: The name of each column, where there is a header.
    names: list[str] | None
    width: int
    #: Each has `width` cells, joined by `GAP`.
    rows: list[str]
    #: The line on which each row starts.
    lines: list[int]
    separator: str

    def title(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({shown(self.names[column])})" if self.names and self.names[column] else "")

    def place(self, row: int, column: int) -> str:
        return f"line {self.lines[row]}, {self.title(column)}"

    def cells(self, column: int) -> Iterator[str]:
        if (after := self.width - column) < column:
            return (row.rsplit(GAP, after)[1].strip() for row in self.rows)
        return (row.split(GAP, column + 1)[column].strip() for row in self.rows)


class _Record(NamedTuple):
    line: int
    #: Without the empty cells at its end.
    text: str
    #: The number of cells, with the empty ones at the end.
    width: int


def _encoding(head: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head.count(0) * 3 > len(head):
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if re.search(r"[\x00-\x08]", head.decode(encoding, "ignore")):
        got = next((name for mark, name in _BINARY.items() if head.startswith(mark)), f"binary data, {head[:12]!r}")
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
    """The rows that are not blank."""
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
        if text := row.rstrip(GAP + " \t\u00a0"):
            yield _Record(number, text, row.count(GAP) + 1)


def _usual_width(rows: list[list[str]]) -> int:
    # If two widths are equally common, the later one wins, since title lines come first.
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def _fit(lines: list[str], separator: str) -> float:
    """The share of cells that are numbers when the lines are split so."""
    rows: list[list[str]] = []
    try:
        for record in islice(_records(lines, separator), _SAMPLE):
            rows.append(record.text.split(GAP))
    except Refusal:
        if not rows:
            return 0.0
    if not rows or (width := _usual_width(rows)) < 2:
        return 0.0
    cells = [cell for row in rows if len(row) == width for cell in row[:_SAMPLE] if cell.strip()]
    return (sum(map(is_number, cells)) + 0.5) / len(cells)


def _separator(lines: list[str]) -> str:
    if said := re.fullmatch(r'"?sep=([^"\w])"?[,;\t]*', lines[0].strip(" "), re.IGNORECASE):
        lines[0] = ""
        return said[1]
    fits = {separator: _fit(lines, separator) for separator in _SEPARATORS}
    # Commas are in numbers too, so they and spaces count only when nothing else splits the lines as well.
    best = max(fits, key=lambda separator: fits[separator] / (2 if separator == "," else 1))
    return best if fits[best] or not _fit(lines, " ") else " "


def _is_header_of_numbers(row: list[str], below: list[list[str]]) -> bool:
    """Such as "label,2023,2024", or the ",0,1,2" that pandas writes."""
    for column, cell in enumerate(row):
        if cell.strip().lower() in (*LABEL_NAMES, "y") and not any(cell in other[column:][:1] for other in below):
            return cell.strip() != "y" or all(is_number(other[column]) for other in below if len(other) > column)
    values = [readings(cell)[0] for cell in row if is_number(cell)]
    counts = values in (list(range(len(values))), list(range(1, len(values) + 1)))
    return counts and (len(values) >= 5 or not row[0].strip())


def _find_header(rows: list[list[str]]) -> tuple[int | None, int]:
    """The index of the header, and of the first row of data."""
    width = _usual_width(rows)
    usual = [row for row in rows if len(row) == width]
    usual = usual[len(usual) // 2 :]
    numeric = [column for column in range(width) if 2 * sum(is_number(row[column]) for row in usual) > len(usual)]
    textual = set(range(width)).difference(numeric) if numeric else ()
    classes = {(column, row[column]) for row in usual for column in textual if row[column].strip()}

    def is_data(row: list[str]) -> bool:
        # A first row that is bad, or cut short, must not pass for a header or a title.
        if len(row) != width and len(row) > 1 and all(map(is_number, row)):
            return True
        if len(row) == width and len(usual) > 1 and any(cell in classes for cell in enumerate(row)):
            return not any(cell.strip().lower() in LABEL_NAMES for cell in row)
        return 2 * sum(is_number(row[column]) for column in numeric if column < len(row)) > len(numeric)

    first = next((k for k, row in enumerate(rows) if is_data(row)), len(rows))
    above = [k for k in range(first) if 2 * sum(bool(cell.strip()) for cell in rows[k]) > width]
    named = [k for k in above if any(cell.strip().lower() in LABEL_NAMES for cell in rows[k])]
    if not named and first < len(rows) and _is_header_of_numbers(rows[first], rows[first + 1 :]):
        return first, first + 1
    if not above:
        return None, first
    header = (named or [k for k in above if len(rows[k]) >= width] or above)[-1]
    if first == len(rows) and not named:
        header = above[0]
    return header, header + 1


def _is_comment(row: str) -> bool:
    return row.startswith("# ") or row == "#"


def _of_width(records: list[_Record], width: int, separator: str) -> list[str]:
    # A column at the end may be left out all the way down, as the labels of a test file are.
    least = min(width, max(record.width for record in records))
    rows = []
    for line, text, written in records:
        filled = text.count(GAP) + 1
        if filled > width or written < least:
            hint = "; a decimal comma needs quotes or another separator" * (separator == "," and filled > width)
            raise Refusal(f"line {line}: got {filled:,} cell{'s' * (filled > 1)}, expected {width:,}{hint}")
        rows.append(text + GAP * (width - filled))
    return rows


def read_grid(path: Path, report: Report) -> Grid:
    lines = _read_lines(path)
    separator = _separator(lines)
    records = list(_records(lines, separator))
    del lines
    sample = [record.text.split(GAP) for record in records[:_SAMPLE]]
    if not sample or (width := _usual_width(sample)) < 2:
        got = f"one column, {shown(sample[0][0])} on line {records[0].line}" if sample else "an empty file"
        raise Refusal(f"got {got}; expected features and a label, separated by commas, semicolons, tabs or spaces")
    header, first = _find_header(sample)
    if 0 < (top := first if header is None else header) < len(records):
        report(f"{path}: skipping what is above line {records[top].line}: {shown(sample[0][0])}")
    names = None
    if header is not None:
        # NumPy's savetxt puts "# " before a header.
        text = records[header].text.removeprefix("#" + (GAP if separator == " " else " "))
        names = [" ".join(name.split()) for name in text.split(GAP)]
    records = [record for record in records[first:] if not _is_comment(record.text)]
    if not records:
        raise Refusal("found no rows of numbers, expected features and a label on each line")
    width = len(names) if names else width
    return Grid(names, width, _of_width(records, width, separator), [record.line for record in records], separator)
