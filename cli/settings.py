"""What defines a training run: from flags, then the environment, then the resumed run or the defaults."""

from __future__ import annotations

import argparse
import csv
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from ..formats.datasets.choices import Choices, check_decimal, check_header
from ..train.recipes import MODELS, OPTIMIZERS

_VARIABLES = {"data": "DATA_DIR", "splits": "N_SPLITS", "split": "SPLIT"}
#: The settings that may differ on a resume. Any other would change the run. The data is compared by its content.
_FREE_ON_RESUME = ("data", "epochs")
_LEAST = {"epochs": 1, "batch_size": 1, "seed": 0, "splits": 1, "split": 0}
_MOST = 2**63 - 1
_COLUMN_LISTS = ("drop_columns", "number_columns", "category_columns")
#: The record of a run may lack these, since the first release had none of them.
_OPTIONAL = (*_COLUMN_LISTS, "header", "decimal")


@dataclass(frozen=True)
class Settings:
    data: str = ""
    label_column: str | None = None
    drop_columns: list[str] | None = None
    number_columns: list[str] | None = None
    category_columns: list[str] | None = None
    header: str | None = None
    decimal: str | None = None
    holdout: float = 0.2
    #: A recipe or the path of an archive. None stands for what the weights fit, or else what the data needs.
    model: str | None = None
    optimizer: str = "sgd"
    #: None stands for the optimizer's own.
    lr: float | None = None
    epochs: int = 10
    batch_size: int = 64
    seed: int = 0
    splits: int = 1
    split: int = 0
    reproducible: bool = False


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `train`, `evaluate` and `predict`."""
    add = parser.add_argument
    add("--data", metavar="PATH", help="IDX files, an .npz or CSV file, mnist or fashion-mnist (default: $DATA_DIR)")
    add("--label-column", metavar="NAME", help="the CSV column with the labels, by name or by number from 1")
    add("--header", metavar="LINE", help="the line of a CSV file that has the columns' names, or none")
    add("--decimal", metavar="MARK", help="a CSV file's decimal mark: point or comma")
    add("--model", metavar="M", help="mlp, cnn, table or an archive (default: what the weights or the data need)")
    add("--device", metavar="D", help="such as cpu, cuda or opencl:1 (default: auto)")
    add("--reproducible", action="store_const", const=True, help="give the same bits on every exact device")


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of both `train` and `evaluate`."""
    add_reading_arguments(parser)
    add = parser.add_argument
    add_columns = partial(add, metavar="A,B", action="extend", type=_column_names)
    add_columns("--drop-columns", help="CSV columns to leave out, by name or by number")
    add_columns("--number-columns", help="columns to take as numbers; naming the label makes it a quantity")
    add_columns("--category-columns", help="columns to take as categories; naming the label makes it classes")
    add("--holdout", type=float, metavar="SHARE", help="held out of data that has no test set (default: 0.2)")
    add("--json", action="store_true", help="print one JSON object")


def _column_names(text: str) -> list[str]:
    """As in a CSV file, a name with a comma is quoted."""
    return [
        name.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for name in row if name.strip()
    ]


def choices_of(values: Mapping[str, Any]) -> Choices:
    """From settings by their names."""
    dropped, numbers, categories = (tuple(values.get(name) or ()) for name in _COLUMN_LISTS)
    header, decimal = check_header(values["header"], "--header"), check_decimal(values["decimal"], "--decimal")
    return Choices(values["label_column"], dropped, numbers, categories, header, decimal)


def given(arguments: argparse.Namespace) -> dict[str, tuple[str, Any]]:
    """Each setting that the user chose, checked, with the flag or variable that it came from."""
    found = {}
    for name in (field.name for field in fields(Settings) if field.name in arguments):
        source, value = "--" + name.replace("_", "-"), getattr(arguments, name)
        if value is None and name in _VARIABLES:
            source, value = _VARIABLES[name], os.environ.get(_VARIABLES[name]) or None
        if value is not None:
            found[name] = source, _checked(name, source, value)
    return found


def _checked(name: str, source: str, value: Any) -> Any:
    if name in _LEAST:
        digits = str(value).strip()
        if not (digits.isdecimal() and len(digits) < 20 and _LEAST[name] <= int(digits) <= _MOST):
            raise ValueError(f"{source}: got {value!r}, expected a whole number from {_LEAST[name]} to 2**63 - 1")
        return int(digits)
    if name == "lr" and not (isinstance(value, float) and 0 <= value < math.inf):
        raise ValueError(f"{source}: got {value!r}, expected a finite number that is not negative")
    if name == "holdout" and not (isinstance(value, float) and 0 < value < 1):
        raise ValueError(f"{source}: got {value!r}, expected a share between 0 and 1, such as 0.2")
    if name == "optimizer" and value not in list(OPTIMIZERS):
        raise ValueError(f"{source}: got {value!r}, expected one of {', '.join(OPTIMIZERS)}")
    if name in ("data", "model", "label_column") and not (isinstance(value, str) and (value or name == "label_column")):
        raise ValueError(f"{source}: got {value!r}, expected a name or a path")
    if name in _COLUMN_LISTS and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise ValueError(f"{source}: got {value!r}, expected the names of columns")
    if name in ("header", "decimal"):
        (check_header if name == "header" else check_decimal)(value, source)
    return _lasting(value) if name == "data" or (name == "model" and value not in MODELS) else value


def _lasting(name: str) -> str:
    """A path that still holds from another folder. A data set's name stays as it is."""
    return os.path.realpath(name) if os.path.exists(name) else name


def fresh(chosen: Mapping[str, tuple[str, Any]], defaults: Settings | None = None) -> Settings:
    settings = replace(defaults or Settings(), **{name: value for name, (_, value) in chosen.items()})
    if not settings.data:
        raise ValueError("--data: got none, expected a path, mnist or fashion-mnist, there or in DATA_DIR")
    if settings.split >= settings.splits:
        raise ValueError(
            f"{chosen['split'][0]}: got {settings.split}, expected 0 to {settings.splits - 1} "
            f"for {settings.splits} split(s); --splits or N_SPLITS sets their number"
        )
    if settings.splits > 1 and "split" not in chosen and defaults is None:
        # Otherwise every client of a mistaken setup would quietly train on the same share.
        raise ValueError(f"--split: got none, expected 0 to {settings.splits - 1}, there or in SPLIT")
    return settings


def resumed(chosen: Mapping[str, tuple[str, Any]], saved: Settings, file: str) -> Settings:
    for name, (source, value) in chosen.items():
        if name not in _FREE_ON_RESUME and value != getattr(saved, name):
            raise ValueError(
                f"{source}: got {value!r}, but the run in {file!r} has {getattr(saved, name)!r}; "
                f"leave it out, or start a new run from those weights by giving them as IN without --resume"
            )
    return fresh(chosen, saved)


def recorded(record: Any, file: str) -> Settings:
    """The settings from a file's metadata."""
    names = [field.name for field in fields(Settings) if field.name not in _OPTIONAL]
    if not isinstance(record, dict) or not all(name in record for name in names):
        raise ValueError(f"{file!r}: its record of the run is incomplete, expected {', '.join(names)}")
    values: dict[str, Any] = {name: record.get(name) for name in (*names, *_OPTIONAL)}
    for name, value in values.items():
        if value is not None or getattr(Settings, name) is not None:
            values[name] = _checked(name, f"the {name} recorded in {file!r}", value)
    if values["split"] >= values["splits"]:
        raise ValueError(f"{file!r}: got split {values['split']} recorded, expected one below {values['splits']}")
    return Settings(**values)


def record_of(settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in vars(settings).items() if value is not None or name not in _OPTIONAL}


def of_data(metadata: Mapping[str, Any], file: str) -> dict[str, tuple[str, Any]]:
    """How the data was read when the weights in a file were trained."""
    sources = {name: f"the {name} recorded in {file!r}" for name in ("label_column", "holdout")}
    return {
        name: (source, _checked(name, source, metadata[name]))
        for name, source in sources.items()
        if metadata.get(name) is not None
    }
