"""The gradient of an elementwise operation is another one, derived from its traced graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ...devices.runtime.view import View, unwrap
from ...kernels.dtypes import FLOATS, DType, arithmetic
from ...kernels.ir.differentiate import gradients, nodes_down_to, substituted
from ...kernels.ir.graph import Value, cast
from ...kernels.ir.trace import Trace
from ...kernels.kernel import MAX_ARRAYS
from ...kernels.skeletons.map import Map
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops.elementwise import Operation, TracedOperation
from ...matrix.ops.operands import Kind


class _Derived(Operation):
    """Computes some roots of a graph. Its operands stand for the given nodes, and so always have the same kinds."""

    def __init__(
        self, leaves: Sequence[Value], numbers: Sequence[DType], roots: Sequence[Value], dtypes: Sequence[DType]
    ) -> None:
        super().__init__("a gradient")
        self._leaves, self._numbers, self._roots, self._dtypes = leaves, numbers, roots, dtypes

    def define(self, kinds: Sequence[Kind], outs: Sequence[DType] | None) -> TracedOperation:
        trace = Trace()
        loaded = [
            trace.scalar(leaf.dtype) if isinstance(kind, type) else trace.stream(kind).load()
            for leaf, kind in zip(self._leaves, kinds)
        ]
        values = substituted(self._roots, {leaf: cast(value, leaf.dtype) for leaf, value in zip(self._leaves, loaded)})
        for value, dtype in zip(values, self._dtypes):
            trace.stream(dtype).store(value)
        return TracedOperation(Map(trace), self._numbers, self._dtypes, loaded, values)


class Slopes:
    """How to find the gradients of some operands, from those of some results.

    It may read the operands, then the results, then the results' gradients. `reads` has the positions of those it does.
    """

    def __init__(
        self, traced: TracedOperation, wanted: Sequence[DType | None], given: Sequence[bool], stored: Sequence[bool]
    ) -> None:
        """`wanted` has the dtype of each operand's gradient. Results that are `stored` need not be computed again."""
        incoming = [Value("variable", value.dtype) for value in traced.values]
        seeds = [(value, g) for value, g, is_given in zip(traced.values, incoming, given) if is_given]
        found = gradients(seeds, traced.operands)
        roots = {at: root for at, root in enumerate(found) if root is not None and wanted[at] is not None}
        #: The operands whose gradient is that of a result as it is, with that result's position.
        self._passed = {at: n for at, root in roots.items() for n, g in enumerate(incoming) if root is g}
        roots = {at: root for at, root in roots.items() if at not in self._passed}

        everything = [*traced.operands, *traced.values, *incoming]
        usable = [*[True] * len(traced.operands), *stored, *given]
        # Where an operand is returned as it is, the first of its two positions serves.
        positions = {node: at for at, node in reversed(list(enumerate(everything))) if usable[at]}
        numbers = dict(zip((at for at, kind in enumerate(traced.kinds) if isinstance(kind, type)), traced.scalars))

        def plan(own: Sequence[int]) -> tuple[Sequence[int], list[int], Operation]:
            values = [roots[at] for at in own]
            reads = sorted(positions[node] for node in nodes_down_to(values, positions) if node in positions)
            leaves, scalars = [everything[at] for at in reads], [numbers[at] for at in reads if at in numbers]
            return own, reads, _Derived(leaves, scalars, values, [wanted[at] for at in own])  # type: ignore[misc]

        self._kernels = [plan(list(roots))] if roots else []
        if roots and len(set(self._kernels[0][1]) - numbers.keys()) + len(roots) > MAX_ARRAYS:
            self._kernels = [plan([at]) for at in roots]
        self.reads = {at for _, reads, _ in self._kernels for at in reads}
        self._count = len(traced.operands)

    def __call__(self, operands: Sequence[Any], results: Sequence[Any], incoming: Sequence[Any]) -> list[Matrix | None]:
        items = [unwrap(item) if isinstance(item, Matrix) else item for item in (*operands, *results, *incoming)]
        found: list[Matrix | None] = [
            incoming[self._passed[at]] if at in self._passed else None for at in range(self._count)
        ]
        for own, reads, operation in self._kernels:
            for at, view in zip(own, operation([items[at] for at in reads])):
                found[at] = wrap(view)
        return found


_known: WeakKeyDictionary[Map, dict[Any, Slopes]] = WeakKeyDictionary()


def slopes(
    traced: TracedOperation, wanted: Sequence[DType | None], given: Sequence[bool], stored: Sequence[bool]
) -> Slopes:
    known, key = _known.setdefault(traced.map, {}), (*wanted, *given, *stored)
    return known.get(key) or known.setdefault(key, Slopes(traced, wanted, given, stored))


def gradient_dtypes(operands: Sequence[Any], size: int) -> list[DType | None]:
    """A gradient that is yet to be summed over a broadcast is not rounded to 16 bits."""
    layouts = [item.layout if type(item) is View and item.layout.dtype in FLOATS else None for item in operands]
    return [x and (x.dtype if x.size == size and not x.may_repeat_elements else arithmetic(x.dtype)) for x in layouts]
