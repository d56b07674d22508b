"""Finding the columns of a training file in another file: by name, or else by position."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ....matrix.io.names import listed
from ...io.refusal import Refusal
from ..choices import Choices
from ..record import Layout, Record
from ..samples import Report
from .cells import is_missing
from .delimited import read_grid
from .grid import Grid
from .header import Earlier
from .roles import Roles


def earlier_of(trained: Record) -> Earlier:
    layout = trained.layout
    return Earlier(trained.names, layout.header, layout.decimal) if layout else Earlier(trained.names)


def read_test_grid(path: Path, train: Grid, choices: Choices, report: Report) -> Grid:
    """The header may be on another line than in the training file."""
    earlier = Earlier(train.names or (), choices.header, train.earlier_decimal)
    return read_grid(path, Choices(label=choices.label, decimal=choices.decimal), earlier, report)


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


def _by_position(width: int, layout: Layout, label: int | None) -> tuple[int | None, list[int]] | None:
    """A file may have all the columns of the training file, all but the label, or only the features."""
    if label is None and width == layout.width:
        label = layout.label
    others = [k for k in range(width) if k != label]
    if len(others) == layout.width - 1:
        left_out = {k - (k > layout.label) for k in layout.left_out}
        others = [k for position, k in enumerate(others) if position not in left_out]
    return (label, others) if len(others) == layout.feature_count else None


def _by_name(grid: Grid, names: Sequence[str]) -> list[int]:
    found = grid.named(names)
    if absent := [name for name, columns in zip(names, found) if not columns]:
        hint = "; if its first line is a row, say so (--header none)" * (len(absent) == len(names))
        raise Refusal(f"got no column {listed(absent)}, expected every one that the model was trained on{hint}")
    if len({columns[0] for columns in found}) < len(found) or max(map(len, found)) > 1:
        raise Refusal("got names that repeat, expected each column's once, or the header of the training file")
    return [columns[0] for columns in found]


def locate(
    grid: Grid, names: Sequence[str], layout: Layout | None, label: int | None, owner: object, report: Report
) -> tuple[int | None, list[int]]:
    """The label's column, if the grid has one, and a trained model's features in its order."""
    placed = _by_position(grid.width, layout, label) if layout else None
    if names and grid.names:
        # Position also tells columns apart that have one name, or none.
        is_placed = placed is not None and [grid.names[k] for k in placed[1]] == list(names)
        features = placed[1] if placed and is_placed else _by_name(grid, names)
        if label is None and layout is not None:
            candidates = sorted(set(grid.named([layout.label_name or ""])[0]).difference(features))
            label = candidates[0] if len(candidates) == 1 else None
    elif placed is None:
        widths = sorted({layout.feature_count, layout.width - 1, layout.width}) if layout else [len(names)]
        raise Refusal(
            f"got {grid.width:,} column(s), and no names to match them by; expected {listed(widths, str)}: the model's "
            "features, or the columns of its training file with or without the label"
        )
    else:
        label, features = placed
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
