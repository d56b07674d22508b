"""What the readers of data files have in common: their result, their limit, and gzip."""

from __future__ import annotations

import gzip
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ...kernels.dtypes import Array
from ...matrix.io.streams import read_into_memory
from ..io.refusal import Refusal, naming
from ..io.sharing import open_to_read
from ..io.streams import os_errors_naming

Report: TypeAlias = Callable[[str], object]

#: The most bytes in one array. Data sets are held in memory.
MAX_BYTES = 1 << 32
#: Shorter rows are not taken for pictures, unless the names of their columns say so.
FEWEST_PIXELS = 64
_CHUNK = 1 << 20
_WARNING = "warning: "


@dataclass(frozen=True, eq=False)
class Samples:
    """A training set or a test set, as its file has it."""

    x: Array
    #: Whole numbers or strings, one for each sample.
    y: Array
    #: The file, for errors about `x`.
    name: str
    #: Says where a label stands, file included.
    place: Callable[[int], str]
    #: Whether flat rows are pixels, where the file tells.
    is_pixels: bool | None = None
    #: The names of the columns of `x`, where a header gives them and they are not pixels.
    features: tuple[str, ...] = ()


def warn(text: str) -> None:
    """The report of a caller that gave none: only what could make a result wrong is heard of."""
    if text.startswith(_WARNING):
        warnings.warn(text.removeprefix(_WARNING), stacklevel=2)


@contextmanager
def unpacked(path: Path) -> Iterator[Callable[[int], bytearray]]:
    """Gives a function that reads up to so many bytes. Gzip is told by content: browsers unpack without renaming."""
    with naming(str(path)), os_errors_naming(os.fspath(path)), open_to_read(path) as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            yield lambda count: read_into_memory(stream, count, "file")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise Refusal(f"the gzip data is damaged or cut short ({error})") from None


def check_size(nbytes: int, what: str) -> None:
    if nbytes > MAX_BYTES:
        raise Refusal(f"{what} takes {nbytes:,} bytes, expected at most {MAX_BYTES:,}")


def _channels_first(x: Array, name: str) -> Array:
    if x.ndim != 4:
        return x[:, None] if x.ndim == 3 else x
    first, last = x.shape[1], x.shape[3]
    if min(first, last) > 4 and x.shape[2] in (first, last) and first != last:
        # With many channels, only the square tells which axes are the picture.
        is_last = x.shape[2] == first
    elif (first <= 4) != (last <= 4):
        is_last = last <= 4
    elif (first == 1) != (last == 1):
        is_last = last == 1
    else:
        raise ValueError(
            f"{name}: got shape {x.shape}, which could be NCHW or NHWC; expected 1 to 4 channels on only one of the "
            "second and last axes"
        )
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2)) if is_last else x


def checked_inputs(x: Array, name: str) -> Array:
    """Samples that were stored as an array, with the channels of images first."""
    if not 2 <= x.ndim <= 4 or x.size == 0 or x.dtype.kind not in "biuf":
        raise ValueError(
            f"{name}: got {x.dtype} of shape {x.shape}, expected real numbers for one or more images or rows"
        )
    # Training is in float32. A NaN fails the comparison too.
    largest = np.finfo(np.float32).max
    if x.dtype.kind == "f" and not (-largest <= x.min() and x.max() <= largest):
        index = tuple(map(int, np.unravel_index(np.argmin(np.abs(x) <= largest), x.shape)))
        raise ValueError(f"{name}, index {list(index)}: got {x[index]}, expected a finite number that fits float32")
    return _channels_first(x, name)


def of_arrays(x: Array, y: Array, x_name: str, y_name: str) -> Samples:
    """Checks samples and labels that were stored as arrays."""
    x = checked_inputs(x, x_name)
    if y.ndim not in (1, 2) or len(y) != len(x) or y.size == 0 or y.dtype.kind not in "biufU":
        raise ValueError(f"{y_name}: got {y.dtype} of shape {y.shape}, expected a label for each of {len(x):,} samples")
    if y.ndim == 2 and y.shape[1] > 1:
        if (wrong := np.flatnonzero(((y == 1).sum(axis=1) != 1) | (np.count_nonzero(y, axis=1) != 1))).size:
            got = np.array2string(y[wrong[0]], threshold=20, max_line_width=999)
            raise ValueError(f"{y_name}, index {wrong[0]}: got {got}, expected a one-hot row: a single 1 among zeros")
        y = y.argmax(axis=1)
    y = y.reshape(-1)
    if y.dtype.kind == "f" and (wrong := np.flatnonzero(~np.isfinite(y) | (y != np.round(y)))).size:
        raise ValueError(f"{y_name}, index {wrong[0]}: got the label {y[wrong[0]]}, expected a whole number")
    y = y.astype(np.uint8) if y.dtype.kind == "b" else y
    return Samples(x, y, x_name, lambda index: f"{y_name}, index {index}")
