"""Runs an elementwise operation: broadcasting, outputs, and remembering all that for the next call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..devices.overlap import find_overlap
from ..devices.protocol import Device, out_of_memory
from ..devices.view import View, program
from ..kernels.dtypes import FLOAT32, FLOAT64, DType
from ..kernels.kernel import Kernel, Launch
from ..kernels.layout import Layout
from ..kernels.map import Map, Operands
from .operands import Kind, as_scalar, broadcast_shapes, check_dtype, check_out, result_device, safe_from

_REMEMBERED = 4096
_new = tuple.__new__


class Definition(NamedTuple):
    """An operation traced for certain kinds of operands. Its arrays are the inputs and then the outputs."""

    map: Map
    #: The dtype that each number among the operands is converted to.
    scalars: Sequence[DType]
    results: Sequence[DType]


class Recipe(NamedTuple):
    """All of a call that depends on layouts alone."""

    device: Device
    definition: Definition
    kernel: Kernel | None
    program: Any
    launch: Launch | None
    #: The layout and the size in bytes of each output.
    outputs: Sequence[tuple[Layout, int]]
    #: Whether Python's own packing converts the numbers.
    takes_plain_numbers: bool


class Operation(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self._definitions: dict[Any, Definition] = {}
        self.recipes: dict[Any, Recipe] = {}

    @abstractmethod
    def define(self, kinds: Sequence[Kind], outs: Sequence[DType] | None) -> Definition:
        """Trace the operation; with `outs` its results are stored in those dtypes."""

    def recipe(self, operands: Sequence[Any], outs: Sequence[View] | None) -> Recipe:
        views = [operand for operand in operands if type(operand) is View]
        device = result_device(views)
        kinds = tuple(operand.layout.dtype if type(operand) is View else type(operand) for operand in operands)
        out_dtypes = None if outs is None else tuple(out.layout.dtype for out in outs)
        if (kinds, out_dtypes) not in self._definitions:
            self._definitions[kinds, out_dtypes] = self.define(kinds, out_dtypes)
        definition = self._definitions[kinds, out_dtypes]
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
        parts = definition.map.plan([Operands([*(view.layout.broadcast(shape) for view in views), *outputs])])
        kernel, launch = parts[0][:2] if parts else (None, None)
        return Recipe(
            device,
            definition,
            kernel,
            kernel and program(device, kernel),
            launch,
            [(layout, layout.nbytes or 1) for layout in outputs],
            all(dtype in (FLOAT32, FLOAT64) for dtype in definition.scalars),
        )

    def __call__(self, operands: Sequence[Any], outs: Sequence[View] | None = None) -> Sequence[View]:
        """`operands` are numbers and views of one device."""
        if outs is not None:
            if len(outs) > 1 and find_overlap(outs):
                raise ValueError(f"the outputs of {self.name} share memory, expected separate ones")
            operands = [safe_from(item, outs) if type(item) is View else item for item in operands]
        key = key_of(operands), outs and tuple([(out.layout, out.writeable) for out in outs])
        recipe = self.recipes.get(key)
        if recipe is None:
            if len(self.recipes) >= _REMEMBERED:
                self.recipes.clear()
            recipe = self.recipes[key] = self.recipe(operands, outs)
        device, definition, _, compiled, launch, outputs, is_plain = recipe
        scalars = b""
        if definition.scalars:
            numbers = [item for item in operands if type(item) is not View]
            if not is_plain:
                numbers = [as_scalar(number, dtype, self.name) for number, dtype in zip(numbers, definition.scalars)]
            scalars = definition.map.pack(numbers)
        if outs is None:
            outs = [_new(View, (device, device.allocate(nbytes), layout, True)) for layout, nbytes in outputs]
        if launch is not None:
            buffers = [item[1] for item in (*operands, *outs) if type(item) is View]
            device.bind(compiled, launch, buffers, scalars)()
        return outs


def key_of(operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([(item[0], item[2]) if type(item) is View else type(item) for item in operands])
