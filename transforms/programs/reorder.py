"""Stores an elementwise result with its axes in the order in which its operands have theirs in memory.

A plain call gives every result in C order, so `a.T + b.T` transposes, and a reader that wants `a`'s order transposes
back. That is what a residual connection does between channels-last convolutions. Nobody outside sees a temporary, so
it can lie either way. Every operand still names the same elements in the same order, so the bits stay.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from ...kernels.layout import Layout, Shape
from ...kernels.skeletons.base import READS
from ...kernels.skeletons.contract import Contract
from ...kernels.skeletons.fuse import can_fuse
from ...kernels.skeletons.map import Map
from .graph import Graph, Node, Operand, walk
from .grouping import streams_of


def _is_plain_map(node: Node) -> bool:
    return isinstance(node.work, Map) and can_fuse(node.work) and not node.work.is_positional


def _order_of(layout: Layout) -> Shape:
    return tuple(axis for axis in layout.memory_order if layout.shape[axis] > 1)


def _moved(operand: Operand, whole: Layout) -> Operand | None:
    """The same elements once the block, which is in C order, has the layout `whole`. None if no strides reach them."""
    (dtype, shape, strides), axes = operand.layout, walk(whole)
    if dtype.itemsize != whole.dtype.itemsize or operand.offset % dtype.itemsize or 0 in shape:
        return None

    def indices(place: int) -> Iterator[int]:
        for length, _ in axes:
            place, index = divmod(place, length)
            yield index

    first = [*indices(operand.offset // dtype.itemsize)]
    steps = [[index if stride > 0 else -index for index in indices(abs(stride))] for stride in strides]
    for at, (length, _) in enumerate(axes):
        spans = [step[at] * (count - 1) for step, count in zip(steps, shape)]
        if first[at] + sum(min(x, 0) for x in spans) < 0 or first[at] + sum(max(x, 0) for x in spans) >= length:
            return None
    start, *new = (sum(index * stride for index, (_, stride) in zip(each, axes)) for each in (first, *steps))
    return Operand(operand.block, start * dtype.itemsize, Layout(dtype, shape, tuple(new)))


def _families(graph: Graph) -> Iterator[tuple[set[int], Layout]]:
    """Blocks that maps pass on in C order, and a layout in which all else that those maps touch lies.

    They change together or not at all, since maps only fuse while they agree.
    """
    families: dict[int, set[int]] = {}
    others: dict[int, dict[tuple[Shape, Shape], Layout]] = defaultdict(dict)
    for node in filter(_is_plain_map, graph.nodes):
        streams = [x for x, is_stream in zip(node.operands, streams_of(node)) if is_stream]
        if dense := [x.block for x in streams if x.layout.is_dense]:
            *smaller, family = sorted((families.setdefault(block, {block}) for block in dense), key=len)
            for block in [block for each in smaller if each is not family for block in each]:
                family.add(block)
                families[block] = family
            layouts = (x.layout for x in streams if not (x.layout.is_dense or x.layout.may_repeat_elements))
            others[dense[0]] |= {(layout.shape, _order_of(layout)): layout for layout in layouts}
    for family in {id(family): family for family in families.values()}.values():
        wanted = {key: layout for block in family for key, layout in others[block].items()}
        if len(wanted) == 1 and not (layout := next(iter(wanted.values()))).dense_like(layout.dtype).is_dense:
            yield family, layout


def reordered(graph: Graph, devices: Collection[int]) -> Graph:
    """`devices` are those whose results do not depend on where operands lie."""
    uses: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for at, node in enumerate(graph.nodes):
        for slot, operand in enumerate(node.operands):
            uses[operand.block].append((at, slot))

    def new_operand(at: int, slot: int, like: Layout) -> Operand | None:
        node = graph.nodes[at]
        operand, layout = node.operands[slot], node.operands[slot].layout
        whole = like.dense_like(layout.dtype)
        if _is_plain_map(node):
            may_move = streams_of(node)[slot] and (layout.shape == like.shape or not layout.is_dense)
        else:
            # Products and reductions are at their fastest in C order, so only those that lack it can gain.
            has_strides = streams_of(node)[slot] or (isinstance(node.work, Contract) and slot < 2)
            may_move = has_strides and node.work.access[slot] == READS and not layout.is_dense
        is_ours = graph.is_temporary(operand.block) and graph.blocks[operand.block][:2] == (node.device, whole.nbytes)
        return _moved(operand, whole) if may_move and is_ours and node.device in devices else None

    changed: dict[int, list[Operand]] = {}
    for family, like in _families(graph):
        places = [use for block in family for use in uses[block]]
        if len(new := [moved for use in places if (moved := new_operand(*use, like))]) == len(places):
            for (at, slot), operand in zip(places, new):
                changed.setdefault(at, list(graph.nodes[at].operands))[slot] = operand
    nodes = (node._replace(operands=tuple(changed.get(at, node.operands))) for at, node in enumerate(graph.nodes))
    return graph._replace(nodes=tuple(nodes))
