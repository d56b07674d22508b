"""Data sets in .npz archives, under the names that Keras and others give their arrays."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...kernels.dtypes import Array
from ...matrix.io.names import listed, shown
from ..io.refusal import Refusal, naming
from ..weights import npz
from ..weights.source import source_of
from ..weights.tensor import Tensor
from .samples import Report, Samples, check_size, of_arrays

_KINDS = {"x": "xs?|images?|imgs?|data|features?|inputs?", "y": "ys?|labels?|lbls?|targets?|class(es)?"}
_SPLITS = {"train": "train(ing)?", "test": "test(ing)?", "validation": "val(id(ation)?)?", "whole": ""}


def _named(arrays: dict[str, Tensor], split: str, kind: str) -> list[str]:
    """The name of a split's samples or labels, or none."""
    pattern = f"({_SPLITS[split]})({_KINDS[kind]})|({_KINDS[kind]})({_SPLITS[split]})"
    names = [name for name in arrays if re.fullmatch(pattern, re.sub(r"[-_./ ]", "", name.lower()))]
    # "classes" beside "labels" is the list of their names.
    names = [name for name in names if "class" not in name.lower()] or names
    if len(names) > 1:
        raise Refusal(f"got {listed(names)}, expected only one of them")
    return names


def _pair(arrays: dict[str, Tensor], split: str) -> list[str]:
    """The names of a split's samples and labels, or none."""
    x, y = _named(arrays, split, "x"), _named(arrays, split, "y")
    if split == "train" and bool(x) != bool(y):
        raise Refusal(f"got {listed(arrays)}, expected {'labels' if x else 'samples'} to go with {listed(x + y)}")
    return x + y if x and y else []


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, Tensor]]:
    with naming(str(path)), source_of(path, str(path), lambda head: "npz") as (source, _):
        try:
            arrays = npz.read(source).weights
        except Refusal as refusal:
            if "[Content_Types].xml" in str(refusal) or path.suffix.lower() in (".xlsx", ".ods"):
                raise Refusal("got a spreadsheet's own format, expected CSV: save the sheet as that") from None
            raise
        yield arrays


def _read_archive(path: Path, report: Report, *, is_test: bool) -> list[Samples]:
    with _opened(path) as arrays:
        test = _pair(arrays, "test") or _pair(arrays, "validation")
        first = (test if is_test else _pair(arrays, "train")) or _pair(arrays, "whole")
        if not first and set(arrays) == {"arr_0", "arr_1"}:
            first = ["arr_0", "arr_1"]
        pairs = [pair for pair in (first, [] if is_test else test) if pair]
        if not pairs:
            raise Refusal(f"got {listed(arrays)}, expected x_train and y_train (with x_test and y_test), or x and y")
        if unused := [name for name in arrays if not any(name in pair for pair in pairs)]:
            report(f"{path}: not using {listed(unused)}")
        for name in (name for pair in pairs for name in pair):
            check_size(arrays[name].nbytes, shown(name))
        return [of_arrays(arrays[x].numpy(), arrays[y].numpy(), f"{path}: {x}", f"{path}: {y}") for x, y in pairs]


def read(path: Path, test_path: Path | None, report: Report) -> list[Samples]:
    """The training set, and the test set if this archive or its neighbour has one."""
    sets = _read_archive(path, report, is_test=False)
    if len(sets) == 1 and test_path:
        report(f"testing on {test_path}")
        sets += _read_archive(test_path, report, is_test=True)
    return sets


def read_inputs(path: Path, report: Report) -> Array:
    """The samples of the test set, or else the only ones."""
    with _opened(path) as arrays:
        names = [name for split in ("test", "validation", "whole", "train") for name in _named(arrays, split, "x")]
        if not names and (len(arrays) == 1 or set(arrays) == {"arr_0", "arr_1"}):
            names = [min(arrays)]
        if not names:
            raise Refusal(f"got {listed(arrays)}, expected x_test, x or a single array")
        if len(arrays) > 1:
            report(f"{path}: predicting for {shown(names[0])}")
        check_size(arrays[names[0]].nbytes, shown(names[0]))
        return arrays[names[0]].numpy()
