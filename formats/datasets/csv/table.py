"""A CSV file for the `table` model: numbers, categories and missing cells, with classes or a quantity as the label."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....kernels.dtypes import Array
from ....matrix.io.names import listed, shown
from ...io.refusal import Refusal, naming
from ..choices import Choices
from ..dataset import held_out_rows
from ..encoding import Category, Encoding, Number
from ..record import Layout, Record
from ..samples import Report, Samples
from .cells import Mark, decimal_mark, is_missing
from .columns import Column, columns_of
from .fitting import find_label, fit
from .grid import Grid
from .matching import in_test_file, locate, read_test_grid, with_mark_of
from .roles import Chosen, Roles, check_last_row, label_cells, named_labels, place_of_labels


class Table(NamedTuple):
    #: Of the rows that have a label. `x` is as `Encoding` keeps it, and a quantity is standardised.
    sets: list[Samples]
    #: Marks the rows of the first set that are held out.
    held: Array
    encoding: Encoding
    layout: Layout
    #: Whether the user has said that the label holds classes, so that none of them is taken for a slip.
    has_chosen_classes: bool


def settle_doubts(grid: Grid, owner: object, report: Report) -> None:
    for doubt in grid.doubts:
        if doubt.is_grave:
            raise Refusal(doubt.text)
        report(f"warning: {owner}: {doubt.text}")


def mark_of(grid: Grid, features: Sequence[int], encoding: Encoding, label: int | None = None) -> Mark:
    numeric = [features[k] for k in encoding.numbers.tolist()]
    return decimal_mark(grid, numeric if label is None or encoding.quantity is None else [*numeric, label])


def encoded(
    columns: Sequence[Column], encoding: Encoding, mark: Mark, owner: object, report: Report, *, is_new: bool = True
) -> Array:
    """Rare levels in the file that the encoding was fitted on, which is not `is_new`, need no remark."""
    parts = [
        own.standardised(column.numbers(mark, own.lenient, owner, report))
        if isinstance(own, Number)
        else column.codes(own.levels, owner, report if is_new else None)
        for column, own in zip(columns, encoding.columns)
    ]
    every = np.ones(len(parts[0]), bool)
    if is_new and (empty := [column for column in columns if len(parts[0]) > 1 and column.is_empty(every)]):
        report(f"warning: {owner}: every cell is missing in {listed((column.title for column in empty), str)}")
    return np.stack(parts, axis=1)


def _samples(
    path: Path,
    grid: Grid,
    columns: Mapping[int, Column],
    roles: Roles,
    encoding: Encoding,
    mark: Mark,
    classes: Collection[str],
    is_new: bool,
    report: Report,
) -> tuple[Samples, Array]:
    """Those that have a label, and a mask of them."""
    labels = label_cells(grid, roles.label)
    check_last_row(grid, 0, list(grid.cells(0)))
    x = encoded([columns[k] for k in roles.features], encoding, mark, path, report, is_new=is_new)
    if (quantity := encoding.quantity) is None:
        y, has_label = np.array(labels), _present(labels, classes)
    else:
        y = quantity.standardised(columns[roles.label].numbers(mark, quantity.lenient, path, report))
        has_label = ~np.isnan(y)
    if not has_label.all():
        first, count = int(has_label.argmin()), len(y) - has_label.sum()
        report(f"{path}: skipping {count:,} row(s) with no label, such as line {grid.lines[first]}")
        x, y = x[has_label], y[has_label]
    place = place_of_labels(path, np.array(grid.lines)[has_label].tolist(), grid.title(roles.label))
    return Samples(x, y, str(path), place, is_pixels=False), has_label


def _present(cells: list[str], classes: Collection[str]) -> Array:
    """A class may be called NA, if it is among `classes`."""
    missing = set(filter(is_missing, set(cells))).difference(classes)
    return ~np.fromiter(map(missing.__contains__, cells), bool, len(cells))


def _known_classes(label: Column, trained: Record, is_chosen: bool) -> set[str]:
    if trained.table is None and is_chosen and not label.holds_numbers(np.ones(len(cells := label.cells()), bool)):
        return set(cells) - {""}
    return set(trained.labels or ())


def _as_trained(path: Path, grid: Grid, chosen: Chosen, trained: Record, encoding: Encoding, report: Report) -> Roles:
    label, features = locate(grid, trained, chosen.label, path, report)
    if label is None and trained.layout is None:
        # An average of models whose files differed has no layout.
        named = (
            grid.named([encoding.quantity.name])[0] if encoding.quantity else named_labels(grid, frozenset(features))
        )
        label = named[0] if len(named) == 1 else None
    if label is None:
        name = f" {shown(trained.layout.label_name)}" if trained.layout and trained.layout.label_name else ""
        raise Refusal(f"got no label column{name}; name it (--label-column), or give such rows to `tercet predict`")
    kinds: dict[int, Number | Category | None] = {**dict(zip(features, encoding.columns)), label: encoding.quantity}
    numbers = {k for k, kind in kinds.items() if isinstance(kind, Number)}
    other_kind = (chosen.categories & numbers) | (chosen.numbers - numbers) | chosen.dropped
    if changed := other_kind & kinds.keys():
        raise Refusal(
            f"got another role for {grid.title(min(changed))}, expected the one that the model was trained with"
        )
    others = [k for k in range(grid.width) if k not in kinds]
    return Roles(label, features, dict.fromkeys(others, "which the model does not take"))


def _say(path: Path, grid: Grid, roles: Roles, encoding: Encoding, samples: Samples, report: Report) -> None:
    numbers, categories = {}, {}
    for k, own, missing in zip(roles.features, encoding.columns, np.isnan(samples.x).sum(axis=0).tolist()):
        if isinstance(own, Number):
            numbers[k] = f" ({missing:,} missing)" if missing else ""
        else:
            categories[k] = f" ({len(own.levels):,} level{'s' * (len(own.levels) > 1)}" + (
                f", {missing:,} missing or rare)" if missing else ")"
            )
    label_as = "classes" if encoding.quantity is None else "a quantity, for regression"
    roles.say(path, grid, label_as, {"numbers": numbers, "categories": categories}, report)


def read(
    path: Path, grid: Grid, test_path: Path | None, choices: Choices, trained: Record, holdout: float, report: Report
) -> Table:
    """With a trained model's encoding, or else with one that is fitted here."""
    encoding, roles, test = trained.table, None, None
    with naming(str(path)):
        settle_doubts(grid, path, report)
        chosen = Chosen.of(grid, choices)
        if encoding is not None:
            roles = _as_trained(path, grid, chosen, trained, encoding, report)
        label = roles.label if roles else find_label(grid, chosen, report)
    if test_path:
        with naming(str(test_path)):
            test = read_test_grid(test_path, grid, choices, report)
            test = test if in_test_file(grid, Roles(label, [], {}), test) else None
        report(f"testing on {test_path}" if test else f"{test_path} has no labels, and is not used")
    held = held_out_rows(len(grid.rows), 0.0 if test else holdout, str(path), report)

    with naming(str(path)):
        wanted = [label, *roles.features] if roles else [k for k in range(grid.width) if k not in chosen.dropped]
        columns = columns_of(grid, wanted)
        classes = _known_classes(columns[label], trained, label in chosen.categories)
        rows = _present(columns[label].cells(), classes) & ~held
        if roles is None or encoding is None:
            if not rows.any():
                raise Refusal(f"got no label in {grid.title(label)} of any training row, expected some")
            roles, encoding, mark = fit(grid, columns, label, rows, chosen)
        else:
            mark = mark_of(grid, roles.features, encoding, label)
        samples, has_label = _samples(
            path, grid, columns, roles, encoding, mark, classes, trained.table is not None, report
        )
        if not has_label[~held].any() or (held.any() and not has_label[held].any()):
            raise Refusal(
                f"got {has_label.sum():,} row(s) with a label, expected some to train on and some to hold out"
            )
    sets = [samples]
    if test_path and test:
        with naming(str(test_path)):
            settle_doubts(test, test_path, report)
            in_test = in_test_file(grid, roles, test)
            assert in_test is not None
            test = with_mark_of(grid, mark, test)
            columns = columns_of(test, [in_test.label, *in_test.features])
            test_mark = mark_of(test, in_test.features, encoding, in_test.label)
            sets.append(_samples(test_path, test, columns, in_test, encoding, test_mark, classes, True, report)[0])
            if not len(sets[1].y):
                raise Refusal(f"got no number in {test.title(in_test.label)}, expected a quantity as the label")
    _say(path, grid, roles, encoding, samples, report)
    return Table(sets, held[has_label], encoding, roles.layout(grid, choices, mark), label in chosen.categories)
