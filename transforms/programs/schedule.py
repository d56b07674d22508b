"""A graph that is ready to bind: its nodes are fused, and its temporaries have places in a few arenas."""

from __future__ import annotations

import math
import threading
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...devices.backends.cpu import CpuDevice
from ...devices.protocol import Device
from ...kernels.skeletons.base import Definition
from .fusion import fused
from .graph import Graph, Role
from .recompute import recomputed
from .reorder import reordered
from .simplify import simplified

#: Copying so many bytes takes about as long as binding one launch to other memory.
_BYTES_FOR_A_BINDING = 1 << 17
_MOST_STAGED_BYTES = 1 << 22
_CACHED_SCHEDULES, _CACHED_NODES = 256, 100_000


class Limits(NamedTuple):
    """What a schedule has to know of a device."""

    max_buffer: int
    #: Whether a launch can be pointed at other memory for next to nothing.
    relocates: bool
    is_exact: bool

    @classmethod
    def of(cls, *devices: Device) -> tuple[Limits, ...]:
        return tuple(cls(device.info.max_buffer, type(device) is CpuDevice, device.info.exact) for device in devices)


class Schedule(NamedTuple):
    graph: Graph
    #: The device and the size of each arena.
    arenas: list[tuple[int, int]]
    #: An arena and an offset for each temporary, and for each argument or result that is staged: copied to or from a
    #: fixed place, so that the launches that use it need not be bound again.
    places: dict[int, tuple[int, int]]
    written: set[int]


class _Arena:
    def __init__(self, device: int, limit: int) -> None:
        self.device, self.nbytes = device, 0
        #: The start and the end of each gap. The last one reaches the limit.
        self._gaps = [(0, limit)]

    def take(self, nbytes: int) -> int | None:
        """From the smallest gap that will do."""
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= nbytes]
        if not fitting:
            return None
        start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
        at = self._gaps.index(gap)
        self._gaps[at : at + 1] = [(start + nbytes, end)] if start + nbytes < end else []
        self.nbytes = max(self.nbytes, start + nbytes)
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        touching = [gap for gap in self._gaps if gap[1] == start or gap[0] == start + nbytes]
        for gap in touching:
            self._gaps.remove(gap)
        ends = [start, start + nbytes, *(end for gap in touching for end in gap)]
        insort(self._gaps, (min(ends), max(ends)))


def _is_staged(graph: Graph, block: int, launches: int, is_written: bool) -> bool:
    _, nbytes, role = graph.blocks[block]
    # Copying a span back would also write its gaps, which may belong to someone else.
    may_be = role in (Role.ARGUMENT, Role.RESULT) or (role is Role.SPAN and not is_written)
    return may_be and launches > 0 and nbytes <= min(launches * _BYTES_FOR_A_BINDING, _MOST_STAGED_BYTES)


def _placed(graph: Graph, limits: Sequence[Limits], stages: bool) -> Schedule:
    """A block has its place from its first use to its last, so blocks that never meet share memory."""
    written = {operand.block for node in graph.nodes for operand in node.written}
    launches: Counter[int] = Counter()
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for at, node in enumerate(graph.nodes):
        for block in {operand.block for operand in node.operands}:
            is_kernel = isinstance(node.work, Definition)
            launches[block] += not limits[node.device].relocates if is_kernel else node.work.launches  # type: ignore[union-attr]
            first.setdefault(block, at)
            last[block] = at
    starting: dict[int, list[int]] = defaultdict(list)
    ending: dict[int, list[int]] = defaultdict(list)
    for block in sorted(first, key=lambda block: -graph.blocks[block].nbytes):
        role = graph.blocks[block].role
        if role is Role.TEMPORARY or (stages and _is_staged(graph, block, launches[block], block in written)):
            starting[first[block] if role in (Role.TEMPORARY, Role.RESULT) else 0].append(block)
            if role is Role.TEMPORARY or block not in written:
                ending[last[block]].append(block)

    arenas: list[_Arena] = []
    places: dict[int, tuple[int, int]] = {}

    def padded(block: int) -> int:
        """To whole cache lines."""
        device, nbytes, _ = graph.blocks[block]
        return max(min(math.ceil(max(nbytes, 1) / 64) * 64, limits[device].max_buffer), nbytes)

    for at in range(len(graph.nodes)):
        for block in starting[at]:
            device, nbytes = graph.blocks[block].device, padded(block)
            for number in range(len(arenas) + 1):
                arenas += [_Arena(device, max(limits[device].max_buffer, nbytes))] * (number == len(arenas))
                if arenas[number].device == device and (start := arenas[number].take(nbytes)) is not None:
                    places[block] = number, start
                    break
        for block in ending[at]:
            arenas[places[block][0]].give_back(places[block][1], padded(block))
    return Schedule(graph, [(arena.device, arena.nbytes) for arena in arenas], places, written)


_schedules: dict[tuple[Graph, tuple[Limits, ...]], Schedule] = {}
_lock = threading.Lock()


def schedule_of(graph: Graph, limits: tuple[Limits, ...]) -> Schedule:
    with _lock:
        schedule = _schedules.pop(key := (graph, limits), None)
    if schedule is None:
        exact = [at for at, device in enumerate(limits) if device.is_exact]
        schedule = _placed(fused(recomputed(reordered(simplified(graph), exact))), limits, True)
    with _lock:
        while len(_schedules) >= _CACHED_SCHEDULES or sum(len(x.nodes) for x, _ in _schedules) > _CACHED_NODES:
            del _schedules[next(iter(_schedules))]
        _schedules[key] = schedule
    return schedule


def as_recorded(graph: Graph, limits: tuple[Limits, ...]) -> Schedule:
    """For one run with the kernels of plain calls, where the calls that follow will need those anyway."""
    return _placed(graph, limits, False)
