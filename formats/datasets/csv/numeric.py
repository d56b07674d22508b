"""A CSV file as classes and plain numbers, for any model but `table`: every feature's cell must be a number."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...io.refusal import Refusal, naming
from ..choices import Choices
from ..classes import is_whole
from ..record import Layout, Record
from ..samples import FEWEST_PIXELS, Report, Samples
from .cells import POINT, Mark, decimal_mark, is_missing, is_number, numbers, values_in
from .grid import GAP, Grid
from .matching import in_test_file, read_test_grid, with_mark_of
from .roles import (
    AN_ID,
    DROPPED,
    EMPTY,
    IDENTIFIER,
    PIXEL,
    ROW_NUMBER,
    Chosen,
    Roles,
    counts_up,
    holds_classes,
    label_cells,
    named_labels,
    place_of_labels,
    the_label,
)

_NUMBERED = re.compile(r"[a-z_]*\d+", re.IGNORECASE)


def _tells_rows_apart(grid: Grid, cells: list[str]) -> bool:
    """Of a first column that has no name."""
    if grid.names:
        return len(set(cells)) == len(cells)
    return len(cells) > 10 and cells in ([str(k + start) for k in range(len(cells))] for start in (0, 1))


def unused_columns(grid: Grid) -> dict[int, str]:
    # Going down every column of a wide file would take long.
    sample = grid.rows[0].split(GAP)
    suspects = [k for k, cell in enumerate(sample) if not k or not cell.strip() or IDENTIFIER.fullmatch(grid.name(k))]
    found = {}
    for k, text in zip(suspects, grid.texts(suspects)):
        name = grid.name(k)
        if not text.strip(GAP) and not PIXEL.fullmatch(name):
            found[k] = EMPTY
        elif IDENTIFIER.fullmatch(name) or (not k and not name and _tells_rows_apart(grid, text.split(GAP))):
            found[k] = AN_ID
    return found


def _numbers_rows(grid: Grid, column: int) -> bool:
    """Such a number may repeat, where two tables were joined."""
    if not column and not grid.name(0):
        if grid.names:
            return all(map(is_whole, grid.cells(0)))
        return next(grid.cells(0)) in ("0", "1") and counts_up(values_in(grid.texts([0])[0], POINT), 0.9)
    return ROW_NUMBER.fullmatch(grid.name(column)) is not None


def _holds_words(text: str) -> bool:
    """Names or remarks. A column with any digit, such as "12 kg", is more likely a feature that needs mending."""
    cells = set(text.split(GAP))
    return any(cells) and not any(is_number(cell) or re.search(r"\d", cell) for cell in cells)


def label_candidates(grid: Grid, used: list[int]) -> list[int]:
    """Where no name tells: the columns of text, or else what is beside the pixels, or else classes at either end."""
    sample = [row.split(GAP) for row in grid.rows[:50]]
    filled = {k: [row[k] for row in sample if not is_missing(row[k])] for k in used}
    if (found := [k for k, cells in filled.items() if 2 * sum(map(is_number, cells)) < len(cells)]) or not used:
        return found
    ends = [k for k in dict.fromkeys((used[0], used[-1])) if not PIXEL.fullmatch(grid.name(k))]
    others = [k for k in used if grid.names and not PIXEL.fullmatch(grid.names[k])]
    return others if len(others) == 1 < len(used) else [k for k in ends if holds_classes(grid, k)]


def in_pixel_order(grid: Grid, features: list[int]) -> list[int]:
    """Sorting columns by name puts pixel10 before pixel2."""
    if not all(PIXEL.fullmatch(grid.name(k)) for k in features):
        return features
    return sorted(features, key=lambda k: [int(number) for number in re.findall(r"\d{1,18}", grid.name(k))])


def _dropped_in_training(grid: Grid, trained: Record) -> set[int]:
    if trained.layout is None:
        return set()
    dropped = trained.layout.dropped
    numbered = (int(name) - 1 for name in dropped if is_whole(name) and grid.width == trained.layout.width)
    unnamed = {k for k in numbered if k in trained.layout.left_out and not grid.name(k)}
    return unnamed.union(*grid.named(dropped))


def _roles(grid: Grid, choices: Choices, trained: Record) -> Roles:
    chosen = Chosen.of(grid, choices)
    dropped = chosen.dropped | _dropped_in_training(grid, trained)
    # A model keeps the features that it was trained on, whatever their names suggest.
    known = {name.casefold() for name in trained.names if name}
    kept = chosen.numbers | {k for k in range(grid.width) if grid.name(k).casefold() in known}
    left_out = {k: why for k, why in unused_columns(grid).items() if k not in kept} | dict.fromkeys(dropped, DROPPED)
    used = [k for k in range(grid.width) if k not in left_out]
    if (label := chosen.label) is None:
        label = the_label(grid, named_labels(grid, dropped) or label_candidates(grid, used))
    if chosen.categories - {label} or label in chosen.numbers:
        raise Refusal("got categories as features or a quantity as the label, which only --model table takes")
    left_out.pop(label, None)

    sample, undecided = grid.rows[0].split(GAP), [k for k in used if k != label and k not in kept]
    wordy = [k for k in undecided if not is_number(sample[k])]
    left_out |= {
        k: "which holds words and no numbers" for k, text in zip(wordy, grid.texts(wordy)) if _holds_words(text)
    }
    if not (features := [k for k in used if k != label and k not in left_out]):
        raise Refusal(f"got labels in {grid.title(label)} and no numbers beside them, expected columns of features")
    indices = {k: AN_ID for k in undecided if k not in left_out and _numbers_rows(grid, k)}
    # The first release trained on these, and its models still need them.
    if len(indices) < len(features) != trained.inputs:
        left_out, features = left_out | indices, [k for k in features if k not in indices]
    return Roles(label, in_pixel_order(grid, features), left_out)


def are_pixels(grid: Grid, features: Sequence[int]) -> bool | None:
    """None where only the values can tell."""
    names = [grid.names[k] for k in features] if grid.names else []
    if names and all(map(PIXEL.fullmatch, names)):
        return True
    return None if all(map(_NUMBERED.fullmatch, names)) and len(features) >= FEWEST_PIXELS else False


def _samples(path: Path, grid: Grid, roles: Roles, mark: Mark) -> Samples:
    labels, x = label_cells(grid, roles.label), numbers(grid, roles.features, mark)
    is_pixels = are_pixels(grid, roles.features)
    x = x if is_pixels is not False else x.astype(np.float32, copy=False)
    names = tuple(grid.names[k] for k in roles.features) if grid.names and not is_pixels else ()
    place = place_of_labels(path, grid.lines, grid.title(roles.label))
    return Samples(x, np.array(labels), str(path), place, is_pixels, names)


def read(
    path: Path, grid: Grid, test_path: Path | None, choices: Choices, trained: Record, report: Report
) -> tuple[list[Samples], Layout]:
    """The training set, and the test set if there is a file for it that has labels."""
    with naming(str(path)):
        try:
            roles = _roles(grid, choices, trained)
            sets = [_samples(path, grid, roles, mark := decimal_mark(grid, roles.features))]
        except Refusal as refusal:
            raise Refusal("; ".join([str(refusal), *(doubt.text for doubt in grid.doubts)])) from None
    doubts = [(path, doubt) for doubt in grid.doubts]
    if test_path:
        with naming(str(test_path)):
            test = with_mark_of(grid, mark, read_test_grid(test_path, grid, choices, report))
            if in_test := in_test_file(grid, roles, test):
                sets.append(_samples(test_path, test, in_test, decimal_mark(test, in_test.features)))
                doubts += [(test_path, doubt) for doubt in test.doubts]
            report(f"testing on {test_path}" if in_test else f"{test_path} has no labels, and is not used")
    kind = "pixels" if sets[0].is_pixels else "numbers"
    roles.say(path, grid, "classes", {kind: dict.fromkeys(roles.features, "")}, report)
    for file, doubt in doubts:
        report(f"warning: {file}: {doubt.text}")
    return sets, roles.layout(grid, choices, mark)
