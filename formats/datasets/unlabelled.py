"""Rows or images for a trained model to predict, with or without their labels, from a file or from memory."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...kernels.dtypes import Array
from ...matrix.io.names import listed, shown
from ..io.refusal import Refusal, naming
from ..io.streams import is_path
from . import arrays, features, idx, sources
from .choices import Choices
from .csv import numeric, table
from .csv.cells import decimal_mark, numbers
from .csv.columns import columns_of
from .csv.grid import GAP, Grid
from .csv.matching import earlier_of, locate
from .csv.roles import chosen_label, named_labels, pixel_columns, the_label
from .csv.rows import read_grid
from .dataset import as_inputs
from .record import Record
from .samples import Report, check_size, checked_inputs


class Inputs(NamedTuple):
    #: For a table, as its encoding keeps it.
    x: Array
    divisor: float
    #: The file, or "data".
    name: str


def _read_npy(path: Path) -> Array:
    try:
        mapped = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, OverflowError) as error:
        raise Refusal(f"got an .npy file that cannot be read ({error}), expected a whole one of numbers") from None
    check_size(mapped.nbytes, f"the shape {mapped.shape}")
    return np.array(mapped, mapped.dtype.newbyteorder("="))


def _read_file(path: Path, choices: Choices, trained: Record, report: Report) -> Grid | Array:
    if (found := sources.format_of(path)) == "npz":
        return arrays.read_inputs(path, report)
    if found != "csv":
        return idx.read_array(path) if found == "idx" else _read_npy(path)
    grid = read_grid(path, choices, earlier_of(trained, to_predict=True), report, to_predict=True)
    table.settle_doubts(grid, path, report)
    return grid


def _grid_of(names: list[str] | None, columns: list[Array], choices: Choices) -> Grid:
    """Values in memory are read as their text would be, so that they give what a file gives."""
    if len({column.shape for column in columns}) != 1 or columns[0].ndim != 1 or not columns[0].size:
        shapes = listed(column.shape for column in columns)
        raise Refusal(f"got columns of the shapes {shapes}, expected one or more values in each, and as many in all")

    def text_of(value: object) -> str:
        if choices.decimal == "comma" and isinstance(value, float | np.floating):
            return str(value).replace(".", ",")
        return "" if value is None else str(value).replace(GAP, " ")

    texts = [list(map(text_of, column)) for column in columns]
    rows = list(map(GAP.join, zip(*texts)))
    return Grid(names, len(columns), rows, range(len(rows)), decimal=choices.decimal, unit="index")


def _as_array(values: Any) -> Array:
    """Floats keep their dtype and dates their own library's spelling, so that both print as in a file."""
    kind = getattr(getattr(values, "dtype", None), "kind", "O")
    if np.ma.isMaskedArray(values):
        return np.where(
            np.ma.getmaskarray(values), np.nan, values.data if kind in "biuf" else values.data.astype(object)
        )
    return np.asarray(values.astype(str) if kind == "M" else values, None if kind in "biuf" else object)


def _in_memory(data: Any, choices: Choices, trained: Record) -> Grid | Array:
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        data = {key: [row.get(key) for row in data] for key in dict.fromkeys(key for row in data for key in row)}
    elif getattr(data, "ndim", None) == 1 and hasattr(data, "keys") and all(isinstance(key, str) for key in dict(data)):
        # One row of a data frame.
        data = dict(data)
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        keys = list(data if isinstance(data, Mapping) else data.columns)
        names = [" ".join(str(key).split()) for key in keys]
        # A data frame numbers the columns that have no names.
        is_unnamed = keys == list(range(len(keys))) and not (trained.names and set(trained.names) <= set(names))
        return _grid_of(None if is_unnamed else names, [np.atleast_1d(_as_array(data[key])) for key in keys], choices)
    if not (isinstance(data, list | tuple) or hasattr(data, "__array__")):
        raise TypeError(f"data: got {type(data).__name__}, expected a path, an array, or columns by name")
    try:
        return _as_array(data) if trained.table or np.ma.isMaskedArray(data) else np.asarray(data)
    except ValueError:
        raise Refusal("got rows of different lengths, expected one length") from None


def _without_layout(grid: Grid, label: int | None, trained: Record) -> list[int]:
    """The features, for a model that was not trained on such a file. Without a known count, any square image fits."""

    def fit(count: int) -> bool:
        return count == (trained.inputs or math.isqrt(count) ** 2)

    if label is None and (named := named_labels(grid)):
        label = the_label(grid, named)
    used = [k for k in range(grid.width) if k != label]
    if not fit(len(used)):
        used = sorted(set(used).difference(numeric.unused_columns(grid)))
    if label is None and len(used) > 1 and fit(len(used) - 1):
        label = chosen_label(grid, trained.label_column)
        label = the_label(grid, numeric.label_candidates(grid, used)) if label is None else label
    return [k for k in used if k != label]


def _features(grid: Grid, choices: Choices, trained: Record, name: str, report: Report) -> list[int]:
    label = chosen_label(grid, choices.label)
    if (pixels := pixel_columns(grid)) and not (trained.features or trained.table):
        found = numeric.in_pixel_order(grid, pixels)
    elif trained.layout or trained.table or (trained.names and grid.names):
        found = locate(grid, trained, label, name, report)[1]
    elif not (found := _without_layout(grid, label, trained)):
        raise Refusal("got no columns of features, expected those that the model was trained on")
    elif grid.names and not trained.features and numeric.are_pixels(grid, found) is False:
        report(f"warning: {name}: the model does not name its features, so the columns are taken by position")
    if trained.features and not trained.names and grid.names:
        own = features.recorded([grid.names[k] for k in found])
        if own != trained.features:
            raise Refusal(f"got {listed(own, str)}, expected the header of the training file: {trained.features[0]}")
    if unused := sorted(set(range(grid.width)).difference(found)):
        report(f"{name}: not using {listed(unused, grid.title)}")
    return found


def _scaled(x: Array, is_pixels: bool | None, trained: Record, name: str, report: Report) -> Inputs:
    """A few images may not look like pixels, so the training's divisor holds where it is recorded."""
    [x], divisor = as_inputs([x], is_pixels)
    if trained.divisor is None or trained.divisor == divisor:
        return Inputs(x, divisor, name)
    if divisor == 1 and x.dtype.kind == "f" and x.min() >= 0 and x.max() <= 1 and (x % 1).any():
        report(f"{name}: not dividing by {trained.divisor:g} as training did, since the values are from 0 to 1 already")
        return Inputs(x, 1.0, name)
    if divisor != 1:
        report(
            f"warning: {name} looks like pixels up to 255, but the model was trained on values that were not divided"
        )
    return Inputs(x, trained.divisor, name)


def read_inputs(data: Any, choices: Choices, trained: Record, report: Report) -> Inputs:
    path = sources.file_to_predict(os.fspath(data), report) if is_path(data) else None
    name, encoding = "data" if path is None else str(path), trained.table
    with naming(name):
        found = _in_memory(data, choices, trained) if path is None else _read_file(path, choices, trained, report)
        if not isinstance(found, Grid):
            if encoding is None:
                return _scaled(checked_inputs(found, name), None, trained, name, report)
            if found.ndim != 2 or not found.size:
                raise Refusal(f"got an array of shape {shown(found.shape)}, expected one or more rows of a table")
            found = _grid_of(None, list(found.T), choices)
        wanted = _features(found, choices, trained, name, report)
        if encoding is None:
            return _scaled(
                numbers(found, wanted, decimal_mark(found, wanted)),
                numeric.are_pixels(found, wanted),
                trained,
                name,
                report,
            )
        columns, mark = list(columns_of(found, wanted).values()), table.mark_of(found, wanted, encoding)
        return Inputs(table.encoded(columns, encoding, mark, name, report), 1.0, name)
