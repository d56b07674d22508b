"""A loop as the launches of its body, repeated. A counter on the device says which rows each turn takes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

from ...devices.protocol import Buffer, Command, Device
from ...devices.runtime import recording
from ...devices.runtime.memory import dense_copy, fill
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import INT64, RAW, UINT8
from ...kernels.ir.trace import Trace
from ...kernels.layout import Layout
from ...kernels.skeletons import basic
from ...kernels.skeletons.base import READS, WRITES
from ...kernels.skeletons.loop import Loop, LoopTrace
from ...kernels.skeletons.map import Map
from ..programs.graph import Block, Graph, Node, Operand, Role
from ..programs.program import InPython, Nested, Program, batched, compile_kernels
from ..programs.schedule import Limits, Schedule, schedule_of
from .body import Step

#: The most commands that are joined into one. A CUDA graph takes time to make in proportion to them.
_MOST_JOINED = {"cpu": 8192, "gpu": 512}
_COUNTER = Layout.dense(INT64, ())


@cache
def _taking(itemsize: int) -> Map:
    """Arrays: the row, all rows, and the counter. Scalar: the stride between rows."""
    trace = Trace()
    row, rows, counter = trace.stream(RAW[itemsize]), trace.table(RAW[itemsize]), trace.table(INT64)
    row.store(rows.load(counter.load(0) * trace.scalar(INT64) + trace.start + trace.lane))
    return Map(trace)


@cache
def _putting(itemsize: int) -> Loop:
    """The same the other way."""
    trace = LoopTrace(has_columns=True)
    row, rows, counter = trace.table(RAW[itemsize]), trace.table(RAW[itemsize]), trace.table(INT64)
    trace.write(rows, counter.load(0) * trace.scalar(INT64) + trace.column, row.load(trace.column))
    return Loop(trace)


@cache
def _counting() -> Map:
    trace = Trace()
    counter = trace.stream(INT64)
    counter.store(counter.load() + 1)
    return Map(trace)


@lru_cache(maxsize=64)
def turn_of(step: Step, values: int) -> Graph:
    """It has more blocks, for the counter and each stack of rows, and after so many values the stacks' strides."""
    own = {operand.block for operand in (*step.carries, *step.closure)}
    blocks = [x._replace(role=Role.FIXED if at in own else Role.TEMPORARY) for at, x in enumerate(step.graph.blocks)]
    counter = Operand(len(blocks), 0, _COUNTER)
    blocks.append(Block(0, _COUNTER.nbytes, Role.FIXED))
    before: list[Node] = []
    after: list[Node] = []
    for at, row in enumerate((*step.rows, *step.stacked)):
        # The graph must not depend on the length, so one row stands for them all, in a block that it does not fill.
        operands, size = (row, Operand(len(blocks), 0, row.layout), counter), row.layout.dtype.itemsize
        blocks.append(Block(0, row.layout.nbytes + 1, Role.FIXED))
        work, settings = (_taking(size), ()) if at < len(step.rows) else (_putting(size), (1, 1, row.layout.size))
        if row.layout.size:
            (before if at < len(step.rows) or row in step.saved else after).append(
                Node(work, 0, operands, (values + at,), settings)
            )
    handed_on = [
        Node(basic.copy(old.layout.dtype, old.layout.dtype), 0, (old, new))
        for old, new in zip(step.carries, step.next_carries)
        if new != old and old.layout.size
    ]
    return Graph(tuple(blocks), (*before, *step.graph.nodes, *handed_on, *after, Node(_counting(), 0, (counter,))))


@dataclass(frozen=True)
class Repeated(Nested):
    """Its arrays are those of the blocks named here, and then the arenas."""

    graph: Graph
    blocks: tuple[int, ...]
    length: int
    access: tuple[int, ...]

    @cached_property
    def runs_python(self) -> bool:  # type: ignore[override]
        return any(node.is_barrier for node in self.graph.nodes)

    @property
    def launches(self) -> int:  # type: ignore[override]
        return len(self.graph.nodes)

    def schedule(self, device: Device) -> Schedule:
        return schedule_of(self.graph, Limits.of(device))

    def commands(self, device: Device, arrays: Sequence[tuple[Buffer, Layout]], values: Sequence[Any]) -> list[Command]:
        buffers, count = [buffer for buffer, _ in arrays], len(self.blocks)
        program = Program(self.schedule(device), [device], values, dict(zip(self.blocks, buffers)), buffers[count:])
        turn = [command for _, command in program.commands]
        turns, most = max(_MOST_JOINED[device.info.schedule] // len(turn), 1), self.length
        if most <= turns:
            return turn * most
        steps = batched((device, command) for command in turn * turns)
        return [InPython(_repeat, steps, most // turns), *turn * (most % turns)]

    def __str__(self) -> str:
        return f"{self.length:,} times"


def _repeat(steps: Sequence[Command], count: int) -> None:
    for _ in range(count):
        for step in steps:
            step()


def strides_of(arrays: Sequence[View]) -> list[bytes]:
    return [struct.pack("<q", view.layout.strides[0]) for view in arrays]


def run_replayed(
    step: Step,
    values: Sequence[Any],
    device: Device,
    carries: Sequence[View],
    closure: Sequence[View],
    stacks: Sequence[View],
    length: int,
) -> list[View]:
    """`stacks` have the rows of the inputs, the outputs and what is saved. Gives the last carries."""
    graph, written = turn_of(step, len(values)), step.written
    schedule, state = schedule_of(graph, Limits.of(device)), list(map(dense_copy, carries))
    fill(counter := allocate(device, _COUNTER), 0)
    arenas = [allocate(device, Layout.dense(UINT8, (nbytes,))) for _, nbytes in schedule.arenas]
    first = len(step.graph.blocks)
    blocks = (*(operand.block for operand in (*step.carries, *step.closure)), *range(first, len(graph.blocks)))
    access = (
        *[READS | WRITES] * len(state),
        *(READS | WRITES * (operand.block in written) for operand in step.closure),
        READS | WRITES,
        *[READS] * len(step.rows),
        *[WRITES] * (len(stacks) - len(step.rows) + len(arenas)),
    )
    task, views = Repeated(graph, blocks, length, access), [*state, *closure, counter, *stacks, *arenas]
    values = [*values, *strides_of(stacks)]
    if recording.current.recorder is not None:
        recording.current.recorder.add(task, device, views, values)
        return state
    compile_kernels(schedule, [device])
    commands = task.commands(device, [(view.buffer, view.layout) for view in views], values)
    for run in batched((device, command) for command in commands):
        run()
    return state
