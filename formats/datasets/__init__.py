"""Labelled data for training: finds the files, picks their reader, and gives every format one shape."""

from __future__ import annotations

import errno
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...kernels.dtypes import Array
from ...kernels.math.random import hashed_order
from ...matrix.io.names import listed
from . import arrays, features, idx
from .classes import classify
from .samples import FEWEST_PIXELS, Report, Samples, unpacked

# torchvision keeps files in MNIST/raw.
_DEPTHS = (("*", "*idx*/*"), ("raw/*",), ("*/raw/*",))
_TABLE = re.compile(r".*\.(csv|tsv)(\.gz)?", re.IGNORECASE)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A training set and a test set, as NumPy arrays."""

    #: (N, C, H, W) for images, else (N, features). A model's input is `x / divisor`.
    train_x: Array = field(repr=False)
    #: int64 indices into `labels`.
    train_y: Array = field(repr=False)
    test_x: Array = field(repr=False)
    test_y: Array = field(repr=False)
    #: 255.0 for 8-bit pixels, else 1.0.
    divisor: float
    #: The names of the classes.
    labels: tuple[str, ...]
    #: The share that became the test set because the source had none, else 0.0.
    held_out: float


def _files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    # macOS leaves a hidden namesake beside each file that it copies.
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return [path for path in found if path.is_file() and not path.name.startswith((".", "~$"))]


def _test_file(path: Path) -> Path | None:
    """The neighbour with "test" where this file's name has "train"."""
    if not _TRAIN.search(path.name):
        return None
    names = {_TRAIN.sub(word, path.name).lower().removesuffix(".gz") for word in ("test", "testing")}
    return next((x for x in _files(path.parent, ["*"]) if x.name.lower().removesuffix(".gz") in names), None)


def _read_file(path: Path, label_column: str | int | None, report: Report) -> list[Samples]:
    if not path.is_file():
        raise ValueError(f"{path}: got a pipe or a device, expected a file or a folder")
    for place, own in idx.sets_among([path]).items():
        neighbours = idx.sets_among(_files(place.parent, _DEPTHS[0])).get(place, {})
        return idx.read(place, neighbours | own)
    with unpacked(path) as read:
        head = bytes(read(8))
    if idx.is_idx(head):
        raise ValueError(f"{path}: got an IDX file, expected a name such as train-images-idx3-ubyte to find its labels")
    if head.startswith(b"PK") and head[2:4] in (b"\3\4", b"\5\6"):
        return arrays.read(path, _test_file(path), report)
    # Imported late, as `download` is, to keep `import tercet` short.
    from .csv import table

    return table.read(path, _test_file(path), label_column, report)


def _read_folder(folder: Path, label_column: str | int | None, report: Report) -> list[Samples]:
    # Globbing would take an unreadable folder for an empty one.
    os.listdir(folder)
    for patterns in _DEPTHS:
        sets = idx.sets_among(_files(folder, patterns))
        if len(sets) > 1:
            raise ValueError(f"{folder}: holds several data sets ({listed(sets, str)}); name a file of one")
        for place, files in sets.items():
            return idx.read(place, files)
    found = [path for path in _files(folder, ["*"]) if _TABLE.fullmatch(path.name) or path.suffix.lower() == ".npz"]
    found = [path for path in found if path.suffix != ".gz" or path.with_suffix("") not in found]
    found = [path for path in found if _TRAIN.search(path.name)] or found
    if not found:
        raise FileNotFoundError(
            f"{folder}: found no data, expected IDX files such as train-images-idx3-ubyte.gz, an .npz or a .csv file"
        )
    if len(found) > 1:
        raise ValueError(f"{folder}: holds several data sets ({listed([path.name for path in found], str)}); name one")
    return _read_file(found[0], label_column, report)


def _read(source: str | os.PathLike[str], label_column: str | int | None, report: Report) -> list[Samples]:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if not name or not path.exists():
        from . import download

        if (known := name.lower().replace("_", "-")) not in download.SETS:
            hint = f"No such file or folder, and not one of {listed(download.SETS, str)}"
            raise FileNotFoundError(errno.ENOENT, hint, name)
        path = download.fetch(known, report)
    return (_read_folder if path.is_dir() else _read_file)(path, label_column, report)


def _fits_a_byte(x: Array) -> bool:
    return bool(x.min() >= 0 and x.max() <= 255)


def _as_inputs(sets: list[Samples]) -> tuple[list[Array], float]:
    """Rows of pixels as images, and pixels from 0 to 255 as bytes."""
    xs, is_pixels = [samples.x for samples in sets], sets[0].is_pixels
    if (got := xs[-1].shape[1:]) != (shape := xs[0].shape[1:]):
        raise ValueError(f"{sets[-1].name}: got samples of shape {got}, expected {shape} as in the training set")
    side = math.isqrt(shape[0])
    is_square = len(shape) == 1 and side > 1 and side * side == shape[0]
    if is_pixels is None:
        looks_so = shape == (784,) or xs[0].dtype == np.uint8 or (is_square and _fits_a_byte(xs[0]))
        is_pixels = len(shape) > 1 or (shape[0] >= FEWEST_PIXELS and looks_so)
    if not is_pixels:
        return xs, 1.0
    if is_square:
        xs = [x.reshape(-1, 1, side, side) for x in xs]
    # Black-and-white pictures and one-hot features are scaled already.
    if xs[0].max() <= 1:
        return xs, 1.0
    if any(x.dtype != np.uint8 for x in xs):
        if not all(map(_fits_a_byte, xs)):
            return xs, 1.0
        narrow = [x.astype(np.uint8) for x in xs]
        return (narrow, 255.0) if all(map(np.array_equal, narrow, xs)) else (xs, 1.0)
    return xs, 255.0


def _held_out_rows(total: int, count: int) -> Array:
    """A mask, which is the same every time."""
    mask = np.zeros(total, bool)
    mask[hashed_order(np.arange(1, total + 1))[:count]] = True
    return mask


def read_dataset(
    source: str | os.PathLike[str],
    *,
    label_column: str | int | None = None,
    holdout: float = 0.2,
    labels: Sequence[str] | None = None,
    report: Report | None = None,
) -> Dataset:
    """Read a training set and a test set from IDX, .npz or CSV files.

    `source` is a folder or a file. Where no such path exists, "mnist" and "fashion-mnist" are downloaded once.
    `label_column` picks a CSV column by its name or its number: 1 is the first, and -1 the last.
    `holdout` is the share that becomes the test set if there is none; it is the same rows every time.
    `labels` gives the classes of a trained model, in their order. `report` gets progress and notes for people.

    Anything wrong with the files is a `ValueError` or an `OSError` that names the place.
    """
    return read_for_model(source, label_column, holdout, labels, None, report or (lambda text: None))[0]


def read_for_model(
    source: str | os.PathLike[str],
    label_column: str | int | None,
    holdout: float,
    labels: Sequence[str] | None,
    trained_features: list[str] | None,
    report: Report,
) -> tuple[Dataset, list[str] | None]:
    """The data, with a trained model's features in their order, and what to record of the features' names."""
    if not 0 <= holdout < 1:
        raise ValueError(f"holdout: got {holdout!r}, expected a share from 0 up to, but not including, 1")
    sets = _read(source, label_column, report)
    if trained_features:
        sets = features.matched(sets, trained_features, report)
    return _dataset(sets, holdout, labels, report), trained_features or features.recorded(sets[0].features) or None


def _dataset(sets: list[Samples], holdout: float, labels: Sequence[str] | None, report: Report) -> Dataset:
    xs, divisor = _as_inputs(sets)
    classes, ys = classify(sets, labels, report)
    if len(sets) == 2:
        return Dataset(xs[0], ys[0], xs[1], ys[1], divisor, classes, 0.0)
    x, y, total = xs[0], ys[0], len(ys[0])
    if not holdout:
        return Dataset(x, y, x[:0], y[:0], divisor, classes, 0.0)
    if total < 2:
        raise ValueError(f"{sets[0].name}: got 1 sample and no test set, expected at least 2, to hold one out")
    count = min(max(round(total * holdout), 1), total - 1)
    report(f"no test set: holding out {100 * holdout:g}% of the data, {count:,} of {total:,} samples")
    held = _held_out_rows(total, count)
    return Dataset(x[~held], y[~held], x[held], y[held], divisor, classes, float(holdout))
