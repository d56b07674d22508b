"""The names of the columns that a model was trained on, and holding other data to them."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace

from ...matrix.io.names import listed
from ..weights import plain
from .samples import Report, Samples

#: Half of what an .npz file has for metadata.
_MOST_BYTES = 1 << 15


def recorded(names: Sequence[str]) -> list[str]:
    """For a file's metadata. Too many names are replaced by one that stands for them all."""
    if len(plain.dump(names)) <= _MOST_BYTES:
        return list(names)
    checksum = zlib.crc32(plain.dump([name.casefold() for name in names]).encode())
    return [f"{len(names)} columns with the checksum {checksum:08x}"]


def is_checksum(names: Sequence[str]) -> bool:
    return len(names) == 1 and re.fullmatch(r"\d+ columns with the checksum [0-9a-f]{8}", names[0]) is not None


def matched(sets: list[Samples], trained: Sequence[str], report: Report) -> list[Samples]:
    """The sets with their columns in the order that was recorded."""
    first = sets[0]
    if not first.features:
        report(f"{first.name} does not name its features, so they are taken to be {listed(trained)}, in that order")
        return sets
    own = recorded(first.features)
    got, wanted = ([name.casefold() for name in names] for names in (own, trained))
    if got == wanted:
        return sets
    index, known = {name: k for k, name in enumerate(got)}, set(wanted)
    if index.keys() != known or not len(got) == len(wanted) == len(index):
        missing = [name for name in trained if name.casefold() not in index]
        unexpected = [name for name in own if name.casefold() not in known]
        raise ValueError(
            f"{first.name}: got other feature columns than the model was trained on; missing: {listed(missing)}; "
            f"unexpected: {listed(unexpected)}; give it the header and the columns of the training file"
        )
    report(f"{first.name}: putting the columns in the order that the model was trained on")
    order = [index[name] for name in wanted]
    return [replace(samples, x=samples.x.take(order, axis=1)) for samples in sets]
