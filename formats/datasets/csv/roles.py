"""What both readers of CSV files ask of a column: is it the label, an id or a pixel? And how they say so."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ....kernels.dtypes import Array
from ....matrix.io.names import listed, shown
from ...io.refusal import Refusal
from ..choices import Choices
from ..classes import is_whole, name_of
from ..record import Layout
from ..samples import Report
from .cells import Mark
from .grid import Grid
from .header import LABEL_NAMES

MAX_LABEL = 200
IDENTIFIER = re.compile(r"(?i:id|index|idx|row|no\.?|nr\.?|#|unnamed: 0|.*[_ .-]id|(image|sample|row)id)|.*[a-z]I[dD]")
#: What pandas, R and spreadsheets call the number of a row.
ROW_NUMBER = re.compile(
    r"unnamed: 0(\.\d+)+|level_0|\.\.\.1|s[lr]?[. ]+no\.?|row[_ .]?(number|num|no|nr|names?|index)", re.IGNORECASE
)
PIXEL = re.compile(r"(pixels?|pix|px)[-_ .]?\d+([-_x]\d+)?|\d+x\d+", re.IGNORECASE)
#: Why a column is left out. Sorted data would give its labels away through an id.
AN_ID, EMPTY, DROPPED = "which looks like an id", "which is empty", "as asked"
_SUMMARY = ("total", "totals", "grand total", "sum", "average", "mean")
_ASK = "name the label column (--label-column, or label_column=)"
_MOST_NAMES = 200


def chosen_label(grid: Grid, choice: str | int | None) -> int | None:
    return None if choice is None else grid.chosen([choice], "the label column")[0]


def pixel_columns(grid: Grid) -> list[int]:
    """Those with a pixel's name, if most columns have one, and else none."""
    found = [k for k, name in enumerate(grid.names or ()) if PIXEL.fullmatch(name)]
    return found if 2 * len(found) > grid.width else []


@dataclass(frozen=True)
class Chosen:
    """The columns of `Choices`, found in a grid."""

    label: int | None
    dropped: frozenset[int]
    numbers: frozenset[int]
    categories: frozenset[int]

    @classmethod
    def of(cls, grid: Grid, choices: Choices) -> Chosen:
        label = chosen_label(grid, choices.label)
        given = {"drop": choices.dropped, "number": choices.numbers, "category": choices.categories}
        found = [frozenset(grid.chosen(names, f"--{kind}-columns")) for kind, names in given.items()]
        if twice := [k for k, count in Counter(k for columns in found for k in columns).items() if count > 1]:
            raise Refusal(f"got two roles for {listed(sorted(twice), grid.title)}, expected one for each column")
        if label in found[0]:
            raise Refusal(f"--drop-columns: got {grid.title(label)}, which is the label column, expected another")
        return cls(label, *found)


@dataclass(frozen=True)
class Roles:
    label: int
    features: list[int]
    #: The reason for each of the others.
    left_out: Mapping[int, str]

    def layout(self, grid: Grid, choices: Choices, mark: Mark) -> Layout:
        dropped = tuple(grid.name(k) or str(k + 1) for k, why in sorted(self.left_out.items()) if why == DROPPED)
        name, left_out = grid.name(self.label) or None, tuple(sorted(self.left_out))
        return Layout(grid.width, self.label, name, left_out, grid.separator, mark.name, dropped, choices.header)

    def say(
        self, path: Path, grid: Grid, label_as: str, kinds: Mapping[str, Mapping[int, str]], report: Report
    ) -> None:
        """`kinds` has the features under their headings, each with what follows its name."""
        report(f"Columns of {path}:")
        report(f"  label: taking {grid.title(self.label)} as {label_as}")
        for kind, columns in kinds.items():
            texts = [(shown(grid.name(k)) if grid.name(k) else grid.title(k)) + note for k, note in columns.items()]
            if texts:
                report(f"  {kind}: {listed(texts, str, 3 if kind == 'pixels' else _MOST_NAMES)}")
        by_reason: dict[str, list[int]] = {}
        for column, why in sorted(self.left_out.items()):
            if why != EMPTY or grid.name(column):
                by_reason.setdefault(why, []).append(column)
        for why, group in by_reason.items():
            report(f"  left out: not training on {listed(group, grid.title, _MOST_NAMES)}, {why}")
        if "pixels" not in kinds:
            report("  These can be overridden: --label-column, --drop-columns, --number-columns, --category-columns")


def counts_up(values: Array, distinct: float) -> bool:
    """Whether they go up in ones, as an index does that has repeats or gaps, with that share of them different."""
    is_steady = len(values) > 10 and 2 * np.count_nonzero(np.diff(values) == 1) > len(values)
    return bool(is_steady and len(np.unique(values)) >= distinct * len(values))


def holds_classes(grid: Grid, column: int) -> bool:
    """Small whole numbers that recur, unlike a pixel at the edge, which is nearly always the same."""
    counts = Counter(map(name_of, grid.cells(column)))
    whole = [int(name) for name in counts if is_whole(name)]
    total = counts.total()
    if len(whole) < 2 or 10 * sum(count for name, count in counts.items() if not is_whole(name)) > total:
        return False
    is_dense = max(whole) - min(whole) < max(10, 2 * len(whole)) and len(whole) <= max(10, total / 5)
    return is_dense and max(counts.values()) < 0.9 * total


def named_labels(grid: Grid, dropped: frozenset[int] = frozenset()) -> list[int]:
    """The columns that have a label's name."""
    names = ["" if k in dropped else name.lower() for k, name in enumerate(grid.names or [])]
    found = [k for k, name in enumerate(names) if name in LABEL_NAMES]
    return [names.index("y")] if not found and "y" in names and "x" not in names else found


def the_label(grid: Grid, candidates: Sequence[int]) -> int:
    if not candidates:
        among = f"among {listed(grid.names)}" if grid.names else "in a file without a header"
        raise Refusal(f"found no label column {among}; call it 'label', or {_ASK}")
    if len(candidates) > 1:
        raise Refusal(f"the labels could be in {listed(candidates, grid.title)}; {_ASK}")
    return candidates[0]


def check_last_row(grid: Grid, column: int, cells: list[str]) -> None:
    if cells[-1].lower().rstrip(":") in _SUMMARY and cells.count(cells[-1]) == 1:
        raise Refusal(f"{grid.place(-1, column)}: got {shown(cells[-1])}, expected a sample; remove that row")


def label_cells(grid: Grid, column: int) -> list[str]:
    labels = [" ".join(cell.split()) for cell in grid.cells(column)]
    if len(longest := max(labels, key=len)) > MAX_LABEL:
        place = grid.place(labels.index(longest), column)
        raise Refusal(f"{place}: got a label of {len(longest):,} characters, expected at most {MAX_LABEL}")
    check_last_row(grid, column, labels)
    return labels


def place_of_labels(path: Path, lines: Sequence[int], title: str) -> Callable[[int], str]:
    """It does not refer to the grid, whose text would then stay in memory."""
    return lambda row: f"{path}: line {lines[row]}, {title}"
