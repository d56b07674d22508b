"""Cuts a long chain of operations into several loops over the same lanes, for the CPU.

In a body such as `exp` each operation waits for the one before it, and the processor cannot see far enough ahead to
start the next vector meanwhile. It overlaps the turns of a short loop well, and what passes between loops stays in its
fastest cache. No operation changes, so neither do the bits.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from ..ir.graph import Value, is_rare
from .dialects import value_type
from .render import Printer

#: Rough latencies in cycles, of operations on floats. Others take one, or none where they only rename.
_CYCLES = {"add": 3, "sub": 3, "mul": 3, "fma": 4, "div": 11, "sqrt": 14}
_LONG_CHAIN, _STAGE_CYCLES, _LEEWAY = 60, 30, 6
_MOST_NODES = 2000
#: Each value that passes between loops takes an array on the stack.
_MOST_CARRIED = 32


def _cycles(node: Value) -> int:
    is_free = node.op in ("bitcast", "load") or (node.op == "cast" and node.dtype == node.args[0].dtype)
    return 0 if is_free else _CYCLES.get(node.op, 1) if node.is_float else 1


class Stages:
    """`nodes` change with every lane. The last loop is the skeleton's own, and has the values of `results`.

    With `usual`, the code is for lanes in which no rare condition holds.
    """

    def __init__(self, nodes: Sequence[Value], results: Collection[Value], *, usual: bool = False) -> None:
        self._nodes, self._usual, own = nodes, usual, set(nodes)
        self._args = {
            node: [arg for arg in (node.args[2:] if usual and is_rare(node) else node.args) if arg in own]
            for node in nodes
        }
        self._users: dict[Value, list[Value]] = {node: [] for node in nodes}
        start: dict[Value, int] = {}
        for node in nodes:
            start[node] = max((start[arg] + _cycles(arg) for arg in self._args[node]), default=0)
            for arg in self._args[node]:
                self._users[arg].append(node)
        length = max(start.values(), default=0)
        self._last = length // _STAGE_CYCLES if length >= _LONG_CHAIN and len(nodes) <= _MOST_NODES else 0
        self._results = set(results)
        self._stage = {node: start[node] * (self._last + 1) // (length + 1) for node in nodes}
        if self._last:
            self._improve(start, length)
        self._carried = [node for node in nodes if self._later_loops(node)]
        self.are_several = self._last > 0 and len(self._carried) <= _MOST_CARRIED

    def _loops_using(self, node: Value) -> set[int]:
        return {self._stage[user] for user in self._users[node]} | ({self._last} if node in self._results else set())

    def _later_loops(self, node: Value) -> set[int]:
        """A plain load is repeated instead of being passed on. Stores come last, so it finds the same value."""
        return self._loops_using(node) - {self._stage[node]} if self._args[node] else set()

    def _improve(self, start: dict[Value, int], length: int) -> None:
        """Move nodes back and forth, as far as their timing allows, so that fewer values pass between the loops."""
        deadline: dict[Value, int] = {}
        for node in reversed(self._nodes):
            deadline[node] = min((deadline[user] - _cycles(node) for user in self._users[node]), default=length)

        def traffic(node: Value, stage: int) -> int:
            self._stage[node] = stage
            return sum(2 + len(loops) for each in {node, *self._args[node]} if (loops := self._later_loops(each)))

        for direction in (-1, 1, -1):
            for node in self._nodes[::direction]:
                times = start[node] - _LEEWAY, deadline[node] + _LEEWAY
                low, high = (time * (self._last + 1) // (length + 1) for time in times)
                low = max(low, 0, *(self._stage[arg] for arg in self._args[node] if self._args[arg]))
                high = min(high, self._last, *self._loops_using(node))
                choices = range(low, high + 1)[::direction] or [self._stage[node]]
                self._stage[node] = min(choices, key=partial(traffic, node))

    def early_loops(self, printer: Printer) -> list[str]:
        if not self.are_several:
            return []
        lines = [f"ALIGNED {value_type(node.dtype)} {printer.name(node)}s[LANES];" for node in self._carried]
        for stage in range(self._last):
            body = self._body(printer, stage)
            lines += ["STAGE_SIMD for (int lane = 0; lane < count; lane++) {", *(f"    {x}" for x in body), "}"]
        return lines

    def last_body(self, printer: Printer) -> list[str]:
        return self._body(printer, self._last) if self.are_several else printer.declare(self._nodes, usual=self._usual)

    def _body(self, printer: Printer, stage: int) -> list[str]:
        def is_computed(node: Value) -> bool:
            return self._stage[node] == stage if self._args[node] else stage in self._loops_using(node)

        taken = [node for node in self._carried if stage in self._later_loops(node)]
        return [
            *(f"const {value_type(n.dtype)} {printer.name(n)} = {printer.name(n)}s[lane];" for n in taken),
            *printer.declare(filter(is_computed, self._nodes), usual=self._usual),
            *(f"{printer.name(n)}s[lane] = {printer.name(n)};" for n in self._carried if self._stage[n] == stage),
        ]
