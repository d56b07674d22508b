"""Lets a loop keep what is costly to compute, so that the loop for its gradient need not compute it again.

The two bodies were traced apart. A result is known to be the same in both if it has the same history.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ...devices.runtime.overlap import address_space
from ...devices.runtime.view import View
from ...kernels.layout import Layout
from ...kernels.skeletons.base import WRITES
from ...kernels.skeletons.contract import Contract
from ...kernels.skeletons.map import Map
from ..programs.graph import Graph, Node, Operand, Role
from ..programs.grouping import traits_of
from ..programs.simplify import simplified
from .body import Step

#: From so many operations for each element on, loading it is quicker than computing it.
_COSTLY = 24


class Traced(NamedTuple):
    step: Step
    values: Sequence[Any]
    closure: Sequence[View]


def _is_costly(node: Node) -> bool:
    if isinstance(node.work, Contract):
        return node.settings[2] >= _COSTLY
    return isinstance(node.work, Map) and traits_of(node.work).cost >= _COSTLY


def _costly_results(traced: Traced, inputs: Sequence[Operand], histories: dict[Hashable, int]) -> dict[int, Node]:
    """Each such node, by the number of its result's history. `inputs` are the carries and rows of the forward step."""
    graph, written = traced.step.graph, traced.step.written
    writes = Counter(operand.block for node in graph.nodes for operand in node.written)
    known: dict[int, Hashable] = {at: block.nbytes for at, block in enumerate(graph.blocks)}
    known |= {operand.block: object() for operand in (*traced.step.carries, *traced.step.rows, *traced.step.closure)}
    known |= {operand.block: ("input", at) for at, operand in enumerate(inputs)}
    outside = {x.block: view for x, view in zip(traced.step.closure, traced.closure) if x.block not in written}

    def history(operand: Operand) -> Hashable:
        if (view := outside.get(operand.block)) is not None:
            return address_space(view), view.buffer.address + operand.offset, operand.layout
        return known[operand.block], operand.offset, operand.layout

    found = {}
    for node in graph.nodes:
        key = node.work, node.settings, *(traced.values[at] for at in node.values), *map(history, node.operands)
        number = histories.setdefault(key, len(histories))
        known |= {x.block: ("result", number, at) for at, (x, access) in enumerate(node.uses) if access & WRITES}
        result, *others = node.written or [node.operands[0]]
        is_own = graph.blocks[result.block].role in (Role.TEMPORARY, Role.RESULT) and writes[result.block] == 1
        if _is_costly(node) and is_own and not others and graph.covers(result):
            found[number] = node
    return found


def _with_roles(graph: Graph, roles: Mapping[int, Role]) -> Graph:
    return graph._replace(blocks=tuple(x._replace(role=roles.get(at, x.role)) for at, x in enumerate(graph.blocks)))


def _whole(node: Node) -> Operand:
    ((block, _, layout),) = node.written
    return Operand(block, 0, Layout.dense(layout.dtype, (layout.size,)))


def with_residuals(forward: Traced, backward: Traced) -> tuple[Step, Step]:
    """The first step saves more, and the second takes as many more rows."""
    forward, backward = (x._replace(step=x.step._replace(graph=simplified(x.step.graph))) for x in (forward, backward))
    first, second, histories = forward.step, backward.step, dict[Hashable, int]()
    theirs = (*second.rows[: len(first.carries)], *second.rows[len(first.saved) :][: len(first.rows)])
    made = _costly_results(forward, (*first.carries, *first.rows), histories)
    again = _costly_results(backward, theirs, histories)
    again = {at: node for at, node in again.items() if at in made and second.graph.is_temporary(_whole(node).block)}
    dropped = set(again.values())
    graph = second.graph._replace(nodes=tuple(node for node in second.graph.nodes if node not in dropped))
    graph = simplified(_with_roles(graph, {_whole(node).block: Role.ARGUMENT for node in dropped}))
    used = {operand.block for node in graph.nodes for operand in node.operands}
    pairs = [(_whole(made[at]), _whole(node)) for at, node in again.items() if _whole(node).block in used]
    saving = _with_roles(first.graph, {saved.block: Role.RESULT for saved, _ in pairs})
    return (
        first._replace(graph=saving, residuals=tuple(saved for saved, _ in pairs)),
        second._replace(graph=graph, rows=(*second.rows, *(row for _, row in pairs))),
    )
