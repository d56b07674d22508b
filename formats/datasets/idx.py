"""IDX files, which MNIST and its relatives come in."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...kernels.dtypes import Array
from ...matrix.io.names import listed
from ..io.refusal import Refusal
from ..weights.tensor import checked_shape
from .samples import Samples, check_size, of_arrays, unpacked

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(?P<prefix>.*?)(?P<split>train|t10k|test)[-_](?P<kind>images|labels)[-._]idx\d[-_][a-z]+(\.gz)?")

#: The files of one data set, by split and kind: ("train", "images") and so on.
Files = dict[tuple[str, str], Path]


def is_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _DTYPES


def read_array(path: Path) -> Array:
    with unpacked(path) as read:
        if not is_idx(head := bytes(read(4))):
            raise Refusal(f"not an IDX file: it starts with {head + read(12)!r}, expected two zero bytes and a type")
        if len(sizes := read(4 * head[3])) < 4 * head[3]:
            raise Refusal("the file ends inside its header")
        dtype, shape = np.dtype(_DTYPES[head[2]]), checked_shape([*struct.unpack(f">{head[3]}I", sizes)], "the shape")
        check_size(expected := math.prod(shape) * dtype.itemsize, f"the shape {shape}")
        if len(data := read(expected + 1)) != expected:
            got = "more" if len(data) > expected else f"{len(data):,}"
            raise Refusal(f"got {got} bytes of values, expected {expected:,} for shape {shape}")
    return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def sets_among(paths: Iterable[Path]) -> dict[Path, Files]:
    """The IDX files, grouped by folder and prefix. Of a file and its gzipped twin, the first is taken."""
    sets: dict[Path, Files] = {}
    for path in paths:
        if name := _NAME.fullmatch(path.name.lower()):
            # Some archives unpack each file into a folder of nearly its own name.
            folder = path.parent.parent if _NAME.fullmatch(path.parent.name.lower()) else path.parent
            role = name["split"].replace("t10k", "test"), name["kind"]
            sets.setdefault(folder / f"{name['prefix']}*", {}).setdefault(role, path)
    return sets


def read(place: Path, files: Files, only_scores: bool) -> list[Samples]:
    """The training set, and the test set if there is one. With `only_scores`, a lone test set stands for both."""
    present = {split for split, _ in files}
    if only_scores and present == {"test"}:
        return 2 * _read_splits(place, files, ["test"])
    return _read_splits(place, files, ["train", "test"] if "test" in present else ["train"])


def _read_splits(place: Path, files: Files, splits: list[str]) -> list[Samples]:
    if absent := [f"{split}-{kind}" for split in splits for kind in ("images", "labels") if (split, kind) not in files]:
        raise FileNotFoundError(f"{place}: found no IDX file for {listed(absent, str)}")
    pairs = [(files[split, "images"], files[split, "labels"]) for split in splits]
    return [of_arrays(read_array(x), read_array(y), str(x), str(y)) for x, y in pairs]
