"""Finds views that share memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from types import SimpleNamespace

import numpy as np

from ...kernels.dtypes import Array
from ...kernels.layout import Layout
from .view import View

_PAIRWISE_LIMIT = 16
_SOLVER_WORK = 100_000
#: An address from which no offset reaches zero.
_FAR = 1 << 60
_extent = lru_cache(maxsize=1024)(attrgetter("extent"))


def address_space(view: View) -> Hashable:
    """Equal for views whose addresses can be compared."""
    memory = view.device.info.memory
    return memory if memory == "host" else view.device.info if memory == "device" else view.buffer.handle


def byte_range(view: View) -> tuple[int, int]:
    low, high = _extent(view.layout)
    return view.buffer.address + low, view.buffer.address + high


def same_elements(a: View, b: View) -> bool:
    """Whether each index names the same bytes in both, given that they overlap."""
    return (
        a.buffer.address == b.buffer.address
        and a.layout.dtype.itemsize == b.layout.dtype.itemsize
        and a.layout.shape == b.layout.shape
        and a.layout.walk() == b.layout.walk()
    )


def _phantom(layout: Layout, address: int) -> Array:
    """An array with these addresses, for NumPy's overlap solver only: it must never be read."""
    size = layout.dtype.itemsize
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@lru_cache(maxsize=1024)
def layouts_overlap(a: Layout, b: Layout, shift: int) -> bool:
    """Where the second starts so many bytes after the first. Strides too tangled to solve count as overlapping."""
    try:
        return bool(np.shares_memory(_phantom(a, _FAR), _phantom(b, _FAR + shift), _SOLVER_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def ranges_meet(a: View, b: View) -> bool:
    """Whether the bytes that they span do, gaps included."""
    (a_low, a_high), (b_low, b_high) = byte_range(a), byte_range(b)
    return max(a_low, b_low) < min(a_high, b_high) and address_space(a) == address_space(b)


def overlaps(a: View, b: View) -> bool:
    return ranges_meet(a, b) and layouts_overlap(a.layout, b.layout, b.buffer.address - a.buffer.address)


def find_overlap(views: Sequence[View]) -> tuple[int, int] | None:
    """The positions of two views that share an element, in about linear time."""
    spaces: dict[Hashable, list[tuple[int, int, int]]] = {}
    for position, view in enumerate(views):
        if view.layout.size:
            spaces.setdefault(address_space(view), []).append((*byte_range(view), position))
    for ranges in spaces.values():
        clusters: list[list[int]] = []
        end = -1
        for low, high, position in sorted(ranges):
            if low >= end:
                clusters.append([])
            clusters[-1].append(position)
            end = max(end, high)
        for cluster in clusters:
            if len(cluster) > 1 and (pair := _find_among_interleaved(views, sorted(cluster))):
                return pair
    return None


def _find_among_interleaved(views: Sequence[View], cluster: list[int]) -> tuple[int, int] | None:
    if len(cluster) <= _PAIRWISE_LIMIT:
        return next(((i, j) for i, j in itertools.combinations(cluster, 2) if overlaps(views[i], views[j])), None)
    for position, covered in zip(cluster, _marks([views[position] for position in cluster])):
        if covered.any():
            return next(other for other in cluster if overlaps(views[other], views[position])), position
        covered[...] = True
    return None


def overlapping(views: Sequence[View], others: Sequence[View]) -> list[bool]:
    """Whether each view shares an element with any of the others, where all lie close together."""
    if len(views) * len(others) <= _PAIRWISE_LIMIT**2:
        return [any(overlaps(view, other) for other in others) for view in views]
    marks = _marks([*others, *views])
    for covered in itertools.islice(marks, len(others)):
        covered[...] = True
    return [bool(covered.any()) for covered in marks]


def _marks(views: Sequence[View]) -> Iterator[Array]:
    """For many interleaved views, such as the columns of one matrix: each one's part of one array of flags."""
    ranges = list(map(byte_range, views))
    base = min(low for low, _ in ranges)
    grain = math.gcd(*(view.layout.dtype.itemsize for view in views), *(low - base for low, _ in ranges))
    taken = np.zeros((max(high for _, high in ranges) - base) // grain, np.bool_)
    for _, buffer, layout, *_ in views:
        span = layout.dtype.itemsize // grain
        strides = (*(stride * span for stride in layout.strides), 1)
        yield np.ndarray((*layout.shape, span), np.bool_, taken, (buffer.address - base) // grain, strides)
