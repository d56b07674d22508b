"""From a name or a path to the files of one data set, and their format."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ...matrix.io.names import listed
from . import idx
from .samples import Report, unpacked

# torchvision keeps files in MNIST/raw.
_DEPTHS = (("*", "*idx*/*"), ("raw/*",), ("*/raw/*",))
_TABLE = re.compile(r".*\.(csv|tsv)(\.gz)?", re.IGNORECASE)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)


class Source(NamedTuple):
    format: Literal["idx", "npz", "csv"]
    #: The training file, or the place of the IDX files.
    path: Path
    test_path: Path | None
    idx_files: idx.Files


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


def format_of(path: Path) -> Literal["idx", "npz", "npy", "csv"]:
    if not path.is_file():
        raise ValueError(f"{path}: got a pipe or a device, expected a file or a folder")
    with unpacked(path) as read:
        head = bytes(read(8))
    if head.startswith(b"PK") and head[2:4] in (b"\3\4", b"\5\6"):
        return "npz"
    return "idx" if idx.is_idx(head) else "npy" if head.startswith(b"\x93NUMPY") else "csv"


def _of_file(path: Path) -> Source:
    for place, own in idx.sets_among([path] if path.is_file() else []).items():
        return Source("idx", place, None, idx.sets_among(_files(place.parent, _DEPTHS[0])).get(place, {}) | own)
    if (found := format_of(path)) == "idx":
        raise ValueError(f"{path}: got an IDX file, expected a name such as train-images-idx3-ubyte to find its labels")
    if found == "npy":
        raise ValueError(f"{path}: got an .npy file, which has no labels; expected CSV, an .npz archive or IDX files")
    return Source(found, path, _test_file(path), {})


def _of_folder(folder: Path) -> Source:
    # Globbing would take an unreadable folder for an empty one.
    os.listdir(folder)
    for patterns in _DEPTHS:
        sets = idx.sets_among(_files(folder, patterns))
        if len(sets) > 1:
            raise ValueError(f"{folder}: holds several data sets ({listed(sets, str)}); name a file of one")
        for place, files in sets.items():
            return Source("idx", place, None, files)
    found = [path for path in _files(folder, ["*"]) if _TABLE.fullmatch(path.name) or path.suffix.lower() == ".npz"]
    found = [path for path in found if path.suffix != ".gz" or path.with_suffix("") not in found]
    found = [path for path in found if _TRAIN.search(path.name)] or found
    if not found:
        raise FileNotFoundError(
            f"{folder}: found no data, expected IDX files such as train-images-idx3-ubyte.gz, an .npz or a .csv file"
        )
    if len(found) > 1:
        raise ValueError(f"{folder}: holds several data sets ({listed([path.name for path in found], str)}); name one")
    return _of_file(found[0])


def _path_of(source: str | os.PathLike[str], report: Report) -> Path:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if name and path.exists():
        return path
    # Imported late, since its network modules are slow to import.
    from . import download

    if (known := name.lower().replace("_", "-")) not in download.SETS:
        hint = f"No such file or folder, and not one of {listed(download.SETS, str)}"
        raise FileNotFoundError(errno.ENOENT, hint, name)
    return download.fetch(known, report)


def find(source: str | os.PathLike[str], report: Report) -> Source:
    path = _path_of(source, report)
    return _of_folder(path) if path.is_dir() else _of_file(path)


def file_to_predict(source: str | os.PathLike[str], report: Report) -> Path:
    """The file itself. Of a folder, the test set's samples, or else the only ones."""
    if not (path := _path_of(source, report)).is_dir():
        return path
    found = _of_folder(path)
    images = found.idx_files.get(("test", "images")) or found.idx_files.get(("train", "images"))
    if found.format == "idx" and images is None:
        raise FileNotFoundError(f"{found.path}: found IDX files of labels, and none of images")
    report(f"predicting for {(file := images or found.test_path or found.path)}")
    return file
