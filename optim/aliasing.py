"""Refuses a gradient that lies in a parameter's memory, where a fused step would read it half updated."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Sequence

from ..devices.overlap import address_space, byte_range, overlaps, same_elements
from ..devices.view import View
from .tracked import Tracked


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

    def is_clear(self, space: Hashable, addresses: Sequence[int], extents: Sequence[tuple[int, int]]) -> bool:
        """The quick test: whether each range falls in a gap. A tensor whose storage was freed has address 0."""
        edges = self._edges.get(space, ())
        count = len(edges)
        for address, (low, high) in zip(addresses, extents):
            place = bisect_right(edges, address + low)
            if place & 1 or (high and not address) or (place < count and edges[place] < address + high):
                return False
        return True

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
