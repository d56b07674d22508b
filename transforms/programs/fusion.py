"""Turns each group of nodes into one node, with a fused definition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...kernels.layout import reshaped
from ...kernels.skeletons.base import WRITES, Definition
from ...kernels.skeletons.contract import Contract
from ...kernels.skeletons.fuse import Part, Use, can_fuse, fuse
from ...kernels.skeletons.map import Map
from .graph import Graph, Node, Operand, walk
from .grouping import domain_of, elements, groups_of, streams_of
from .simplify import Liveness

#: Each costs a compiler's run. Past so many different ones, the groups that gain least stay as they were.
MOST_FUSED_KERNELS = 128


class _Wiring(NamedTuple):
    parts: tuple[Part, ...]
    uses: tuple[Use, ...]
    operands: list[Operand]


def _wiring(group: Sequence[Node], live: Liveness) -> _Wiring | None:
    """None where fusing would change nothing."""
    numbers: dict[Any, int] = {}
    operands: list[Operand] = []
    written: set[int] = set()
    parts = []
    for node in group:
        assert isinstance(node.work, Definition)
        keys = list(map(elements, node.operands, streams_of(node)))
        if isinstance(node.work, Contract):
            # Its factors have a slot and a shape each, even if they are the same elements.
            keys[:2] = ("a", *keys[0]), ("b", *keys[1])
        own = [numbers.setdefault(key, len(numbers)) for key in keys]
        for number, (operand, access) in zip(own, node.uses):
            operands += [operand] * (number == len(operands))
            written |= {number} if access & WRITES else set()
        parts.append(Part(node.work, tuple(own)))
    head = next((node for node in group if not isinstance(node.work, Map)), None)
    if head and len(group) == 1:
        return None
    uses = []
    for number, (key, operand) in enumerate(zip(numbers, operands)):
        is_uniform = head is None and walk(operand.layout)[0][1] == 0 and len(walk(operand.layout)) == 1
        kind: Any = "table" if not key[-1] else "uniform" if is_uniform else "stream"
        uses.append(Use(operand.layout.dtype, kind, number in written and operand.block in live))
    is_as_before = len(group) == 1 and all(
        use.kind != "uniform" and use.is_stored == (number in written) for number, use in enumerate(uses)
    )
    return None if is_as_before else _Wiring(tuple(parts), tuple(uses), operands)


def _fused_node(group: Sequence[Node], wiring: _Wiring) -> Node:
    definition, numbers = fuse(wiring.parts, wiring.uses)
    head = next((node for node in group if not isinstance(node.work, Map)), None)
    operands = [wiring.operands[number] for number in numbers]
    # One shape for all streams lets a map walk in the order of memory, and the other skeletons need it.
    for shape in dict.fromkeys(domain_of(node).shape for node in ([head] if head else group)):
        layouts = [
            reshaped(x.layout, shape) if wiring.uses[number].kind == "stream" else x.layout
            for x, number in zip(operands, numbers)
        ]
        if all(layouts):
            operands = [x._replace(layout=layout) for x, layout in zip(operands, layouts) if layout]
            break
    values = tuple(value for node in group for value in node.values)
    return Node(definition, group[0].device, tuple(operands), values, head.settings if head else ())


def _in_memory_order(node: Node) -> Node:
    """A map may take its elements in any order. In that of memory, it matches its neighbours whatever their axes."""
    if not (isinstance(node.work, Map) and can_fuse(node.work)) or node.work.is_positional:
        return node
    first = node.written[0].layout
    if first.is_dense:
        return node
    order, flags = first.memory_order, streams_of(node)
    operands = (x._replace(layout=x.layout.permuted(order)) if flag else x for x, flag in zip(node.operands, flags))
    return node._replace(operands=tuple(operands))


def fused(graph: Graph) -> Graph:
    graph = graph._replace(nodes=tuple(map(_in_memory_order, graph.nodes)))
    live = Liveness(graph)
    wired: list[tuple[list[Node], _Wiring | None]] = []
    gains: Counter[Any] = Counter()
    for group in reversed(list(groups_of(graph))):
        if not any(node.is_barrier or any(x.block in live for x in node.written) for node in group):
            continue
        wired.append((group, wiring := _wiring(group, live) if can_fuse(group[0].work) else None))
        for node in reversed(group):
            live.step_over(node)
        if wiring:
            gains[wiring[:2]] += len(group) * (domain_of(group[0]).size + 256)
    chosen = {key for key, _ in gains.most_common(MOST_FUSED_KERNELS)}
    nodes: list[Node] = []
    for group, wiring in reversed(wired):
        nodes += [_fused_node(group, wiring)] if wiring and wiring[:2] in chosen else group
    return graph._replace(nodes=tuple(nodes))
