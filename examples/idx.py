"""Reads MNIST and its relatives from a folder of IDX files."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(?P<prefix>.*?)(?P<split>train|t10k|test)-(?P<kind>images|labels)[-.]idx\d-[a-z]+(\.gz)?")
_ROLES = ("train-images", "train-labels", "test-images", "test-labels")


class Split(NamedTuple):
    #: float32, one flat row an image, with the training set's brightest pixel at 1.
    images: NDArray[np.float32]
    #: Classes counted from 0.
    labels: NDArray[np.intp]


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: int


def read_idx(path: Path) -> NDArray[Any]:
    """The array in one file, gzipped or not whatever its name says: browsers unpack downloads without renaming."""
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in _DTYPES:
        raise ValueError(f"{path}: not an IDX file: it starts with {data[:16]!r}, expected two zero bytes and a type")
    dtype, start = np.dtype(_DTYPES[data[2]]), 4 + 4 * data[3]
    if len(data) < start:
        raise ValueError(f"{path}: the file ends inside its header")
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    if len(data) - start != (expected := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{path}: got {len(data) - start:,} bytes of values, expected {expected:,} for shape {shape}")
    return np.frombuffer(data, dtype, offset=start).astype(dtype.newbyteorder("=")).reshape(shape)


def find_files(folder: Path) -> dict[str, Path]:
    """The four files of the one data set that lies in the folder, or under it as torchvision keeps them."""
    if not folder.is_dir():
        raise ValueError(f"{folder}: not a folder; expected the one that holds the IDX files")
    for pattern in ("*", "raw/*", "*/raw/*"):
        sets: dict[str, dict[str, Path]] = {}
        for path in sorted(folder.glob(pattern)):
            # macOS leaves a hidden namesake beside each file that it copies.
            if (name := _NAME.fullmatch(path.name.lower())) and path.is_file() and not path.name.startswith("."):
                role = f"{name['split'].replace('t10k', 'test')}-{name['kind']}"
                sets.setdefault(str(path.parent / f"{name['prefix']}*"), {}).setdefault(role, path)
        if len(sets) > 1:
            raise ValueError(f"{folder}: holds several data sets ({', '.join(sets)}); give a folder with only one")
        for place, files in sets.items():
            if absent := [role for role in _ROLES if role not in files]:
                raise ValueError(f"{place}: found no file for {' or '.join(absent)}")
            return files
    raise ValueError(f"{folder}: found no IDX files, expected names such as train-images-idx3-ubyte.gz")


def _read_pair(images_path: Path, labels_path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.ndim < 2 or images.size == 0:
        raise ValueError(f"{images_path}: got shape {images.shape}, expected one or more images")
    if labels.shape != images.shape[:1]:
        raise ValueError(
            f"{labels_path}: got shape {labels.shape}, expected a label for each of {len(images):,} images"
        )
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise ValueError(f"{images_path}: image {np.argwhere(~np.isfinite(images))[0, 0]} holds NaN or infinity")
    if (wrong := np.flatnonzero(~np.isfinite(labels) | (labels != np.round(labels)))).size:
        raise ValueError(f"{labels_path}: label {wrong[0]} is {labels[wrong[0]]}, expected a whole number")
    return images, labels


def load(folder: str | Path) -> Dataset:
    """The training and test sets. Anything wrong with the files is a `ValueError` or an `OSError` that names one."""
    files = find_files(Path(folder).expanduser())
    train, test = (_read_pair(files[f"{split}-images"], files[f"{split}-labels"]) for split in ("train", "test"))
    if (got := test[0].shape[1:]) != (expected := train[0].shape[1:]):
        raise ValueError(f"{files['test-images']}: got images of {got}, expected {expected} as in the training set")
    scale = np.float32(max(float(train[0].max()), -float(train[0].min())) or 1)
    classes = np.union1d(train[1], test[1])

    def split(images: NDArray[Any], labels: NDArray[Any]) -> Split:
        return Split(np.divide(images.reshape(len(images), -1), scale, dtype=np.float32), classes.searchsorted(labels))

    return Dataset(split(*train), split(*test), len(classes))
