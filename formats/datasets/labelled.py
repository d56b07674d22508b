"""Labelled data for a model: picks the reader, splits the rows, and makes the record that a trained file keeps."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ...kernels.dtypes import Array
from ..io.refusal import naming
from . import arrays, features, idx, sources
from .choices import Choices
from .classes import classify
from .csv import numeric, table
from .csv.grid import Grid
from .csv.matching import earlier_of
from .csv.roles import pixel_columns
from .csv.rows import read_grid
from .dataset import Dataset, as_inputs, held_out_rows
from .record import Layout, Record
from .samples import Report, Samples
from .seen import Split

#: "either" is a table only where the file cannot be read as plain numbers.
Kind = Literal["numbers", "table", "either"]


class Labelled(NamedTuple):
    #: For a table, `x` is as its encoding keeps it; a quantity is standardised, in one column, and has no labels.
    dataset: Dataset
    record: Record
    #: Marks the test set's rows in the file, unless it has a file of its own.
    held: Array | None

    def summarised(self) -> Record:
        """The record with the split and the scale, which take a pass over the data."""
        data = self.dataset
        held = np.zeros(len(data.train_x), bool) if self.held is None else self.held
        split = Split.of(data.train_x, data.test_x[: held.sum()], held)
        return replace(self.record, split=split, scale=self.record.scale_of(data.train_x, data.divisor))


def _labelled(xs: list[Array], ys: list[Array], held: Array, holdout: float, record: Record) -> Labelled:
    divisor, labels = record.divisor or 1.0, tuple(record.labels or ())
    if len(xs) == 2:
        return Labelled(Dataset(xs[0], ys[0], xs[1], ys[1], divisor, labels, 0.0), record, None)
    x, y = xs[0], ys[0]
    if not holdout:
        return Labelled(Dataset(x, y, x[:0], y[:0], divisor, labels, 0.0), record, held)
    return Labelled(Dataset(x[~held], y[~held], x[held], y[held], divisor, labels, float(holdout)), record, held)


def _of_numbers(
    sets: list[Samples], layout: Layout | None, holdout: float, trained: Record, report: Report
) -> Labelled:
    if trained.features:
        sets = features.matched(sets, trained.features, report)
    if (got := sets[-1].x.shape[1:]) != (shape := sets[0].x.shape[1:]):
        raise ValueError(f"{sets[-1].name}: got samples of shape {got}, expected {shape} as in the training set")
    xs, divisor = as_inputs([samples.x for samples in sets], sets[0].is_pixels)
    classes, ys = classify(sets, trained.labels, report)
    held = held_out_rows(len(ys[0]), holdout if len(sets) == 1 else 0.0, sets[0].name, report)
    names = trained.features or features.recorded(sets[0].features) or None
    return _labelled(xs, ys, held, holdout, Record(list(classes), names, divisor=divisor, layout=layout))


def _of_table(found: table.Table, holdout: float, trained: Record, report: Report) -> Labelled:
    classes: tuple[str, ...] = ()
    if found.encoding.quantity is None:
        classes, ys = classify(
            found.sets, trained.labels, report, checks=not found.has_chosen_classes, fills_gaps=False
        )
        if trained.labels is None and len(classes) < 2:
            raise ValueError(
                f"{found.sets[0].place(0)}: got the label {classes[0]!r} in every row, expected two or more"
            )
    else:
        ys = [samples.y[:, np.newaxis] for samples in found.sets]
    record = Record(list(classes), divisor=1.0, table=found.encoding, layout=found.layout)
    return _labelled([samples.x for samples in found.sets], ys, found.held, holdout, record)


def _of_csv(
    path: Path, test_path: Path | None, choices: Choices, holdout: float, trained: Record, kind: Kind, report: Report
) -> Labelled:
    def as_numbers(grid: Grid, choices: Choices, report: Report) -> Labelled:
        return _of_numbers(*numeric.read(path, grid, test_path, choices, trained, report), holdout, trained, report)

    with naming(str(path)):
        grid = read_grid(path, choices, earlier_of(trained), report)
    if kind == "numbers" or (kind == "either" and pixel_columns(grid)):
        return as_numbers(grid, choices, report)
    if kind == "either":
        notes: list[str] = []
        try:
            # Dropping the one column with gaps should not change the model.
            if (plain := replace(choices, dropped=())) != choices:
                as_numbers(grid, plain, lambda text: None)
            result = as_numbers(grid, choices, notes.append)
        except ValueError:
            pass
        else:
            for note in notes:
                report(note)
            return result
    return _of_table(table.read(path, grid, test_path, choices, trained, holdout, report), holdout, trained, report)


def read_labelled(
    name: str | os.PathLike[str],
    choices: Choices,
    holdout: float,
    trained: Record,
    kind: Kind,
    report: Report,
    *,
    only_scores: bool = False,
) -> Labelled:
    """The classes and the features are those of `trained`, in its order, as far as it has them.

    With `only_scores`, a test set needs no training set beside it.
    """
    if not 0 <= holdout < 1:
        raise ValueError(f"holdout: got {holdout!r}, expected a share from 0 up to, but not including, 1")
    source = sources.find(name, report)
    if source.format == "csv":
        return _of_csv(source.path, source.test_path, choices, holdout, trained, kind, report)
    if kind == "table" or choices.dropped or choices.numbers or choices.categories:
        needs = "the table model reads" if kind == "table" else "columns can be chosen in"
        raise ValueError(f"{source.path}: got {source.format.upper()} data, expected a CSV file, which {needs}")
    if source.format == "idx":
        sets = idx.read(source.path, source.idx_files, only_scores)
    else:
        sets = arrays.read(source.path, source.test_path, report)
    return _of_numbers(sets, None, holdout, trained, report)
