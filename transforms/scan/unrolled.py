"""A loop with a small body as one kernel, with its carries in registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ...devices.protocol import Device
from ...devices.runtime.launch import prepare
from ...devices.runtime.memory import copy, dense_copy
from ...devices.runtime.view import View, allocate
from ...kernels.dtypes import INT64, UINT8, DType, arithmetic
from ...kernels.ir.evaluate import raw_dtype
from ...kernels.ir.graph import TraceError, Value, ordered
from ...kernels.ir.rewrite import Rewriter
from ...kernels.ir.trace import Slot, Table
from ...kernels.kernel import MAX_ARRAYS
from ...kernels.layout import Layout
from ...kernels.skeletons.base import Definition
from ...kernels.skeletons.loop import MOST_STEPS, Carried, Loop, LoopTrace
from ...kernels.skeletons.unroll import CannotUnroll, unroll, unrolled_size
from ...matrix.ops.indexing import sliced
from ..programs.graph import ZERO, Node, Operand
from ..programs.schedule import Limits, schedule_of
from ..programs.simplify import simplified
from .body import Step
from .replayed import strides_of, turn_of

#: A replayed launch costs about as much as so many operations on single values.
_OPERATIONS_FOR_A_LAUNCH = 120
#: Past the first the compiler takes many seconds. The second is for a count made before equal ones are shared.
MOST_OPERATIONS, _MOST_ESTIMATED = 6000, 60_000
_MOST_PACKED_BYTES, _MOST_ARRAYS = 1 << 16, 256


class Unrolled(NamedTuple):
    """The carries and the closure are packed into one array, since OpenCL limits how many a kernel takes."""

    loop: Loop
    #: The offset of each block there, and their size together.
    places: dict[int, int]
    nbytes: int
    #: The loop's arrays are the stacks of rows, and then the packed array as each of these dtypes.
    dtypes: list[DType]


class _Machine:
    """Memory that holds traced values."""

    def __init__(self, step: Step, values: int) -> None:
        self.trace, self.rewriter = LoopTrace(), Rewriter()
        self.trace.most_arrays = _MOST_ARRAYS
        stacks = (*step.rows, *step.stacked)
        self.trace.scalars += [INT64] * (values + len(stacks))
        self._stacks = [(self.trace.table(x.layout.dtype), self._word(values + at)) for at, x in enumerate(stacks)]
        self._rows = {row.block: at for at, row in enumerate(step.rows)}
        self.places: dict[int, int] = {}
        self.nbytes = 0
        for operand in (*step.carries, *step.closure):
            self.places[operand.block] = self.nbytes
            self.nbytes += -(-operand.layout.nbytes // 8) * 8
        self.tables: dict[DType, Table] = {}
        self._changing = step.written | {old.block for old, new in zip(step.carries, step.next_carries) if new != old}
        #: By block and byte: a value, and the dtype that it was stored as.
        self._cells: dict[tuple[int, int], tuple[Value, DType]] = {}
        self._variables: dict[tuple[int, int], tuple[Value, DType]] = {}
        self._sizes: dict[int, int] = {}
        self.node: Node

    def _word(self, at: int) -> Value:
        return self._number(0) if at == ZERO else self.rewriter.make("scalar", INT64, detail=at)

    def _number(self, number: int, dtype: DType = INT64) -> Value:
        return self.rewriter.make("const", dtype, detail=dtype.type(number))

    def _cell(self, operand: Operand, offset: int) -> tuple[int, int]:
        size = operand.layout.dtype.itemsize
        if self._sizes.setdefault(operand.block, size) != size:
            raise CannotUnroll
        return operand.block, operand.offset + offset * size

    def _packed(self, cell: tuple[int, int], dtype: DType) -> tuple[Table, int]:
        table = self.tables.get(dtype) or self.tables.setdefault(dtype, self.trace.table(dtype))
        return table, (self.places[cell[0]] + cell[1]) // dtype.itemsize

    def _in_stack(self, at: int, offset: int) -> tuple[Table, Value]:
        (table, stride), make = self._stacks[at], self.rewriter.make
        start = make("mul", INT64, (self.rewriter.adopt(self.trace.step), stride))
        return table, make("add", INT64, (start, self._number(offset)))

    def _at_first(self, cell: tuple[int, int], dtype: DType) -> tuple[Value, DType]:
        """What a cell holds when the step begins."""
        block, byte = cell
        if block in self._rows:
            table, index = self._in_stack(self._rows[block], byte // dtype.itemsize)
            return self.rewriter.make("gather", table.raw_type, [index], table), table.dtype
        if block not in self.places:
            return self._number(0, arithmetic(raw_dtype(dtype))), dtype
        table, offset = self._packed(cell, dtype)
        if block in self._changing:
            value = self.rewriter.adopt(Value("variable", table.raw_type, detail=f"carried{len(self._variables)}"))
            self._variables[cell] = value, dtype
        else:
            self.trace.fixed.add(value := self.rewriter.make("gather", table.raw_type, [self._number(offset)], table))
        return value, dtype

    def _held(self, cell: tuple[int, int], dtype: DType) -> tuple[Value, DType]:
        return self._cells.get(cell) or self._cells.setdefault(cell, self._at_first(cell, dtype))

    def read(self, operand: Operand, offset: int, dtype: DType) -> Value:
        value, stored = self._held(self._cell(operand, offset), operand.layout.dtype)
        return value if stored == dtype else self.rewriter.reloaded(value, stored, dtype)

    def write(self, operand: Operand, offset: int, value: Value, dtype: DType) -> None:
        cell = self._cell(operand, offset)
        if operand.block in self.places:
            self._held(cell, operand.layout.dtype)
        self._cells[cell] = self.rewriter.reloaded(value, dtype, dtype), dtype

    def load(self, slot: Slot, offset: int) -> Value:
        return self.read(self.node.operands[slot.index], offset, slot.dtype)

    def store(self, slot: Slot, offset: int, value: Value) -> None:
        self.write(self.node.operands[slot.index], offset, value, slot.dtype)

    def scalar(self, position: int) -> Value:
        return self._word(self.node.values[position])

    def elements(self, operand: Operand) -> list[Value]:
        return [self.read(operand, offset, operand.layout.dtype) for offset in range(operand.layout.size)]

    def put(self, at: int, operand: Operand) -> None:
        self.trace.writes += [(*self._in_stack(at, n), value) for n, value in enumerate(self.elements(operand))]

    def finish(self) -> Loop:
        for cell, (before, dtype) in self._variables.items():
            value, stored = self._cells[cell]
            after = value if stored == dtype else self.rewriter.reloaded(value, stored, dtype)
            self.trace.carried.append(Carried(*self._packed(cell, dtype), before, after))
        return Loop(self.trace)


@lru_cache(maxsize=64)
def _unrolled(step: Step, values: int) -> tuple[Unrolled, int] | None:
    """With the number of its operations."""
    nodes, machine = simplified(step.graph).nodes, _Machine(step, values)
    sizes = [unrolled_size(node.work, [x.layout for x in node.operands], node.settings) for node in nodes]
    moved = sum(operand.layout.size for operand in (*step.carries, *step.stacked))
    if sum(sizes) > _MOST_ESTIMATED or moved > MOST_OPERATIONS or machine.nbytes > _MOST_PACKED_BYTES:
        return None
    stacked = list(enumerate(step.stacked, len(step.rows)))
    for at, operand in stacked:
        if operand in step.saved:
            machine.put(at, operand)
    for machine.node in nodes:
        work, _, operands, _, settings = machine.node
        assert isinstance(work, Definition)
        unroll(work, [operand.layout for operand in operands], settings, machine, machine.rewriter)
    for at, operand in stacked:
        if operand not in step.saved:
            machine.put(at, operand)
    for old, new in zip(step.carries, step.next_carries):
        for offset, value in enumerate(machine.elements(new)) if new != old else ():
            machine.write(old, offset, value, old.layout.dtype)
    loop = machine.finish()
    usual = ordered([*(value for *_, value in loop.trace.writes), *(x.after for x in loop.trace.carried)], usual=True)
    count = sum(node.op not in ("const", "variable", "bitcast") for node in usual)
    unrolled = Unrolled(loop, machine.places, machine.nbytes, list(machine.tables))
    return (unrolled, count) if len(loop.nodes) <= 2 * MOST_OPERATIONS else None


def unrolled_for(step: Step, values: int, device: Device) -> Unrolled | None:
    """None where replaying is faster, or is the only way to the device's own bits."""
    # An evaluator has a library's products, and would pay Python's cost for each single value.
    if device.info.memory == "host" and not device.info.exact:
        return None
    try:
        found = _unrolled(step, values)
    except (CannotUnroll, TraceError):
        return None
    if found is None or (device.info.memory == "opaque" and len(found[0].loop.trace.slots) > MAX_ARRAYS):
        return None
    launches = len(schedule_of(turn_of(step, values), Limits.of(device)).graph.nodes)
    return found[0] if found[1] <= min(launches * _OPERATIONS_FOR_A_LAUNCH, MOST_OPERATIONS) else None


def run_unrolled(
    unrolled: Unrolled,
    step: Step,
    values: Sequence[Any],
    device: Device,
    carries: Sequence[View],
    closure: Sequence[View],
    stacks: Sequence[View],
    length: int,
) -> list[View]:
    """As `run_replayed`."""
    loop, places, nbytes, dtypes = unrolled
    packed, operands = allocate(device, Layout.dense(UINT8, (nbytes,))), (*step.carries, *step.closure)
    parts = [packed.reshaped(operand.layout, places[operand.block]) for operand in operands]
    for part, view in zip(parts, (*carries, *closure)):
        copy(part, view)
    tables = [packed.reshaped(Layout.dense(dtype, (nbytes // dtype.itemsize,))) for dtype in dtypes]
    scalars = b"".join([*values, *strides_of(stacks)])
    most = MOST_STEPS if device.info.schedule == "gpu" else length
    for first in range(0, length, most) if loop.trace.slots else ():
        views = [*(sliced(stack, slice(first, first + most)) for stack in stacks), *tables]
        if plan := prepare(loop, device, tuple(view.layout for view in views), (1, min(most, length - first), 1)):
            plan.submit(device, views, scalars)
    written = step.written
    for operand, part, view in zip(step.closure, parts[len(carries) :], closure):
        if operand.block in written:
            copy(view, part)
    return list(map(dense_copy, parts[: len(carries)]))
