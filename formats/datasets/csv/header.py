"""Which of a file's first rows has the names of the columns, and what is in doubt about that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....matrix.io.names import listed, shown
from ..choices import NO_HEADER
from .cells import is_missing, is_number, readings
from .grid import Doubt

LABEL_NAMES = ("label", "labels", "class", "target", "category", "species", "digit", "outcome")
#: A row that counts further than this is a header beyond doubt.
_LONGEST_COUNT = 16


class Earlier(NamedTuple):
    """What is known from the file that a model was trained on."""

    names: Sequence[str] = ()
    #: As the user chose it then.
    header: int | None = None
    #: The mark holds only for a file with the same separator, which is likely to come from the same program.
    decimal: str | None = None
    separator: str | None = None
    #: The number of features, where it is known.
    features: int | None = None


class Header(NamedTuple):
    #: The index of the row with the names.
    row: int | None
    first_data: int
    doubt: Doubt | None = None


def usual_width(rows: list[list[str]]) -> int:
    # If two widths are equally common, the later one wins, since title lines come first.
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def _is_header_of_numbers(row: list[str], below: list[list[str]]) -> bool:
    """Such as "label,2023,2024", or the ",0,1,2" that pandas writes."""
    for column, cell in enumerate(row):
        if cell.strip().lower() in (*LABEL_NAMES, "y") and not any(cell in other[column:][:1] for other in below):
            return cell.strip() != "y" or all(is_number(other[column]) for other in below if len(other) > column)
    values = [readings(cell)[0] for cell in row if is_number(cell)]
    counts = values in (list(range(len(values))), list(range(1, len(values) + 1)))
    return counts and (len(values) >= 5 or not row[0].strip())


def _guess(rows: list[list[str]]) -> Header:
    width = usual_width(rows)
    usual = [row for row in rows if len(row) == width]
    usual = usual[len(usual) // 2 :]
    numeric = [column for column in range(width) if 2 * sum(is_number(row[column]) for row in usual) > len(usual)]
    textual = set(range(width)).difference(numeric) if numeric else ()
    classes = {(column, row[column]) for row in usual for column in textual if row[column].strip()}

    def is_data(row: list[str]) -> bool:
        # A first row that is bad, or cut short, must not pass for a header or a title.
        if len(row) != width and len(row) > 1 and all(map(is_number, row)):
            return True
        has_a_class = len(row) == width and len(usual) > 1 and any(cell in classes for cell in enumerate(row))
        if has_a_class and not any(cell.strip().lower() in LABEL_NAMES for cell in row):
            return True
        return 2 * sum(is_number(row[column]) for column in numeric if column < len(row)) > len(numeric)

    first = next((k for k, row in enumerate(rows) if is_data(row)), len(rows))
    above = [k for k in range(first) if 2 * sum(bool(cell.strip()) for cell in rows[k]) > width]
    if above and not any(is_number(cell) for row in usual for cell in row):
        # In a table of words any row could pass for the header, and a class may be called "target".
        full = [k for k in above if len(rows[k]) >= width]
        row = ([k for k in full if not rows[k][0].startswith("#")] or full or above)[0]
        return Header(row, row + 1)

    def has_names(row: list[str]) -> bool:
        return not all(is_missing(row[column]) or is_number(row[column]) for column in numeric if column < len(row))

    # A row of data may lack its numbers, and a header has something in their place.
    above = [k for k in above if has_names(rows[k])] or above
    named = [k for k in above if any(cell.strip().lower() in LABEL_NAMES for cell in rows[k])]
    if not named and first < len(rows) and _is_header_of_numbers(rows[first], rows[first + 1 :]):
        return Header(first, first + 1)
    if not above:
        return Header(None, first)
    row = (named or [k for k in above if len(rows[k]) >= width] or above)[-1]
    if first == len(rows) and not named:
        row = above[0]
    return Header(row, row + 1)


def _doubt(rows: list[list[str]], found: Header, line: int, recurs: Callable[[str], bool]) -> Doubt | None:
    """`recurs` tells whether a text is anywhere below the top row."""
    top = found.first_data if found.row is None else found.row
    cells = [cell.strip() for cell in rows[top]]
    below = [[row[k].strip() for row in rows[top + 1 :] if k < len(row)] for k in range(min(len(cells), 1024))]
    start = f"line {line}, {listed(cells, most=6)},"
    if found.row is None:
        for cell, others in zip(cells, below):
            is_lone_word = len(others) > 3 and not (is_number(cell) or is_missing(cell) or recurs(cell))
            # In a column of names or remarks every cell is alone.
            if is_lone_word and (all(map(is_number, others)) or 2 * len(set(others)) <= len(others)):
                return Doubt(
                    f"{start} could be a row or the header, since no other row has {shown(cell)}; "
                    f"say which (--header {line}, or --header none)",
                    is_grave=len(set(cells)) == len(cells),
                )
        return None
    text = f"{start} could be the header or a row; say which (--header {line}, or --header none)"
    if all(map(is_number, cells)):
        is_like_a_row = all(is_number(others[0]) for others in below if others)
        return Doubt(text) if is_like_a_row and len(cells) <= _LONGEST_COUNT else None
    like_data = sum(bool(cell) and (is_missing(cell) or cell in others) for cell, others in zip(cells, below))
    over_numbers = [cell for cell, others in zip(cells, below) if 2 * sum(map(is_number, others)) > len(others)]
    # A first column may be an index with no name.
    has_gaps = "" in cells[1:] or any(cell and is_missing(cell) for cell in cells)
    lacks_names = has_gaps and over_numbers and all(is_missing(cell) or is_number(cell) for cell in over_numbers)
    return Doubt(text, is_grave=True) if 2 * like_data > len(cells) or lacks_names else None


def _folded(names: Sequence[str]) -> set[str]:
    return {" ".join(name.removeprefix("# ").split()).casefold() for name in names}


def find_header(
    rows: list[list[str]], lines: Sequence[int], label: object, earlier: Earlier, recurs: Callable[[int, str], bool]
) -> Header:
    """`label` is the column that the user chose. `recurs(k, text)` tells whether the text is in a row after row k."""
    known = _folded(earlier.names) - {""}
    if words := {name for name in known if not is_number(name)}:
        for k, row in enumerate(rows):
            if 2 * len(words & _folded(row)) > len(words):
                return Header(k, k + 1)
    if earlier.header == NO_HEADER and not any(is_number(cell) for row in rows for cell in row):
        return Header(None, 0)
    found = _guess(rows)
    if (top := found.first_data if found.row is None else found.row) == len(rows):
        return found
    doubt = _doubt(rows, found, lines[top], lambda text: recurs(top, text))
    names_label = isinstance(label, str) and not is_number(label) and _folded([label]) <= _folded(rows[top])
    if (known and known <= _folded(rows[top])) or (doubt and names_label):
        return Header(top, top + 1)
    if doubt and earlier.header is not None:
        return Header(None, top) if earlier.header == NO_HEADER else Header(top, top + 1)
    return found._replace(doubt=doubt)
