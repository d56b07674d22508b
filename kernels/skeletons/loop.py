"""The loop skeleton: independent tasks, each of which takes steps in order and writes at offsets that it computes.

A step does the same to each of a task's columns, and reads all that it needs before it writes. No task or column may
write a place that another uses. So there are no atomics, and the result is the same on every device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codegen.dialects import stored_type, value_type
from ..codegen.render import Printer
from ..dtypes import FLOAT64, INT64, Array
from ..ir.convert import narrow
from ..ir.evaluate import Evaluator, gather, raw_array
from ..ir.graph import Value, ordered
from ..ir.trace import Slot, Table, Trace
from ..kernel import GROUP_SIZE, Job, Kernel, Launch, Schedule
from ..layout import Layout
from .base import READS, WRITES, Definition, PlannedLaunch, common_macros
from .map import CHUNK, Leaves, declare_arrays

#: The most steps of a task in one launch on a GPU. Drivers end longer loops, and llvmpipe does so silently.
MOST_STEPS = 4096
_STRIP = 4096
_EVALUATOR_ELEMENTS = 1 << 18

#: Runs a whole launch with NumPy's own functions, from the addresses, the number of tasks and the int64 scalars.
Shortcut = Callable[[Sequence[int], int, list[int]], None]


class Carried(NamedTuple):
    """An element that a loop of one task keeps in a register: it is loaded before the steps and stored after them."""

    table: Table
    offset: int
    #: A variable for what a load would give at the start of a step, and the same at the step's end.
    before: Value
    after: Value


class LoopTrace(Trace):
    """Its arrays are all tables. Without `has_columns`, a task has one column."""

    def __init__(self, *, has_columns: bool = False) -> None:
        super().__init__()
        self.has_columns = has_columns
        self.task, self.step, column = (Value("variable", INT64, detail=name) for name in ("task", "step", "column"))
        self.column: Value | int = column if has_columns else 0
        #: Where it holds, the task ends. It is tested before `skip`, which ends only the step; neither has the column.
        self.stop: Value | None = None
        #: Hints: an array, and the offset of columns that a later step or task will use. It need not be in range.
        self.prefetch: list[tuple[Table, Value]] = []
        self.writes: list[tuple[Table, Value, Value]] = []
        self.carried: list[Carried] = []
        #: The loads that no write changes and that are always in range, so that they can come before the steps.
        self.fixed: set[Value] = set()

    def write(self, table: Table, offset: Value, value: Value) -> None:
        self.writes.append((table, offset, narrow(value, table.dtype)))


class Loop(Definition):
    """The settings of a launch are the numbers of tasks, steps and columns.

    Its kernels' variant is for a multiple of 16 columns.
    """

    trace: LoopTrace

    def __init__(self, trace: LoopTrace, shortcut: Shortcut | None = None) -> None:
        """The evaluator pays Python's cost at each step, so a loop with few tasks and many steps needs a shortcut."""
        super().__init__(trace)
        self.shortcut = shortcut

    def _roots(self) -> list[Value]:
        trace = self.trace
        written = [value for _, offset, stored in trace.writes for value in (offset, stored)]
        return [*(x for x in (trace.stop, trace.skip) if x is not None), *written, *(x.after for x in trace.carried)]

    def _special_access(self) -> dict[Slot, int]:
        tables = [table for table, _, _ in self.trace.writes] + [each.table for each in self.trace.carried]
        return dict.fromkeys(tables, READS | WRITES)

    def _new_kernel(self, strided: tuple[bool, ...], variant: bool) -> Kernel:
        return _LoopKernel(self, variant)

    def plan_one(
        self, layouts: Sequence[Layout], settings: tuple[int, ...], schedule: Schedule
    ) -> PlannedLaunch | None:
        tasks, steps, columns = settings
        if 0 in settings:
            return None
        width = min(columns, _STRIP) if schedule == "cpu" else 1
        per_group = max(CHUNK // (steps * width), 1) if schedule == "cpu" else GROUP_SIZE["gpu"]
        is_cpu = schedule == "cpu"
        groups = -(-tasks // per_group) * -(-columns // width) if is_cpu else -(-tasks * columns // per_group)
        job = Job(groups, (*settings, width, per_group), ())
        launch = Launch([job], len(self.trace.slots), tasks * steps * (columns + 2), steps if schedule == "gpu" else 0)
        return PlannedLaunch(self.kernel(None, is_cpu and columns % 16 == 0), launch, [0])


class _LoopKernel(Kernel):
    def __init__(self, definition: Loop, in_sixteens: bool) -> None:
        self._in_sixteens = in_sixteens
        self._trace, self._shortcut = (trace := definition.trace), definition.shortcut
        self._exits = [(x, word) for x, word in ((trace.stop, "break"), (trace.skip, "continue")) if x is not None]
        self._written = [value for _, offset, stored in trace.writes for value in (offset, stored)]
        self._nodes = definition.nodes
        super().__init__(any(node.dtype == FLOAT64 for node in self._nodes))

    def source(self, dialect: str, schedule: Schedule) -> str:
        trace, printer = self._trace, Printer(dialect)
        hints = trace.prefetch if dialect == "c" else []
        nodes = ordered([*self._nodes, *(offset for _, offset in hints)])
        by_step: set[Value] = set()
        by_column: set[Value] = set()
        for node in nodes:
            if (node.op in ("variable", "gather") and node not in trace.fixed) or not by_step.isdisjoint(node.args):
                by_step.add(node)
            if node is trace.column or not by_column.isdisjoint(node.args):
                by_column.add(node)
        # What a condition does not need is read only after it, so a step that is left out reads nothing of its own.
        per_step, left = [], by_step - by_column
        for condition, word in self._exits:
            needed = [node for node in ordered([condition]) if node in left]
            per_step += [*printer.declare(needed), f"if ({printer.name(condition)}) {word};"]
            left -= set(needed)
        holes = {
            "arrays": declare_arrays(trace.slots, ()),
            "per_job": printer.declare(node for node in nodes if node not in by_step),
            "before_steps": [
                f"{value_type(x.before.dtype)} {x.before.detail} = a{x.table.index}[{x.offset}];" for x in trace.carried
            ],
            "after_steps": [
                f"a{x.table.index}[{x.offset}] = ({stored_type(x.table.dtype)}){x.before.detail};"
                for x in trace.carried
            ],
            "per_step": per_step
            + printer.declare(node for node in nodes if node in left)
            + [f"FETCH_COLUMNS(a{table.index}, {printer.name(offset)})" for table, offset in hints],
            "body": printer.declare(node for node in nodes if node in by_column)
            + [
                printer.store(f"a{table.index}[{printer.name(offset)}]", stored_type(table.dtype), value)
                for table, offset, value in trace.writes
            ]
            + [f"{x.before.detail} = {printer.name(x.after)};" for x in trace.carried],
        }
        defines = {
            "ARRAYS": len(trace.slots),
            "HAS_STEPS": trace.step in by_step or bool(trace.carried),
            "IN_SIXTEENS": self._in_sixteens and dialect == "c",
            "HAS_COLUMNS": trace.has_columns,
        }
        return printer.fill(["loop.c"], defines, holes, common_macros(self, schedule))

    def evaluate(self, launch: Launch, addresses: Sequence[int], scalars: bytes) -> None:
        trace, (tasks, steps, columns) = self._trace, launch.jobs[0].words[:3]
        if self._shortcut is not None:
            self._shortcut(addresses, tasks, np.frombuffer(scalars, INT64).tolist())
            return
        leaves, body = (
            Leaves(trace, (), addresses, scalars),
            Evaluator([*self._written, *(x.after for x in trace.carried)]),
        )
        exits = [(Evaluator([condition]), word) for condition, word in self._exits]
        variables: dict[Any, Any] = {trace.column: np.arange(columns)}
        variables |= {x.before: gather(addresses[x.table.index], x.table.dtype, x.offset) for x in trace.carried}
        leaves.variables = variables
        for first in range(0, tasks, slab := max(_EVALUATOR_ELEMENTS // columns, 1)):
            running = np.arange(first, min(first + slab, tasks))[:, None]
            for step in range(steps):
                variables |= {trace.task: running, trace.step: step}
                for condition, word in exits:
                    if (active := variables[trace.task]).size:
                        variables[trace.task] = active[~np.broadcast_to(condition(leaves)[0], active.shape)[:, 0]]
                        running = variables[trace.task] if word == "break" else running
                if not running.size:
                    break
                if variables[trace.task].size:
                    results = body(leaves)
                    for (table, _, _), offsets, values in zip(trace.writes, results[::2], results[1::2]):
                        _store(addresses[table.index], table, *np.broadcast_arrays(offsets, values))
                    variables |= zip((x.before for x in trace.carried), results[len(self._written) :])
        for table, offset, before, _ in trace.carried:
            _store(addresses[table.index], table, *np.broadcast_arrays(offset, variables[before]))


def _store(address: int, table: Table, offsets: Array, values: Array) -> None:
    low, high = int(offsets.min()), int(offsets.max())
    target = raw_array(address + low * table.dtype.itemsize, Layout.dense(table.dtype, (high - low + 1,)))
    target[offsets - low] = values.astype(target.dtype)
