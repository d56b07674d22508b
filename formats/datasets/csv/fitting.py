"""Giving each column of a table a role and an encoding, from the training rows alone. See docs/tables.md."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ....kernels.dtypes import Array
from ...io.refusal import Refusal
from ..encoding import Category, Encoding, Number
from ..samples import Report
from .cells import Mark, decimal_mark
from .columns import Column, columns_of
from .grid import Grid
from .roles import (
    AN_ID,
    DROPPED,
    EMPTY,
    IDENTIFIER,
    ROW_NUMBER,
    Chosen,
    Roles,
    counts_up,
    holds_classes,
    named_labels,
    the_label,
)

#: More different whole numbers than this are a quantity.
_MOST_CLASSES = 20
#: The label column is guessed from about this many rows.
_SAMPLE = 4096
_NUMBER = ""
_CONSTANT = "which has one value in every training row"
_COUNTS = "which counts through the rows, as an id does"
_TEXT = "which holds free text: most of its cells do not recur"


def _is_whole(values: Array) -> bool:
    return not (values[~np.isnan(values)] % 1).any()


def _counts_rows(values: Array, total: int) -> bool:
    """In order, or shuffled. `total` has the held-out rows too, which leave gaps."""
    is_dense = len(values) > 10 and values.max() - values.min() < 1.5 * total
    is_shuffled = is_dense and len(np.unique(values)) >= 0.98 * len(values)
    are_years = values.min() >= 1700 and values.max() <= 2100
    return _is_whole(values) and not are_years and bool(is_shuffled or counts_up(values, 0.55))


def _role(grid: Grid, k: int, column: Column, rows: Array, chosen: Chosen) -> Category | str:
    """A category, `_NUMBER`, or the reason to leave the column out."""
    name = grid.name(k)
    if column.is_empty(rows):
        return EMPTY
    if k in chosen.numbers:
        return _NUMBER
    if k in chosen.categories:
        return Category(name, tuple(levels)) if (levels := column.levels(rows, 1)[0]) else _TEXT
    is_number = column.holds_numbers(rows)
    if grid.names and not k and not name and is_number:
        # R numbers the copies of a row 1.1, 1.2 and so on.
        values = column.values()[rows]
        if _is_whole(values) or 10 * len(np.unique(values)) > 9 * len(values):
            return AN_ID
    # NO is nitric oxide, and no id has fractions.
    is_named_so = (IDENTIFIER.fullmatch(name) and name != "NO") or ROW_NUMBER.fullmatch(name)
    if is_named_so and (not is_number or _is_whole(column.values()[rows])):
        return AN_ID
    if is_number:
        return _COUNTS if _counts_rows(column.values()[rows], len(rows)) else _NUMBER
    levels, covered, filled = column.levels(rows, 2)
    if 2 * covered < filled or not levels:
        return _TEXT
    return _CONSTANT if len(levels) == 1 and covered == rows.sum() else Category(name, tuple(levels))


def find_label(grid: Grid, chosen: Chosen, report: Report) -> int:
    """By its name; or else it must be at an end, as a category or small whole numbers, with no rival of that kind."""
    if chosen.label is not None:
        return chosen.label
    if named := named_labels(grid, chosen.dropped):
        return the_label(grid, named)
    step = len(grid.rows) // _SAMPLE + 1
    sample = replace(grid, rows=grid.rows[::step], lines=grid.lines[::step])
    every, wanted = np.ones(len(sample.rows), bool), [k for k in range(grid.width) if k not in chosen.dropped]
    roles = {k: _role(sample, k, column, every, chosen) for k, column in columns_of(sample, wanted).items()}
    texts = [k for k, role in roles.items() if isinstance(role, Category)]
    texts = [k for k in texts if k not in chosen.categories] or texts
    used = [k for k, role in roles.items() if role in (_NUMBER, _COUNTS) or isinstance(role, Category)]
    used = used[1:] if used and roles[used[0]] == _COUNTS else used
    if not used or texts == used[-1:]:
        return the_label(grid, texts)
    ends = [k for k in {used[0], used[-1]}.difference(texts) if holds_classes(sample, k)]
    if texts and texts != used[:1]:
        # A category among the features may as well be one of them, with the label at the end.
        ends.append(used[-1])
    if (label := the_label(grid, sorted({*texts, *ends}))) != used[-1]:
        report(
            f"warning: the label could also be a quantity, such as the last, {grid.title(used[-1])} (--label-column)"
        )
    return label


def _is_quantity(values: Array) -> bool:
    values = values[~np.isnan(values)]
    distinct, counts = np.unique(values, return_counts=True)
    fractions = np.count_nonzero(values % 1)
    is_numbering = not fractions and distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    if len(distinct) > _MOST_CLASSES:
        # A count or an age is rare at its ends, and numbered classes are not.
        return not (is_numbering and counts.min() > 2 and 4 * counts.min() >= counts.max())
    # A lone fraction among classes is a slip, which is refused later.
    return bool(fractions > max(1, len(values) / 100) or (not is_numbering and 2 * len(distinct) > len(values)))


def fit(
    grid: Grid, columns: Mapping[int, Column], label: int, rows: Array, chosen: Chosen
) -> tuple[Roles, Encoding, Mark]:
    """`columns` has all that were not dropped, and `rows` marks the training rows that have a label."""
    roles = {k: _role(grid, k, column, rows, chosen) for k, column in columns.items() if k != label}
    if not any(role == _NUMBER or isinstance(role, Category) for role in roles.values()):
        # Such as the dose, in a table of doses and one measurement.
        roles = {k: _NUMBER if role == _COUNTS else role for k, role in roles.items()}
    is_numeric = label in chosen.numbers or (label not in chosen.categories and columns[label].holds_numbers(rows))
    numeric = [k for k, role in roles.items() if role == _NUMBER]
    mark = decimal_mark(grid, numeric + [label] * is_numeric)

    def values_of(k: int) -> Array:
        """Words are remarked on later, when the rows are encoded."""
        return columns[k].numbers(mark, k in chosen.numbers, "", lambda text: None)

    quantity = None
    if is_numeric:
        values = values_of(label)
        if np.isnan(values[rows]).all():
            raise Refusal(f"got no number in {grid.title(label)}, expected a quantity as the label")
        if label in chosen.numbers or _is_quantity(values[rows]):
            rows = rows & ~np.isnan(values)
            quantity = Number.fitted(grid.name(label), values[rows], label in chosen.numbers)

    fitted: dict[int, Number | Category | str] = dict(roles)
    for k in numeric:
        if np.isnan(values := values_of(k)[rows]).all():
            if k in chosen.numbers:
                raise Refusal(f"--number-columns: got no number in {grid.title(k)}, expected some, with no unit")
            fitted[k] = EMPTY
        elif values.min() == values.max() and k not in chosen.numbers:
            fitted[k] = _CONSTANT
        else:
            fitted[k] = Number.fitted(grid.name(k), values, k in chosen.numbers)
    left_out = {k: role for k, role in fitted.items() if isinstance(role, str)} | dict.fromkeys(chosen.dropped, DROPPED)
    features = {k: role for k, role in fitted.items() if not isinstance(role, str)}
    if not features:
        reasons = "".join(f"; left out {grid.title(k)}, {why}" for k, why in sorted(left_out.items())[:5])
        raise Refusal(f"got labels in {grid.title(label)} and nothing beside them to train on{reasons}")
    return Roles(label, list(features), left_out), Encoding(tuple(features.values()), quantity), mark
