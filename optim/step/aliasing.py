"""Refuses a gradient that shares memory with a parameter, since a fused step would read it half updated."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress

import numpy as np

from ...devices.runtime.overlap import address_space, byte_range, overlapping, overlaps, same_elements
from ...devices.runtime.view import View
from .parameters import ParameterEntry

_FEW = 48


class ParameterMemory:
    """The byte ranges that parameters cover, merged and sorted."""

    def __init__(self, parameters: Iterable[tuple[ParameterEntry, View]]) -> None:
        self._edges: dict[Hashable, list[int]] = {}
        self._members: dict[Hashable, list[list[tuple[ParameterEntry, View]]]] = {}
        for parameter, view in sorted(parameters, key=lambda pair: pair[1].buffer.address):
            self.add(parameter, view)

    def _touched(self, view: View) -> tuple[Hashable, range]:
        """The numbers of the ranges that a view overlaps. An empty result starts where its range would be inserted."""
        space, (low, high) = address_space(view), byte_range(view)
        edges = self._edges.get(space, ()) if view.layout.size else ()
        return space, range(bisect_right(edges, low) // 2, (bisect_left(edges, high) + 1) // 2)

    def add(self, parameter: ParameterEntry, view: View) -> None:
        if not view.layout.size:
            return
        space, touched = self._touched(view)
        edges, members = self._edges.setdefault(space, []), self._members.setdefault(space, [])
        first, end = touched.start, touched.stop
        joined = members[first] if touched else []
        for later in members[first + 1 : end]:
            joined += later
        joined.append((parameter, view))
        bounds = [*byte_range(view), *edges[2 * first : 2 * end]]
        edges[2 * first : 2 * end], members[first:end] = (min(bounds), max(bounds)), [joined]

    def near(self, views: Iterable[View]) -> list[ParameterEntry]:
        """The parameters that may share memory with these views."""
        places = dict.fromkeys((space, at) for space, touched in map(self._touched, views) for at in touched)
        return [parameter for space, at in places for parameter, _ in self._members[space][at]]

    def gap_test(self, space: Hashable, extents: Sequence[tuple[int, int]]) -> Callable[[Sequence[int]], bool]:
        """The quick test of gradients' addresses: whether each falls in a gap between parameters.

        Address 0 counts as taken, since that is where a tensor whose storage was freed claims to be.
        """
        edges = [-1, 1, *self._edges.get(space, ()), 2**63 - 1]

        def one_by_one(addresses: Sequence[int]) -> bool:
            for address, (low, high) in zip(addresses, extents):
                place = bisect_right(edges, address + low)
                if high and (place & 1 or edges[place] < address + high):
                    return False
            return True

        if len(extents) <= _FEW:
            return one_by_one
        sorted_edges, (lows, highs) = np.array(edges, np.int64), np.array(extents, np.int64).T

        def all_at_once(addresses: Sequence[int]) -> bool:
            starts = np.array(addresses, np.int64)
            places = sorted_edges.searchsorted(starts + lows, "right")
            return not (((places & 1 == 1) | (sorted_edges[places] < starts + highs)) & (highs > 0)).any()

        return all_at_once

    def check(self, gradients: Iterable[tuple[ParameterEntry, View]]) -> None:
        suspects: dict[tuple[Hashable, int], list[tuple[ParameterEntry, View]]] = {}
        for owner, gradient in gradients:
            space, touched = self._touched(gradient)
            # A parameter may be its own gradient: each element is read before it is written.
            if touched and not (space == address_space(owner.view) and same_elements(owner.view, gradient)):
                for at in touched:
                    suspects.setdefault((space, at), []).append((owner, gradient))
        for (space, at), pairs in suspects.items():
            members = self._members[space][at]
            found = overlapping([gradient for _, gradient in pairs], [view for _, view in members])
            for owner, gradient in compress(pairs, found):
                label = next(parameter.label for parameter, view in members if overlaps(view, gradient))
                raise ValueError(f"the gradient of {owner.label} shares memory with {label}; copy it")
