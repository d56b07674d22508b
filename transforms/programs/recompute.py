"""Computes a cheap value again where it is needed much later, as in a backward pass, instead of keeping it in memory.

The copy of its node stands just before the reader, with which it then fuses. It is the same arithmetic on the same
operands, and so has the same bits.
"""

from __future__ import annotations

from collections import defaultdict

from ...kernels.skeletons.base import READS, WRITES
from ...kernels.skeletons.fuse import can_fuse
from ...kernels.skeletons.map import Map
from .graph import Graph, Node, Operand, Role, walk
from .grouping import LARGE, NEAR, traits_of

#: In operations, for a value together with those on the way to it.
_MOST_COST = 8


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.work, Map) and can_fuse(node.work) and traits_of(node.work).is_pointwise


def _worth_it(graph: Graph) -> dict[int, int]:
    """The blocks to compute again, each with the position of the node that writes it."""
    writes: dict[int, list[int]] = defaultdict(list)
    reads: dict[int, list[tuple[int, Operand]]] = defaultdict(list)
    barriers = [at for at, node in enumerate(graph.nodes) if node.is_barrier]
    for at, node in enumerate(graph.nodes):
        for operand, access in node.uses:
            writes[operand.block] += [at] * bool(access & WRITES)
            reads[operand.block] += [(at, operand)] * bool(access & READS)
    chosen: dict[int, int] = {}
    costs: dict[int, int] = {}
    #: For those blocks, the last position at which all that they are made from is as it was.
    ends: dict[int, int] = {}
    for at, node in enumerate(graph.nodes):
        if not _is_pointwise(node) or len(node.written) != 1:
            continue
        (output,), inputs = node.written, {x.block for x, access in node.uses if access & READS}
        block, nbytes = output.block, graph.blocks[output.block].nbytes
        if output.layout.size < LARGE or not (
            graph.is_temporary(block) and graph.covers(output) and writes[block] == [at]
        ):
            continue
        late = [(when, x) for when, x in reads[block] if when > at + NEAR]
        first, last = (late[0][0], late[-1][0]) if late else (at, at)
        cost = traits_of(node.work).cost - 1 + sum(costs.get(source, 0) for source in inputs)
        changes = [when for source in inputs for when in writes[source] if when >= at]
        changes += [when for when in barriers if when > at][:1] + [ends[source] for source in inputs & ends.keys()]
        # Keeping an input in place of the result would gain nothing.
        are_there = all(
            source in chosen
            or graph.blocks[source].role is not Role.TEMPORARY
            or 8 * graph.blocks[source].nbytes <= nbytes
            or reads[source][-1][0] > max(first - NEAR, at + NEAR)
            for source in inputs
        )
        will_fuse = all(_is_pointwise(graph.nodes[when]) and walk(x.layout) == walk(output.layout) for when, x in late)
        if cost <= _MOST_COST and are_there and will_fuse and last < (end := min(changes, default=len(graph.nodes))):
            chosen[block], costs[block], ends[block] = at, cost, end
    return chosen


def recomputed(graph: Graph) -> Graph:
    if not (chosen := _worth_it(graph)):
        return graph
    blocks, nodes = list(graph.blocks), list[Node]()
    #: For a block, its latest copy and when that was made.
    copies: dict[int, tuple[int, int]] = {}

    def fresh(operand: Operand, at: int) -> Operand:
        if (block := operand.block) not in chosen or at <= chosen[block] + NEAR:
            return operand
        if block not in copies or at > copies[block][1] + NEAR:
            writer, copy = graph.nodes[chosen[block]], len(blocks)
            blocks.append(blocks[block])
            operands = [x._replace(block=copy) if x.block == block else fresh(x, at) for x in writer.operands]
            nodes.append(writer._replace(operands=tuple(operands)))
            copies[block] = copy, at
        return operand._replace(block=copies[block][0])

    for at, node in enumerate(graph.nodes):
        operands = tuple(fresh(operand, at) for operand in node.operands)
        nodes.append(node._replace(operands=operands))
    return Graph(tuple(blocks), tuple(nodes))
