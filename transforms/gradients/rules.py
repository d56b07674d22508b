"""The gradient rule of each primitive. Rules are written in differentiable operations, which gives second derivatives.

A rule takes the call, ready to run, and its arguments, and runs it as a `step`. Its `backward` must not mention an
argument itself, which would keep that memory alive, but gets what it asked to keep.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime import memory
from ...devices.runtime.launch import launch
from ...devices.runtime.listening import unheard
from ...devices.runtime.view import View, allocate, unwrap
from ...kernels.dtypes import FLOATS, INT64, DType, arithmetic
from ...kernels.layout import Layout, Shape
from ...kernels.skeletons.base import Definition
from ...kernels.skeletons.reduce import Reduction
from ...matrix.functions import where
from ...matrix.io import transfer
from ...matrix.matrix import Matrix, wrap
from ...matrix.namespace.arguments import along
from ...matrix.namespace.shapes import moveaxis
from ...matrix.ops import indexing, loops, products, reductions, selection
from ...matrix.ops.arithmetic import ADD, Builtin
from ...matrix.ops.elementwise import Operation, TracedOperation
from ...matrix.ops.selection import Selection
from . import formulas
from .elementwise import gradient_dtypes, slopes
from .steps import followers, refuse, step

Run = Callable[[], Any]
Needs = Sequence[bool]

#: For each primitive: its rule, and a function that picks the views which it writes out of its arguments.
RULES: dict[Callable[..., Any], tuple[Callable[..., Any], Callable[..., Sequence[View]]]] = {}


def _rule(primitive: Any, written: Callable[..., Sequence[View]] = lambda *_, **__: ()) -> Callable[[Any], None]:
    return lambda rule: RULES.__setitem__(primitive, (rule, written))


def _first(target: View, *_: Any) -> Sequence[View]:
    return (target,)


def _only(dtypes: Sequence[DType | None], needs: Needs) -> list[DType | None]:
    return [dtype if is_needed else None for dtype, is_needed in zip(dtypes, needs)]


# Moving values


@_rule(memory.copy, _first)
def _copy(run: Run, target: View, source: View) -> Any:
    return step(run, [source], lambda _, g: [g], writes=[target])


def _overwrite(run: Run, target: View, _: Any) -> Any:
    return step(run, [], lambda *_: [], writes=[target])


_rule(memory.fill, _first)(_overwrite)
_rule(memory.upload, _first)(_overwrite)


@_rule(transfer.move)
def _move(run: Run, _: Device, source: View, __: Any) -> Any:
    home, dtype = source.device, source.layout.dtype
    return step(run, [source], lambda _, g: [Matrix(g, dtype, home)])


@_rule(indexing.concatenate)
def _concatenate(run: Run, views: Sequence[View], axis: Any) -> Any:
    shapes = [view.layout.shape for view in views]

    def backward(needs: Needs, g: Matrix) -> Sequence[Any]:
        cuts = itertools.pairwise(itertools.accumulate((shape[axis] for shape in shapes), initial=0))
        return [g[along(axis % g.ndim, slice(*cut))] if is_needed else None for cut, is_needed in zip(cuts, needs)]

    return step(run, views, backward)


def _written_slots(definition: Definition, views: Sequence[View], *_: Any, **__: Any) -> Sequence[View]:
    return [views[slot.index] for slot, _ in definition.outputs]


@_rule(launch, _written_slots)
def _launch(run: Run, definition: Definition, views: Sequence[View], *_: Any, **__: Any) -> Any:
    """A kernel that no rule stands for."""
    written = _written_slots(definition, views)
    if not written or any(view.layout.dtype in FLOATS for view in written):
        refuse(views, "this operation has no gradient, or no second one; write it with the functions of tercet.numpy")
    return step(run, [], lambda *_: [], writes=written)


# Arithmetic


@_rule(Operation.__call__, lambda _, __, outs=None: outs or ())
def _elementwise(run: Run, operation: Operation, operands: Sequence[Any], outs: Sequence[View] | None = None) -> Any:
    if not followers([item for item in operands if type(item) is View]):
        return step(run, [], lambda *_: [], writes=outs or ())
    dispatch = operation.dispatch_for(operands, outs)
    traced, layouts = dispatch.definition, [layout for layout, _ in dispatch.outputs]
    dtypes, numbers = gradient_dtypes(operands, layouts[0].size), [None if type(x) is View else x for x in operands]
    given = [layout.dtype in FLOATS for layout in layouts]
    # A result that was rounded to 16 bits is computed again.
    stored = [layout.dtype == value.dtype == own for layout, value, own in zip(layouts, traced.values, traced.results)]
    count, outputs = len(operands), len(layouts)

    def reads(needs: Needs) -> set[int]:
        return slopes(traced, _only(dtypes, needs), given, stored).reads

    def backward(needs: Needs, *arrays: Matrix | None) -> Sequence[Any]:
        incoming, kept, results = arrays[:outputs], arrays[outputs : outputs + count], arrays[outputs + count :]
        # Zeros stand in for a missing gradient, so that the same arrays are read as were kept.
        like = next(g for g in incoming if g is not None)
        incoming = tuple(
            Matrix.zeros(like.shape, layout.dtype, like.device) if g is None and is_float else g
            for g, layout, is_float in zip(incoming, layouts, given)
        )
        values = [number if array is None else array for array, number in zip(kept, numbers)]
        return slopes(traced, _only(dtypes, needs), given, stored)(values, results or [None] * outputs, incoming)

    return step(
        run,
        operands,
        backward,
        lambda needs: [item if at in reads(needs) else None for at, item in enumerate(operands)],
        keeps_results=lambda needs: not reads(needs).isdisjoint(range(count, count + outputs)),
        writes=outs or (),
    )


def _the_others(a: View, b: View) -> Callable[[Needs], Sequence[View | None]]:
    return lambda needs: [a if needs[1] else None, b if needs[0] else None]


@_rule(products.matmul, lambda _, __, out=None: () if out is None else (out,))
def _matmul(run: Run, a: View, b: View, out: View | None = None) -> Any:
    layouts = a.layout, b.layout

    def backward(needs: Needs, g: Matrix, a: Any, b: Any) -> Sequence[Any]:
        return formulas.matmul(g, a if needs[1] else None, b if needs[0] else None, *layouts)

    return step(run, [a, b], backward, _the_others(a, b), writes=() if out is None else [out])


@_rule(products.tensordot)
def _tensordot(run: Run, a: View, b: View, bias: View | None = None) -> Any:
    first, second = a.layout.shape, b.layout.shape
    depth, columns = math.prod(second[:-1]), second[-1]

    def backward(needs: Needs, g: Matrix, a: Any, b: Any) -> Sequence[Any]:
        rows = g.reshape(-1, columns)
        return [
            (rows @ b.reshape(depth, columns).T).reshape(first) if needs[0] else None,
            (a.reshape(-1, depth).T @ rows).reshape(second) if needs[1] else None,
            g,
        ]

    return step(run, [a, b, bias], backward, _the_others(a, b))


# Reductions


@_rule(reductions.reduce)
def _reduce(
    run: Run, reduction: Reduction, inputs: Sequence[View], axes: Shape, keepdims: bool = False, scalars: Any = ()
) -> Any:
    name, traced = reduction.meaning
    if not name:
        if any(slot.dtype in FLOATS for slot, _ in reduction.only.outputs):
            refuse(inputs, "this reduction has no gradient; write it with the functions of tercet.numpy")
        return step(run, [], lambda *_: [])
    shape, is_linear = inputs[0].layout.shape, name in ("sum", "mean")
    kept_shape = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    dtypes = gradient_dtypes(inputs, math.prod(shape))

    def backward(needs: Needs, g: Matrix, *kept: Matrix) -> Sequence[Any]:
        g, result = g.reshape(kept_shape), None if is_linear else kept[-1].reshape(kept_shape)
        if traced is None:
            return [formulas.REDUCTIONS[name](g, None if is_linear else kept[0], result, axes, shape)]
        arrays, numbers, wanted = iter(kept), iter(scalars), iter(_only(dtypes, needs))
        are_numbers = [isinstance(kind, type) for kind in traced.kinds]
        operands = [next(numbers if is_number else arrays) for is_number in are_numbers]
        g = formulas.REDUCTIONS[name](g, None if is_linear else _elements(traced, operands), result, axes, shape)
        own = slopes(traced, [None if is_number else next(wanted) for is_number in are_numbers], [True], [False])
        return [found for found, is_number in zip(own(operands, [None], [g]), are_numbers) if not is_number]

    return step(run, inputs, backward, () if is_linear and traced is None else inputs, keeps_results=not is_linear)


def _elements(traced: TracedOperation, operands: Sequence[Any]) -> Matrix:
    """The values that a user's kernel has reduced. They only tell which were the extreme ones."""
    views = [unwrap(item) for item in operands if isinstance(item, Matrix)]
    result = allocate(views[0].device, Layout.dense(traced.results[0], views[0].layout.shape))
    numbers = [item for item in operands if not isinstance(item, Matrix)]
    unheard(launch, traced.map, [*views, result], numbers)
    return wrap(result)


@_rule(reductions.softmax)
def _softmax(run: Run, view: View, axes: Shape) -> Any:
    return step(run, [view], lambda _, g, y: [formulas.softmax(g, y, axes)], keeps_results=True)


@_rule(loops.cumulative)
def _cumulative(run: Run, operation: Builtin, view: View, axis: int, _: DType) -> Any:
    name = operation.name

    def backward(_: Needs, *arrays: Matrix) -> Sequence[Any]:
        return [moveaxis(formulas.RUNNING[name](*(moveaxis(x, axis, 0) for x in arrays)), 0, axis)]

    return step(run, [view], backward, [] if name == "add" else [view], keeps_results=name != "add")


# Indexing. A gradient is laid out as its array is, so the same offsets name the same elements of it.


def _bare(chosen: Selection) -> Callable[[View, Matrix], Selection]:
    """The selection without its arrays, as a function that puts it on another."""
    (_, length, stride), rest = chosen.places, chosen[2:]
    return lambda base, numbers: Selection(base, loops.Places(unwrap(numbers), length, stride), *rest)


@_rule(selection.gather)
def _gather(run: Run, chosen: Selection) -> Any:
    on = _bare(chosen)

    def backward(_: Needs, g: Matrix, numbers: Matrix) -> Sequence[Any]:
        return [lambda region: selection.scatter(on(region, numbers), unwrap(g), ADD)]

    return step(run, [chosen.base], backward, [chosen.places.numbers])


def _scratch(layout: Layout, dtype: DType, device: Device) -> View:
    """Uninitialised memory with the strides of a layout."""
    low, high = (end // layout.dtype.itemsize for end in layout.extent)
    return allocate(device, Layout.dense(dtype, (high - low,))).reshaped(
        layout._replace(dtype=dtype), -low * dtype.itemsize
    )


def _last_writes(chosen: Selection) -> Matrix:
    """For each element, whether no later index has the same place."""
    device, rows = chosen.base.device, chosen.places.numbers.layout.size
    firsts = chosen._replace(base=_scratch(chosen.base.layout, INT64, device), columns=1, shape=(rows,))
    selection.scatter(firsts, order := indexing.counting(device, rows))
    is_last = wrap(selection.gather(firsts)) == wrap(order)
    return is_last[:, None].broadcast_to((rows, chosen.columns)).reshape(chosen.shape)


@_rule(selection.scatter, lambda chosen, *_: (chosen.base,))
def _scatter(run: Run, chosen: Selection, values: View, operation: Builtin | None = None) -> Any:
    on, name = _bare(chosen), operation.name if operation else "assign"
    values = indexing.without_leading_ones(values, len(chosen.shape))
    is_curved = name in formulas.COMBINED and bool(followers([values, chosen.base]))

    def backward(needs: Needs, region: Matrix, numbers: Matrix, *kept: Matrix) -> Sequence[Any]:
        own = on(unwrap(region), numbers)
        g = wrap(selection.gather(own))
        if name == "assign":
            selection.scatter(own, unwrap(Matrix.zeros((), g.dtype, g.device)))
            return [g if own.are_distinct or not needs[0] else where(_last_writes(own), g, 0)]
        if name not in formulas.COMBINED:
            return [g if name == "add" else -g]
        scratch = own._replace(base=_scratch(own.base.layout, arithmetic(g.dtype), g.device))
        to_old, to_values = formulas.COMBINED[name](g, kept[0], kept[1].broadcast_to(own.shape), scratch)
        selection.scatter(own, unwrap(to_old))
        return [to_values]

    kept = [chosen.places.numbers, *([selection.gather(chosen), values] if is_curved else [])]
    return step(run, [values], backward, kept, writes=[chosen.base], updates=True)
