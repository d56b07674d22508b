"""From the lines of a CSV file to a grid: which are titles, the header, comments and rows of data."""

from __future__ import annotations

from itertools import islice, repeat
from pathlib import Path

from ....matrix.io.names import shown
from ...io.refusal import Refusal
from ..choices import NO_HEADER, Choices
from ..samples import Report
from .cells import is_number
from .delimited import BLANK, SAMPLE, filled_cells, split
from .grid import GAP, Doubt, Grid
from .header import Earlier, Header, find_header, usual_width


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

    sample = filled[:SAMPLE]
    return find_header([filled_cells(rows[k]) for k in sample], [k + 1 for k in sample], choices.label, earlier, recurs)


def _cut_off(rows: list[str], above: list[int], width: int) -> list[int]:
    """The rows above the data, in a file with no header, that have a row's cells and more than a title in them."""
    full = {k: filled_cells(rows[k]) for k in above if rows[k].count(GAP) + 1 >= width and not rows[k].startswith("#")}
    return [k for k, cells in full.items() if len(cells) > 1 or is_number(cells[0])]


def _without_comments(
    lines: list[str], rows: list[str], body: list[int], width: int, is_settled: bool
) -> tuple[list[int], list[Doubt]]:
    """A line that starts with "# " is a comment, but one that has a row's cells could be a row with such a label."""
    marked = [k for k in body if rows[k][:1] == "#" and rows[k].rstrip(BLANK)[:2] in ("# ", "#")]
    if not marked:
        return body, []
    full = [k for k in marked if rows[k].count(GAP) + 1 >= width >= len(filled_cells(rows[k])) > 1]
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
        text = rows[k].rstrip(BLANK)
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
    return gaps.pop() + 1 if to_predict else max(row.rstrip(BLANK).count(GAP) for row in rows) + 1


def read_grid(path: Path, choices: Choices, earlier: Earlier, report: Report, *, to_predict: bool = False) -> Grid:
    """With `to_predict`, one column is enough, and a row of empty cells counts unless only such rows follow it."""
    lines, rows, found = split(path, choices, earlier, to_predict)
    separator = found or earlier.separator or "\t"
    filled = [k for k, row in enumerate(rows) if row.lstrip(BLANK)]
    sample = [filled_cells(rows[k]) for k in filled[:SAMPLE]]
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
        names = [" ".join(name.split()) for name in filled_cells(text)]
        width = len(names)
    if to_predict and body:
        start, end = filled[top] + (header is not None) if names or top else 0, body[-1] + 1
        if any(GAP in row or line == '""' for line, row in zip(lines[end:], rows[end:])):
            report(f"warning: {path}: skipping the rows after line {end}, since all their cells are empty")
        start = filled[0] if width == 1 and not start else start
        # In a single column, an empty cell is a blank line.
        body = [
            k
            for k in range(start, end)
            if GAP in rows[k] or rows[k].strip(BLANK) or (width == 1 and lines[k].strip() in ("", '""'))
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
