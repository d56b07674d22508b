"""Data for training and for predictions, from IDX, .npz and CSV files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal

from .choices import Choices, check_decimal, check_header
from .dataset import Dataset
from .labelled import read_labelled
from .record import Record
from .samples import Report, warn

__all__ = ["Dataset", "read_dataset"]


def read_dataset(
    source: str | os.PathLike[str],
    *,
    label_column: str | int | None = None,
    holdout: float = 0.2,
    labels: Sequence[str] | None = None,
    report: Report | None = None,
    header: int | Literal["none"] | None = None,
    decimal: Literal["point", "comma"] | None = None,
) -> Dataset:
    """Read a training set and a test set from IDX, .npz or CSV files.

    `source` is a folder or a file. Where no such path exists, "mnist" and "fashion-mnist" are downloaded once.
    `label_column` picks a CSV column by its name or its number: 1 is the first, and -1 the last.
    `holdout` is the share that becomes the test set if there is none; it is the same rows every time.
    `labels` gives the classes of a trained model, in their order. `report` gets progress and notes for people.
    `header` is the line that has a CSV file's names, and `decimal` its decimal mark, where the file leaves a doubt.

    Anything wrong with the files is a `ValueError` or an `OSError` that names the place.
    """
    choices = Choices(label_column, header=check_header(header, "header"), decimal=check_decimal(decimal, "decimal"))
    trained = Record(None if labels is None else list(labels))
    return read_labelled(source, choices, holdout, trained, "numbers", report or warn).dataset
