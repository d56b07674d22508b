"""Runs launches on traced values, one element at a time, as the evaluator runs them on numbers.

What comes out is one graph for all of them, in which views cost nothing. It has their bits, since it has their
operations in their order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ..dtypes import INT32, INT64, DType
from ..ir.graph import Value, ordered
from ..ir.rewrite import Rewriter
from ..ir.trace import BLOCK, Slot
from ..layout import Layout
from .base import Definition
from .contract import Contract, Factor
from .fuse import can_fuse
from .map import Map
from .reduce import POSITION, Reduce, lanes_for, split_axes


class CannotUnroll(Exception):
    """The place that a launch reads or writes depends on values."""


class Arrays(Protocol):
    """A launch's arrays and scalars. Offsets count elements."""

    def load(self, slot: Slot, offset: int) -> Value: ...

    def store(self, slot: Slot, offset: int, value: Value) -> None: ...

    def scalar(self, position: int) -> Value: ...


def offsets(layout: Layout) -> list[int]:
    """Of each element, in C order."""
    found = np.zeros((), INT64)
    for length, stride in zip(layout.shape, layout.strides):
        found = found[..., None] + np.arange(length) * stride
    return found.reshape(-1).tolist()


def unrolled_size(definition: object, layouts: Sequence[Layout], settings: tuple[int, ...]) -> float:
    """About how many operations there would be, before equal ones are shared."""
    if not (isinstance(definition, Definition) and can_fuse(definition)):
        return math.inf
    size = layouts[definition.streams[0].index].size
    depth = settings[2] if isinstance(definition, Contract) else 0
    return max(size, layouts[-1].size) * (len(definition.nodes) + depth)


def unroll(
    definition: Definition, layouts: Sequence[Layout], settings: tuple[int, ...], arrays: Arrays, rewriter: Rewriter
) -> None:
    launch = _Launch(definition, arrays, rewriter)
    if isinstance(definition, Reduce):
        launch.reduce(definition, layouts, settings)
    elif isinstance(definition, Contract):
        launch.contract(definition, layouts, settings)
    else:
        assert isinstance(definition, Map)
        trace, number = definition.trace, launch.number
        launch.map(layouts, lambda at: {trace.start: number(at - at % BLOCK), trace.lane: number(at % BLOCK, INT32)})


class _Launch:
    def __init__(self, definition: Definition, arrays: Arrays, rewriter: Rewriter) -> None:
        self._definition, self._arrays, self._rewriter = definition, arrays, rewriter

    def number(self, number: float, dtype: DType = INT64) -> Value:
        return self._rewriter.make("const", dtype, detail=dtype.type(number))

    def _computer(self, roots: Sequence[Value]) -> Callable[[dict[Value, Value], dict[Slot, int]], list[Value]]:
        """Gives the roots from the skeleton's variables, and the offset in each stream."""
        nodes, arrays, like = ordered(roots), self._arrays, self._rewriter.like

        def compute(values: dict[Value, Value], places: dict[Slot, int]) -> list[Value]:
            for node in nodes:
                if node.op == "load":
                    values[node] = arrays.load(node.detail, places[node.detail])
                elif node.op == "gather":
                    if (index := values[node.args[0]]).op != "const":
                        raise CannotUnroll
                    values[node] = arrays.load(node.detail, int(index.detail))
                elif node.op == "scalar":
                    values[node] = arrays.scalar(node.detail)
                elif node not in values:
                    values[node] = like(node, [values[arg] for arg in node.args])
            return [values[root] for root in roots]

        return compute

    def _places(self, layouts: Sequence[Layout]) -> list[dict[Slot, int]]:
        streams = self._definition.streams
        return [dict(zip(streams, each)) for each in zip(*(offsets(layouts[stream.index]) for stream in streams))]

    def map(self, layouts: Sequence[Layout], variables: Callable[[int], dict[Value, Value]]) -> None:
        outputs = self._definition.outputs
        compute = self._computer([value for _, value in outputs])
        for at, places in enumerate(self._places(layouts)):
            for (slot, _), value in zip(outputs, compute(variables(at), places)):
                self._arrays.store(slot, places[slot], value)

    def contract(self, contract: Contract, layouts: Sequence[Layout], settings: tuple[int, ...]) -> None:
        row_axes, k_axes, part_depth = settings
        a, b = Factor.of(layouts[0], row_axes, k_axes), Factor.of(layouts[1], k_axes)
        if part_depth < a.inner.size:
            raise CannotUnroll
        factors = []
        for table, raw, widened, factor in zip(contract.factors, contract.raw, contract.widened, (a, b)):
            widen = self._computer([widened])
            values = [widen({raw: self._arrays.load(table, offset)}, {})[0] for offset in offsets(factor.whole)]
            factors.append(values)
        rows, depth, columns = a.outer.size, a.inner.size, b.inner.size
        make, dtype = self._rewriter.make, contract.compute

        def total(at: int) -> dict[Value, Value]:
            row, column = divmod(at, columns)
            result = self.number(0, dtype)
            for k in range(depth):
                x, y = factors[0][row * depth + k], factors[1][(row // rows * depth + k) * columns + column]
                if dtype.kind == "f":
                    result = make("fma", dtype, (x, y, result))
                else:
                    result = make("add", dtype, (make("mul", dtype, (x, y)), result))
            return {contract.sum: result}

        self.map(layouts, total)

    def reduce(self, reduce: Reduce, layouts: Sequence[Layout], axes: tuple[int, ...]) -> None:
        if not reduce.whole_rows:
            raise CannotUnroll
        rank = len(layouts[reduce.streams[0].index].shape)
        order = (*(axis for axis in range(rank) if axis not in axes), *sorted(axes))
        layouts = [x.permuted(order) if slot in reduce.streams else x for slot, x in zip(reduce.trace.slots, layouts)]
        (rows, length), places = split_axes(layouts[reduce.streams[0].index], len(axes)), self._places(layouts)
        load, finish = self._computer(reduce.loaded), self._computer([value for _, value in reduce.outputs])
        identity, compute = self._computer(reduce.identity)({}, {}), self._computer(reduce.combined)

        def combine(left: list[Value], right: list[Value]) -> list[Value]:
            return left if right is identity else compute(dict(zip([*reduce.left, *reduce.right], [*left, *right])), {})

        for row in range(rows):
            lanes = [identity] * lanes_for(length)
            for at in range(length):
                element = load({POSITION: self.number(at)}, places[row * length + at])
                lanes[at % len(lanes)] = combine(lanes[at % len(lanes)], element)
            for _ in range(2):
                lanes = list(map(combine, lanes[0::2], lanes[1::2]))
            while half := len(lanes) // 2:
                lanes = list(map(combine, lanes[:half], lanes[half:]))
            for (slot, _), value in zip(reduce.outputs, finish(dict(zip(reduce.total, lanes[0])), {})):
                self._arrays.store(slot, row, value)
