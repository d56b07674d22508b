"""From the bytes of a CSV file to its header and rows, however a program or a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

from ....matrix.io.names import shown
from ...io.refusal import Refusal
from ..choices import NO_HEADER, Choices
from ..samples import Report, unpacked
from .cells import is_number, without_currency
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


def _filled(row: str) -> list[str]:
    """Without the empty cells at its end."""
    return row.rstrip(_BLANK).split(GAP)


class _Fit(NamedTuple):
    #: The share of cells that are numbers.
    numbers: float = 0.0
    width: int = 0
    #: Whether every row, the header too, has that many cells.
    is_even: bool = False


def _fit(lines: list[str], separator: str) -> _Fit:
    texts: list[str] = []
    with suppress(Refusal):
        for text in islice((row for row in _rows(lines, separator) if row.strip(_BLANK)), _SAMPLE):
            texts.append(text)
    if not (rows := list(map(_filled, texts))) or max(map(len, rows)) < 2:
        return _Fit()
    is_even = len(texts) > 1 and len({text.count(GAP) for text in texts}) == 1
    if (width := usual_width(rows)) < 2:
        return _Fit(0.0, texts[0].count(GAP) + 1, is_even)
    cells = [without_currency(cell) for row in rows if len(row) == width for cell in row[:_SAMPLE] if cell.strip()]
    return _Fit((sum(map(is_number, cells)) + 0.5) / len(cells), width, is_even)


def _is_one_column(lines: list[str], choices: Choices, earlier: Earlier) -> bool:
    """Whether it has a model's only feature, in whose cells a comma or a space separates nothing."""
    sample = [line.strip() for line in islice(filter(str.strip, lines), _SAMPLE)]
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


def _header(rows: list[str], filled: list[int], choices: Choices, earlier: Earlier) -> Header:
    """`filled` indexes the rows that are not blank, and the result indexes `filled`."""
    if choices.header == NO_HEADER:
        return Header(None, 0)
    if choices.header is not None:
        if filled[0] + 1 != choices.header:
            raise Refusal(f"the header: got line {choices.header}, which is empty, expected the line with the names")
        return Header(0, 1)

    def recurs(top: int, text: str) -> bool:
        return any(text in row for row in islice(rows, filled[top] + 1, None))

    sample = filled[:_SAMPLE]
    return find_header([_filled(rows[k]) for k in sample], [k + 1 for k in sample], choices.label, earlier, recurs)


def _cut_off(rows: list[str], above: list[int], width: int) -> list[int]:
    """The rows above the data, in a file with no header, that have a row's cells and more than a title in them."""
    full = {k: _filled(rows[k]) for k in above if rows[k].count(GAP) + 1 >= width and not rows[k].startswith("#")}
    return [k for k, cells in full.items() if len(cells) > 1 or is_number(cells[0])]


def _without_comments(
    lines: list[str], rows: list[str], body: list[int], width: int, is_settled: bool
) -> tuple[list[int], list[Doubt]]:
    """A line that starts with "# " is a comment, but one that has a row's cells could be a row with such a label."""
    marked = [k for k in body if rows[k][:1] == "#" and rows[k].rstrip(_BLANK)[:2] in ("# ", "#")]
    if not marked:
        return body, []
    full = [k for k in marked if rows[k].count(GAP) + 1 >= width >= len(_filled(rows[k])) > 1]
    unsure = [] if is_settled or len(marked) == len(body) else [k for k in full if lines[k][0] != '"']
    skipped = set(marked).difference(full).union(unsure)
    doubts = [
        Doubt(
            f"skipping {len(unsure):,} line(s) that start with '# ', from line {k + 1}, though they have the cells "
            "of a row; to read them as rows, give the header's line (--header LINE, or --header none)"
        )
        for k in unsure[:1]
    ]
    return [k for k in body if k not in skipped], doubts


def _of_width(rows: list[str], numbers: list[int], width: int, separator: str) -> list[str]:
    gaps = list(map(str.count, rows, repeat(GAP)))
    # A column at the end may be left out all the way down, as the labels of a test file are.
    least = min(width - 1, max(gaps))
    for k in [k for k, count in enumerate(gaps) if count != width - 1]:
        text = rows[k].rstrip(_BLANK)
        filled = text.count(GAP) + 1
        if filled > width or (gaps[k] < least and text):
            hint = "; a decimal comma needs quotes or another separator" * (separator == "," and filled > width)
            if separator != "," and set(gaps) == {width}:
                hint = "; the header may lack a name for the first column, as R leaves it out above row names"
            raise Refusal(f"line {numbers[k]}: got {filled:,} cell{'s' * (filled > 1)}, expected {width:,}{hint}")
        rows[k] = text + GAP * (width - filled)
    return rows


def _width_without_header(rows: list[str], usual: int, to_predict: bool) -> int:
    """The last cell may be empty in most rows, or in all rows to predict."""
    if len(gaps := set(map(str.count, rows, repeat(GAP)))) != 1 or gaps == {usual - 1}:
        return usual
    return gaps.pop() + 1 if to_predict else max(row.rstrip(_BLANK).count(GAP) for row in rows) + 1


def read_grid(path: Path, choices: Choices, earlier: Earlier, report: Report, *, to_predict: bool = False) -> Grid:
    """With `to_predict`, one column is enough, and a row of empty cells counts unless only such rows follow it."""
    lines = _read_lines(path)
    separator = _separator(lines, choices.header)
    if to_predict and _is_one_column(lines, choices, earlier):
        separator, earlier = "\t", earlier._replace(separator="\t")
    rows = list(_rows(lines, separator))
    filled = [k for k, row in enumerate(rows) if row.lstrip(_BLANK)]
    sample = [_filled(rows[k]) for k in filled[:_SAMPLE]]
    if not sample and choices.header:
        raise Refusal(
            f"the header: got line {choices.header}, and nothing from there on, expected the line with the names"
        )
    if not sample or (max(map(len, sample)) < 2 and not to_predict):
        got = f"one column, {shown(sample[0][0])} on line {filled[0] + 1}" if sample else "an empty file"
        raise Refusal(f"got {got}; expected features and a label, separated by commas, semicolons, tabs or spaces")
    header, first, doubt = _header(rows, filled, choices, earlier)
    if header is None and (cut := _cut_off(rows, filled[:first], usual_width(sample))):
        if earlier.header == NO_HEADER:
            first = filled.index(cut[0])
        else:
            text = f"line {cut[0] + 1} could be a title or a row with gaps; if it is a row, say so (--header none)"
            doubt = Doubt(text, is_grave=True)
    if 0 < (top := first if header is None else header) < len(filled):
        report(f"{path}: skipping what is above line {filled[top] + 1}: {shown(sample[0][0])}")
    names, body = None, filled[first:]
    if header is None:
        width = _width_without_header([rows[k] for k in body], usual_width(sample), to_predict)
    else:
        # NumPy's savetxt puts "# " before a header.
        text = rows[filled[header]].removeprefix("#" + (GAP if separator == " " else " "))
        names = [" ".join(name.split()) for name in _filled(text)]
        width = len(names)
    if to_predict and body:
        start, end = filled[top] + (header is not None), body[-1] + 1
        if any(GAP in row or line == '""' for line, row in zip(lines[end:], rows[end:])):
            report(f"warning: {path}: skipping the rows after line {end}, since all their cells are empty")
        # In a single column, an empty cell is a blank line.
        body = [
            k
            for k in range(start, end)
            if GAP in rows[k] or rows[k].strip(_BLANK) or (width == 1 and lines[k].strip() in ("", '""'))
        ]
    body, doubts = _without_comments(lines, rows, body, width, (choices.header, earlier.header) != (None, None))
    del lines
    if not body:
        hint = "; if its only line is a row, say so (--header none)" * (len(sample) == 1 and choices.header is None)
        raise Refusal(
            f"found no rows of numbers, expected features{' and a label' * (not to_predict)} on each line{hint}"
        )
    numbers, doubts = [k + 1 for k in body], [doubt, *doubts] if doubt else doubts
    rows = _of_width([rows[k] for k in body], numbers, width, separator)
    usual_mark = earlier.decimal if earlier.separator == separator else None
    return Grid(names, width, rows, numbers, separator, choices.decimal, usual_mark, tuple(doubts))
