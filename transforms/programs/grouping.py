"""Finds the nodes that can run as one kernel: those that pass values on element by element.

The nodes are taken in order. Each joins the last group that it depends on, or takes in an earlier one on which nothing
else depends so far. Either way, no node moves past another that touches the same bytes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ...devices.runtime.overlap import layouts_overlap
from ...kernels.ir.graph import is_rare, ordered
from ...kernels.ir.trace import Stream
from ...kernels.kernel import MAX_ARRAYS
from ...kernels.layout import Layout, reshaped
from ...kernels.skeletons.base import READS, WRITES, Definition
from ...kernels.skeletons.contract import Contract
from ...kernels.skeletons.fuse import can_fuse
from ...kernels.skeletons.map import Map
from .graph import Graph, Node, Operand, extent, walk

#: The most operations in a fused map; in one that tests for rare cases, which repeats all before them; in the load of a
#: reduction; and in the epilogue of a product, where long chains are slower than in a map of their own.
_MAP_COST, _RARE_COST, _LOAD_COST, _EPILOGUE_COST = 400, 200, 120, 32
#: So many earlier uses of a block are compared byte by byte. Older ones are taken to conflict, which keeps this linear.
_HISTORY = 8
#: An array of fewer elements stays in a cache. Nodes within so many of each other belong to one part of a model.
LARGE, NEAR = 1 << 15, 16


class Traits(NamedTuple):
    cost: int
    has_rare: bool
    #: Whether it computes from its streams' elements alone, with no index or table.
    is_pointwise: bool


@lru_cache(maxsize=4096)
def traits_of(work: Definition) -> Traits:
    if not isinstance(work, Map):
        return Traits(0, False, True)
    usual = ordered([value for _, value in work.outputs], usual=True)
    cost = sum(node.op not in ("const", "label", "load", "scalar", "bitcast") for node in usual)
    is_pointwise = not work.is_positional and len(work.streams) == len(work.trace.slots)
    return Traits(1 + cost, any(map(is_rare, usual)), is_pointwise)


def elements(operand: Operand, is_stream: bool) -> tuple[Any, ...]:
    """Equal for streams in which each index names the same bytes."""
    return operand.block, operand.offset, operand.layout.dtype.itemsize, walk(operand.layout), is_stream


def streams_of(node: Node) -> list[bool]:
    if not isinstance(node.work, Definition):
        return [False] * len(node.operands)
    return [isinstance(slot, Stream) for slot in node.work.trace.slots]


def domain_of(node: Node) -> Layout:
    """The layout of its first stream, whose shape is the one that the kernel walks through."""
    return node.operands[streams_of(node).index(True)].layout


class _Array(NamedTuple):
    layout: Layout
    is_loaded: bool
    is_written: bool


class _Group:
    def __init__(self, at: int, node: Node) -> None:
        self.members, self.position, self.device = [(at, node)], at, node.device
        #: The positions that its first and its last node had.
        self.first = self.last = at
        self.merged_into: _Group | None = None
        #: The groups that it must follow, each with whether only the same elements are shared, so that they may fuse.
        self.before: dict[_Group, bool] = {}
        self.after: set[_Group] = set()
        #: It must also follow whatever is at this position. And a group that `is_pinned` has unlisted ones after it.
        self.floor, self.is_pinned = -1, False
        self.can_fuse = can_fuse(node.work)
        if self.can_fuse:
            self.size, self.traits = domain_of(node).size, traits_of(node.work)
            self.head = None if isinstance(node.work, Map) else node
            self.uses = Counter(operand.block for operand in node.operands)
            self.arrays = _joined(
                (elements(x, is_stream), _Array(x.layout, bool(access & READS), access == WRITES))
                for (x, access), is_stream in sorted(zip(node.uses, streams_of(node)), key=lambda use: use[0][1])
            )

    @property
    def root(self) -> _Group:
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group

    def follow(self, others: Iterable[tuple[_Group, bool]]) -> None:
        for other, may_fuse in others:
            if (root := other.root) is not self:
                self.before[root] = may_fuse and self.before.get(root, True)
                root.after.add(self)


def _joined(pairs: Iterable[tuple[Any, _Array]]) -> dict[Any, _Array]:
    """From uses in their order. What has been written already need not be loaded."""
    arrays: dict[Any, _Array] = {}
    for key, array in pairs:
        first = arrays.setdefault(key, array)
        arrays[key] = first._replace(is_written=True) if array.is_written else first
    return arrays


class _Use(NamedTuple):
    group: _Group
    operand: Operand
    elements: tuple[Any, ...]


def _overlap(a: Operand, b: Operand) -> bool:
    (a_low, a_high), (b_low, b_high) = extent(a.layout), extent(b.layout)
    shift = b.offset - a.offset
    return max(a_low, b_low + shift) < min(a_high, b_high + shift) and layouts_overlap(a.layout, b.layout, shift)


class _Grouper:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._uses = Counter(operand.block for node in graph.nodes for operand in node.operands)
        self._reads: dict[int, list[_Use]] = defaultdict(list)
        self._writes: dict[int, list[_Use]] = defaultdict(list)
        self._floors: dict[int, int] = {}
        self._barrier = -1

    def add(self, at: int, node: Node) -> _Group:
        group = _Group(at, node)
        uses = [(_Use(group, x, elements(x, flag)), access) for (x, access), flag in zip(node.uses, streams_of(node))]
        for use, access in uses:
            block, is_stream = use.operand.block, use.elements[-1]
            group.floor = max(group.floor, self._barrier, self._floors.get(block, -1))
            group.follow(
                (other.group, is_same and is_stream)
                for other in self._writes[block] + (self._reads[block] if access & WRITES else [])
                if (is_same := other.elements == use.elements) or _overlap(use.operand, other.operand)
            )
        for use, access in sorted(uses, key=lambda pair: pair[1]):
            self._remember(use, access)
        if node.is_barrier:
            self._barrier = at
        while group.can_fuse and self._grow(group):
            pass
        return group

    def _remember(self, use: _Use, access: int) -> None:
        block = use.operand.block
        if not access & WRITES:
            self._reads[block].append(use)
            return
        covers = self._graph.covers(use.operand)
        for history in (self._reads[block], self._writes[block]):
            # Whatever conflicts with a use that this write hides also conflicts with the write.
            history[:] = [other for other in history if not covers and other.elements != use.elements]
            for other in history[:-_HISTORY]:
                other.group.root.is_pinned = True
                self._floors[block] = max(self._floors.get(block, -1), other.group.root.position)
            del history[:-_HISTORY]
        self._writes[block].append(use)

    def _grow(self, group: _Group) -> bool:
        earlier, group.before = group.before, {}
        group.follow(earlier.items())
        for rank, other in enumerate(sorted(group.before, key=lambda other: -other.position)):
            if not (group.before[other] and other.can_fuse):
                continue
            # A large result that is made long before its use would leave the cache, and hold memory meanwhile.
            is_far = group.size >= LARGE and group.first - other.last > NEAR
            can_rise = rank == 0 and other.position > group.floor and not is_far
            can_sink = (
                not other.is_pinned
                and other.position > self._barrier
                and all(user.root is group for user in other.after)
            )
            if (can_rise or can_sink) and self._merge(other, group):
                group.position = other.position if can_rise else group.position
                return True
        return False

    def _merge(self, first: _Group, second: _Group) -> bool:
        """Put the first into the second, if one kernel can do the work of both."""
        if (first.device, first.size) != (second.device, second.size) or (first.head and second.head):
            return False
        a, b = first.traits, second.traits
        traits = Traits(a.cost + b.cost, a.has_rare or b.has_rare, a.is_pointwise and b.is_pointwise)
        uses = first.uses + second.uses
        # A temporary that nothing else uses stays in registers.
        inner = {
            block for block, count in uses.items() if count == self._uses[block] and self._graph.is_temporary(block)
        }
        arrays = _joined([*first.arrays.items(), *second.arrays.items()])
        arrays = {key: array for key, array in arrays.items() if array.is_loaded or key[0] not in inner}
        head = first.head or second.head
        if len(arrays) + bool(head) > MAX_ARRAYS or not _fits(
            head, traits, [x for key, x in arrays.items() if key[-1]]
        ):
            return False
        second.head, second.traits, second.arrays = head, traits, arrays
        second.uses = Counter({block: count for block, count in uses.items() if block not in inner})
        second.first, second.last = min(first.first, second.first), max(first.last, second.last)
        first.members += second.members
        second.members, first.merged_into = first.members, second
        second.floor, second.is_pinned = max(first.floor, second.floor), first.is_pinned or second.is_pinned
        second.after = {root for user in first.after | second.after if (root := user.root) is not second}
        second.follow(first.before.items())
        return True


def _fits(head: Node | None, traits: Traits, streams: Sequence[_Array]) -> bool:
    if head is None:
        return traits.cost <= (_RARE_COST if traits.has_rare else _MAP_COST)
    if (
        traits.has_rare
        or not traits.is_pointwise
        or not all(reshaped(x.layout, domain_of(head).shape) for x in streams)
    ):
        return False
    if isinstance(head.work, Contract):
        return traits.cost <= _EPILOGUE_COST
    return traits.cost <= _LOAD_COST and not any(stream.is_written for stream in streams)


def groups_of(graph: Graph) -> Iterator[list[Node]]:
    """In an order in which they can run."""
    grouper = _Grouper(graph)
    groups = [grouper.add(at, node) for at, node in enumerate(graph.nodes)]
    for group in sorted((group for group in groups if group.merged_into is None), key=lambda group: group.position):
        yield [node for _, node in sorted(group.members, key=lambda member: member[0])]
