"""Runs an elementwise operation: broadcasting, outputs, and remembering all that for the next call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

from ...devices.protocol import Device, out_of_memory
from ...devices.runtime import listening
from ...devices.runtime.launch import LaunchPlan, prepare
from ...devices.runtime.overlap import find_overlap
from ...devices.runtime.view import View, new_view
from ...kernels.dtypes import FLOAT32, FLOAT64, DType
from ...kernels.ir.graph import Value
from ...kernels.layout import Layout
from ...kernels.skeletons.map import Map
from .operands import Kind, as_scalar, broadcast_shapes, check_dtype, check_out, result_device, safe_from

_REMEMBERED = 4096


class TracedOperation(NamedTuple):
    """An operation traced for certain kinds of operands. Its arrays are the inputs and then the outputs."""

    map: Map
    #: The dtype that each number among the operands is converted to.
    scalars: Sequence[DType]
    results: Sequence[DType]
    #: Each operand and each result in the graph, from which gradients are derived.
    operands: Sequence[Value]
    values: Sequence[Value]
    kinds: Sequence[Kind] = ()


class Dispatch(NamedTuple):
    """What a call does for operands of certain layouts. It is worked out once and cached."""

    device: Device
    definition: TracedOperation
    plan: LaunchPlan | None
    #: The layout and the size in bytes of each output.
    outputs: Sequence[tuple[Layout, int]]
    #: Whether the numbers can be packed as they are, without a range check or a rounding to 16 bits.
    takes_plain_numbers: bool


class Operation(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self._definitions: dict[Any, TracedOperation] = {}
        self._dispatches: dict[Any, Dispatch] = {}

    @abstractmethod
    def define(self, kinds: Sequence[Kind], outs: Sequence[DType] | None) -> TracedOperation:
        """Trace the operation; with `outs` its results are stored in those dtypes."""

    def traced(self, operands: Sequence[Any], outs: Sequence[View] | None = None) -> TracedOperation:
        kinds = tuple(operand.layout.dtype if type(operand) is View else type(operand) for operand in operands)
        out_dtypes = None if outs is None else tuple(out.layout.dtype for out in outs)
        if (kinds, out_dtypes) not in self._definitions:
            self._definitions[kinds, out_dtypes] = self.define(kinds, out_dtypes)._replace(kinds=kinds)
        return self._definitions[kinds, out_dtypes]

    def dispatch(self, operands: Sequence[Any], outs: Sequence[View] | None) -> Dispatch:
        views = [operand for operand in operands if type(operand) is View]
        device, definition = result_device(views), self.traced(operands, outs)
        shape = broadcast_shapes(self.name, [view.layout.shape for view in views])
        if outs is None:
            outputs = [Layout.dense(dtype, shape) for dtype in definition.results]
        else:
            shape = broadcast_shapes(self.name, [shape, outs[0].layout.shape])
            outputs = [out.layout for out in outs]
            for out, dtype in zip(outs, definition.results):
                check_out(self.name, out, shape, dtype)
        for layout in outputs:
            check_dtype(device, layout.dtype, self.name)
            if layout.nbytes > device.info.max_buffer:
                raise out_of_memory(device, layout.nbytes)
        return Dispatch(
            device,
            definition,
            prepare(definition.map, device, (*(view.layout.broadcast(shape) for view in views), *outputs)),
            [(layout, layout.nbytes or 1) for layout in outputs],
            all(dtype in (FLOAT32, FLOAT64) for dtype in definition.scalars),
        )

    def dispatch_for(self, operands: Sequence[Any], outs: Sequence[View] | None) -> Dispatch:
        """`dispatch` through its cache, whose key `__call__` builds in its own pass over the operands."""
        kinds = [x for item in operands for x in ((item.device, item.layout) if type(item) is View else (type(item),))]
        key = (*kinds, *(x for out in outs or () for x in (out.layout, out.writeable)))
        return self._dispatches.get(key) or self.dispatch(operands, outs)

    def __call__(self, operands: Sequence[Any], outs: Sequence[View] | None = None) -> Sequence[View]:
        """`operands` are numbers and views of one device. For small arrays this function is the whole cost."""
        if listening.tapes and not listening.current.is_inside:
            return listening.listener.call(Operation.__call__, self, operands, outs)  # type: ignore[no-any-return]
        kinds: list[Any] = []
        addresses, numbers = [], []
        for item in operands:
            if type(item) is View:
                kinds += item.device, item.layout
                addresses.append(item.buffer.address)
            else:
                kinds.append(type(item))
                numbers.append(item)
        for out in outs or ():
            kinds += out.layout, out.writeable
            addresses.append(out.buffer.address)
        dispatch = self._dispatches.get(key := tuple(kinds))
        if dispatch is None:
            if len(self._dispatches) >= _REMEMBERED:
                self._dispatches.clear()
            dispatch = self._dispatches[key] = self.dispatch(operands, outs)
        device, definition, plan, outputs, is_plain = dispatch
        if numbers and not is_plain:
            numbers = [as_scalar(number, dtype, self.name) for number, dtype in zip(numbers, definition.scalars)]
        scalars = definition.map.pack(numbers) if numbers else b""
        results = [*outs] if outs else []
        for layout, nbytes in () if outs else outputs:
            buffer = device.allocate(nbytes)
            results.append(new_view(device, buffer, layout))
            addresses.append(buffer.address)
        # A command is kept only for addresses that have passed the checks below.
        if plan is None or plan.run_again((*addresses, scalars)):
            return results
        if outs:
            if len(outs) > 1 and find_overlap(outs):
                raise ValueError(f"the outputs of {self.name} share memory, expected separate ones")
            safe = [safe_from(item, outs) if type(item) is View else item for item in operands]
            if not all(map(is_, safe, operands)):
                return self(safe, outs)
        plan.submit(device, [item for item in (*operands, *results) if type(item) is View], scalars)
        return results


listening.PRIMITIVES.append(Operation.__call__)
