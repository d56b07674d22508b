"""Finding the columns of a training file in another file: by name, or else by position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from ....matrix.io.names import listed
from ...io.refusal import Refusal
from ..choices import NO_HEADER, Choices
from ..record import Layout, Record
from ..samples import Report
from .cells import Mark, is_missing
from .grid import Grid
from .header import Earlier
from .roles import Roles
from .rows import read_grid


def earlier_of(trained: Record, *, to_predict: bool = False) -> Earlier:
    if (layout := trained.layout) is None:
        return Earlier(trained.names, features=trained.feature_count or None)
    # Rows to predict are likely to come as the training rows did. Scoring must read a file as training read it.
    header = NO_HEADER if to_predict and layout.label_name is None and not trained.names else layout.header
    return Earlier(trained.names, header, layout.decimal, layout.separator, layout.feature_count)


def read_test_grid(path: Path, train: Grid, choices: Choices, report: Report) -> Grid:
    """The header may be on another line than in the training file."""
    earlier = Earlier(train.names or (), choices.header)
    return read_grid(path, Choices(label=choices.label, decimal=choices.decimal), earlier, report)


def with_mark_of(train: Grid, mark: Mark, test: Grid) -> Grid:
    return replace(test, earlier_decimal=mark.name) if test.separator == train.separator else test


def in_test_file(train: Grid, columns: Roles, test: Grid) -> Roles | None:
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
        columns = Roles(found[0], found[1:], {})
    elif test.width == train.width - 1:
        return None
    elif test.width != train.width:
        raise Refusal(f"got {test.width:,} columns, expected {train.width:,} as in the training file")
    return None if all(map(is_missing, test.cells(columns.label))) else columns


_Placed = tuple[int | None, list[int]]


def _by_position(width: int, layout: Layout, label: int | None) -> list[_Placed]:
    """Each way in which the width fits: the training file's columns or only its features, with or without the label."""
    found: list[_Placed] = []
    left_out = set(layout.left_out)
    for kept in (list(range(layout.width)), [k for k in range(layout.width) if k not in left_out]):
        is_feature = [k not in left_out for k in kept if k != layout.label]
        own = kept.index(layout.label) if label is None and width == len(kept) else label
        if len(others := [k for k in range(width) if k != own]) == len(is_feature):
            found.append((own, list(compress(others, is_feature))))
    return found


def _by_name(grid: Grid, names: Sequence[str]) -> list[int]:
    found = grid.named(names)
    if absent := [name for name, columns in zip(names, found) if not columns]:
        hint = "; if its first line is a row, say so (--header none)" * (len(absent) == len(names))
        raise Refusal(f"got no column {listed(absent)}, expected every one that the model was trained on{hint}")
    if len({columns[0] for columns in found}) < len(found) or max(map(len, found)) > 1:
        raise Refusal("got names that repeat, expected each column's once, or the header of the training file")
    return [columns[0] for columns in found]


def locate(grid: Grid, trained: Record, label: int | None, owner: object, report: Report) -> _Placed:
    """The label's column, if the grid has one, and a trained model's features in its order."""
    names, layout, count = trained.names, trained.layout, trained.feature_count
    others = [k for k in range(grid.width) if k != label]
    placed = _by_position(grid.width, layout, label) if layout else [(label, others)] * (len(others) == count)
    if names and grid.names:
        # Position also tells columns apart that have one name, or none.
        label_name = layout.label_name if layout else None
        alike = [
            columns
            for own, columns in placed
            if [grid.names[k] for k in columns] == names and (own in (None, label) or grid.name(own) == label_name)
        ]
        features = alike[0] if alike else _by_name(grid, names)
        if label is None and layout is not None:
            candidates = sorted(set(grid.named([layout.label_name or ""])[0]).difference(features))
            label = candidates[0] if len(candidates) == 1 else None
    elif not placed:
        widths = sorted({layout.feature_count, layout.width - 1, layout.width}) if layout else [count]
        raise Refusal(
            f"got {grid.width:,} column(s), and no names to match them by; expected {listed(widths, str)}: the model's "
            "features, or the columns of its training file with or without the label"
        )
    elif placed[0][1] != placed[-1][1]:
        raise Refusal(
            f"got {grid.width:,} columns, and no names to match them by, so the one that is no feature could be an id "
            "or the label; give its number (--label-column, or label_column=), or leave it out"
        )
    else:
        label, features = placed[-1]
        if names:
            report(f"{owner} does not name its features, so they are taken to be {listed(names)}, in that order")
        elif grid.names and layout and layout.label_name is None:
            report(
                f"warning: {owner}: taking {listed(grid.names)} for a header, which the training file did not have, "
                "and the columns by position; if that is a row, say so (--header none)"
            )
    if label in features:
        raise Refusal(f"the label column: got {grid.title(label)}, which the model takes as a feature")
    return label, features
