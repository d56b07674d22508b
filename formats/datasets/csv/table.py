"""Data sets in CSV files: which column is the label, and which are features."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ....matrix.io.names import listed, shown
from ...io.refusal import Refusal, naming
from ..classes import MISSING, is_whole, name_of
from ..samples import FEWEST_PIXELS, Report, Samples
from .cells import GAP, is_number, numbers
from .delimited import LABEL_NAMES, Grid, read_grid

MAX_LABEL = 200
_IDENTIFIER = re.compile(r"(?i:id|index|idx|row|no\.?|nr\.?|#|unnamed: 0|.*[_ .-]id|(image|sample|row)id)|.*[a-z]I[dD]")
_PIXEL = re.compile(r"(pixels?|pix|px)[-_ .]?\d+([-_x]\d+)?|\d+x\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"[a-z_]*\d+", re.IGNORECASE)
_SUMMARY = ("total", "totals", "grand total", "sum", "average", "mean")
_ASK = "name the label column (--label-column, or label_column=)"


@dataclass(frozen=True)
class _Columns:
    label: int
    features: list[int]


def _is_unused(grid: Grid, column: int) -> bool:
    """Whether the column is empty or only tells rows apart. Sorted data would give its labels away through that."""
    name = grid.names[column] if grid.names else ""
    if _IDENTIFIER.fullmatch(name) or not (_PIXEL.fullmatch(name) or any(grid.cells(column))):
        return True
    if name or column:
        return False
    cells = list(grid.cells(column))
    if grid.names:
        return len(set(cells)) == len(cells)
    return len(cells) > 10 and cells in ([str(k + start) for k in range(len(cells))] for start in (0, 1))


def _holds_words(grid: Grid, column: int) -> bool:
    """Names or remarks. A column with any digit, such as "12 kg", is more likely a feature that needs mending."""
    cells = set(grid.cells(column))
    return any(cells) and not any(is_number(cell) or re.search(r"\d", cell) for cell in cells)


def _chosen(grid: Grid, choice: str | int) -> int:
    names = grid.names or []
    for same in (str, str.casefold):
        if found := [k for k, name in enumerate(names) if isinstance(choice, str) and same(name) == same(choice)]:
            if len(found) > 1:
                raise Refusal(f"got {len(found)} columns named {shown(choice)}, expected one; give its number")
            return found[0]
    if is_whole(str(choice)) and 1 <= abs(number := int(choice)) <= grid.width:
        return number - 1 if number > 0 else grid.width + number
    either = f"one of {listed(names)}, or " if names else ""
    raise Refusal(f"the label column: got {shown(choice)}, expected {either}a number from 1 to {grid.width}")


def _holds_classes(grid: Grid, column: int) -> bool:
    """Small whole numbers that recur, unlike a pixel at the edge, which is nearly always the same."""
    counts = Counter(map(name_of, grid.cells(column)))
    whole = [int(name) for name in counts if is_whole(name)]
    total = counts.total()
    if len(whole) < 2 or 10 * sum(count for name, count in counts.items() if not is_whole(name)) > total:
        return False
    is_dense = max(whole) - min(whole) < max(10, 2 * len(whole)) and len(whole) <= max(10, total / 5)
    return is_dense and max(counts.values()) < 0.9 * total


def _find_label(grid: Grid, used: list[int], path: Path, report: Report) -> int:
    names = [name.lower() for name in grid.names or []]
    found = [k for k, name in enumerate(names) if name in LABEL_NAMES]
    if not found and "y" in names and "x" not in names:
        found = [names.index("y")]
    if len(found) == 1:
        return found[0]
    if not found:
        sample = [row.split(GAP) for row in grid.rows[:50]]
        filled = {k: [row[k] for row in sample if row[k].strip().lower() not in MISSING] for k in used}
        found = [k for k, cells in filled.items() if 2 * sum(map(is_number, cells)) < len(cells)]
    if not found and used:
        ends = [k for k in dict.fromkeys((used[0], used[-1])) if not (names and _PIXEL.fullmatch(names[k]))]
        others = [k for k in used if names and not _PIXEL.fullmatch(names[k])]
        found = others if len(others) == 1 < len(used) else [k for k in ends if _holds_classes(grid, k)]
    if not found:
        among = f"among {listed(grid.names)}" if grid.names else "in a file without a header"
        raise Refusal(f"found no label column {among}; call it 'label', or {_ASK}")
    if len(found) > 1:
        raise Refusal(f"the labels could be in {listed(found, grid.title)}; {_ASK}")
    report(f"{path}: taking {grid.title(found[0])} as the labels")
    return found[0]


def _columns(grid: Grid, choice: str | int | None, path: Path, report: Report) -> _Columns:
    sample = grid.rows[0].split(GAP)
    # Going down every column of a wide file would take long.
    names = grid.names or [""] * grid.width
    suspects = [k for k, name in enumerate(names) if k == 0 or not sample[k].strip() or _IDENTIFIER.fullmatch(name)]
    unused = {k for k in suspects if _is_unused(grid, k)}
    used = [k for k in range(grid.width) if k not in unused]
    label = _find_label(grid, used, path, report) if choice is None else _chosen(grid, choice)
    if ignored := [k for k in sorted(unused) if k != label and any(grid.cells(k))]:
        report(f"{path}: not training on {listed(ignored, grid.title)}, which only tells rows apart")
    features = [k for k in used if k != label]
    if words := [k for k in features if not is_number(sample[k]) and _holds_words(grid, k)]:
        report(f"{path}: not training on {listed(words, grid.title)}, which holds words and no numbers")
        features = sorted(set(features).difference(words))
    if not features:
        raise Refusal(f"got labels in {grid.title(label)} and no numbers beside them, expected columns of features")
    if all(_PIXEL.fullmatch(names[k]) for k in features):
        # Sorting columns by name puts pixel10 before pixel2.
        features.sort(key=lambda k: [int(number) for number in re.findall(r"\d{1,18}", names[k])])
    return _Columns(label, features)


def _test_columns(train: Grid, columns: _Columns, test: Grid) -> _Columns | None:
    """The training file's columns in the test file, or None if that has no labels."""
    if train.names and test.names and train.names != test.names:
        wanted = [train.names[k] for k in (columns.label, *columns.features)]
        index = {name.casefold(): k for k, name in enumerate(test.names)}
        if absent := [name for name in wanted[1:] if name.casefold() not in index]:
            raise Refusal(f"got no column {listed(absent)}, expected the columns of the training file")
        if wanted[0].casefold() not in index:
            return None
        found = [index[name.casefold()] for name in wanted]
        if len(set(found)) < len(found):
            raise Refusal("got other columns than the training file, whose names repeat; expected the same header")
        columns = _Columns(found[0], found[1:])
    elif test.width == train.width - 1:
        return None
    elif test.width != train.width:
        raise Refusal(f"got {test.width:,} columns, expected {train.width:,} as in the training file")
    return None if all(cell.lower() in MISSING for cell in test.cells(columns.label)) else columns


def _samples(path: Path, grid: Grid, columns: _Columns) -> Samples:
    labels = [" ".join(cell.split()) for cell in grid.cells(columns.label)]
    if len(longest := max(labels, key=len)) > MAX_LABEL:
        place = grid.place(labels.index(longest), columns.label)
        raise Refusal(f"{place}: got a label of {len(longest):,} characters, expected at most {MAX_LABEL}")
    if labels[-1].lower().rstrip(":") in _SUMMARY and labels.count(labels[-1]) == 1:
        raise Refusal(f"{grid.place(-1, columns.label)}: got {shown(labels[-1])}, expected a sample; remove that row")
    x = numbers(grid.rows, columns.features, grid.separator, grid.place)
    names = [grid.names[k] for k in columns.features] if grid.names else []
    is_pixels: bool | None = bool(names) and all(map(_PIXEL.fullmatch, names))
    if not is_pixels and all(map(_NUMBERED.fullmatch, names)) and len(columns.features) >= FEWEST_PIXELS:
        is_pixels = None
    # The function must not refer to the grid, whose text would then stay in memory.
    lines, title = grid.lines, grid.title(columns.label)
    x = x if is_pixels is not False else x.astype(np.float32, copy=False)
    features = () if is_pixels else tuple(names)
    return Samples(
        x, np.array(labels), str(path), lambda row: f"{path}: line {lines[row]}, {title}", is_pixels, features
    )


def read(path: Path, test_path: Path | None, label_column: str | int | None, report: Report) -> list[Samples]:
    """The training set, and the test set if there is a file for it that has labels."""
    with naming(str(path)):
        grid = read_grid(path, report)
        columns = _columns(grid, label_column, path, report)
        sets = [_samples(path, grid, columns)]
    if test_path:
        with naming(str(test_path)):
            test = read_grid(test_path, report)
            if test_columns := _test_columns(grid, columns, test):
                sets.append(_samples(test_path, test, test_columns))
            report(f"testing on {test_path}" if test_columns else f"{test_path} has no labels, and is not used")
    return sets
