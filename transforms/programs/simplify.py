"""Drops work whose result is there already, or is never used."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from typing import Any

from ...kernels.skeletons import basic
from ...kernels.skeletons.base import READS, WRITES, Definition
from .graph import Graph, Node, Operand, Role, walk


def simplified(graph: Graph) -> Graph:
    return _without_dead_nodes(_without_repeats(graph))


def _is_plain_copy(node: Node) -> bool:
    """Whether the target becomes a byte-for-byte image of the source."""
    if len(node.operands) != 2:
        return False
    target, source = (operand.layout for operand in node.operands)
    return node.work is basic.copy(source.dtype, source.dtype) and walk(target) == walk(source)


def _without_repeats(graph: Graph) -> Graph:
    """Readers of a copy, or of a result that has been computed before, are sent to the original."""
    writes: dict[int, list[int]] = defaultdict(list)
    last_use: dict[int, int] = {}
    barriers = [at for at, node in enumerate(graph.nodes) if node.is_barrier]
    for at, node in enumerate(graph.nodes):
        for operand, access in node.uses:
            last_use[operand.block] = at
            if access & WRITES:
                writes[operand.block].append(at)

    def changes(block: int, after: int, until: int) -> bool:
        own = writes[block], barriers if graph.blocks[block].role is Role.FIXED else []
        return any(bisect_right(places, after) < bisect_right(places, until) for places in own)

    moved: dict[int, tuple[int, int]] = {}
    versions: Counter[int] = Counter()
    earlier: dict[Any, Node] = {}
    kept = []
    for at, node in enumerate(graph.nodes):
        if any(operand.block in moved for operand in node.operands):
            node = node._replace(operands=tuple(_redirected(operand, moved) for operand in node.operands))
        outputs = node.written
        is_pure = isinstance(node.work, Definition) and all(
            access == WRITES and len(writes[x.block]) == 1 and graph.covers(x) and graph.blocks[x.block].role in _OWN
            for x, access in node.uses
            if access & WRITES
        )
        may_go = is_pure and all(graph.is_temporary(output.block) for output in outputs)
        if may_go and _is_plain_copy(node):
            target, source = node.operands
            if not changes(source.block, at, last_use[target.block]):
                moved[target.block] = source.block, source.offset - target.offset
                continue
        if is_pure:
            inputs = [(x, versions[x.block]) if access == READS else x[1:] for x, access in node.uses]
            first = earlier.setdefault((node.work, node.device, node.values, node.settings, *inputs), node)
            if first is not node and may_go:
                moved |= {output.block: (same.block, 0) for output, same in zip(outputs, first.written)}
                continue
        if node.is_barrier:
            earlier.clear()
        versions.update(output.block for output in outputs)
        kept.append(node)
    return graph._replace(nodes=tuple(kept))


_OWN = Role.TEMPORARY, Role.RESULT


def _redirected(operand: Operand, moved: dict[int, tuple[int, int]]) -> Operand:
    block, shift = moved.get(operand.block, (operand.block, 0))
    return Operand(block, operand.offset + shift, operand.layout)


class Liveness:
    """While going backward through the nodes: the blocks whose contents are still needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._temporaries: set[int] = set()

    def __contains__(self, block: int) -> bool:
        return block in self._temporaries or not self._graph.is_temporary(block)

    def step_over(self, node: Node) -> None:
        self._temporaries -= {x.block for x, access in node.uses if access == WRITES and self._graph.covers(x)}
        self._temporaries |= {x.block for x, access in node.uses if access & READS}


def _without_dead_nodes(graph: Graph) -> Graph:
    live, kept = Liveness(graph), []
    for node in reversed(graph.nodes):
        if node.is_barrier or any(output.block in live for output in node.written):
            live.step_over(node)
            kept.append(node)
    return graph._replace(nodes=tuple(reversed(kept)))
