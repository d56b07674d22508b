"""Refuses a gradient that lies in a parameter's memory, where a fused step would read it half updated."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..devices.overlap import address_space, byte_range, overlaps, same_elements
from ..devices.view import View
from .tracked import Tracked

_FEW = 48


class ParameterMemory:
    """The byte ranges that parameters cover, merged and sorted."""

    def __init__(self, parameters: Sequence[Tracked]) -> None:
        self._edges: dict[Hashable, list[int]] = {}
        self._members: dict[Hashable, list[list[Tracked]]] = {}
        for parameter in sorted((p for p in parameters if p.view.layout.size), key=lambda p: byte_range(p.view)):
            space, (low, high) = address_space(parameter.view), byte_range(parameter.view)
            edges, members = self._edges.setdefault(space, []), self._members.setdefault(space, [])
            if edges and low < edges[-1]:
                edges[-1] = max(edges[-1], high)
                members[-1].append(parameter)
            else:
                edges += (low, high)
                members.append([parameter])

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

    def check(self, owner: Tracked, gradient: View) -> None:
        space = address_space(gradient)
        if space not in self._edges:
            return
        first, last = (bisect_right(self._edges[space], edge) for edge in byte_range(gradient))
        for members in self._members[space][first // 2 : (last + 1) // 2]:
            for parameter in members:
                # A parameter may be its own gradient: each element is read before it is written.
                if overlaps(parameter.view, gradient) and not (
                    parameter is owner and same_elements(parameter.view, gradient)
                ):
                    raise ValueError(f"the gradient of {owner.label} shares memory with {parameter.label}; copy it")
