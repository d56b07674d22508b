"""The longer gradient formulas. In each, `g` is the gradient of the result `y`, and `x` is the input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...devices.runtime.view import allocate, unwrap
from ...kernels.dtypes import arithmetic
from ...kernels.layout import Layout, Shape
from ...matrix.functions import concatenate, where
from ...matrix.matrix import Matrix, wrap
from ...matrix.namespace import shapes, ufuncs
from ...matrix.namespace.making import arange, ones_like, zeros_like
from ...matrix.ops import selection
from ...matrix.ops.arithmetic import ADD, MAXIMUM, MINIMUM, MULTIPLY, Builtin
from ...matrix.ops.selection import Selection
from ...matrix.user_kernel import kernel


def wide(x: Matrix) -> Matrix:
    """16-bit floats as float32, and any others as they are."""
    return x.astype(arithmetic(x.dtype), copy=False)


def empty_like(x: Matrix) -> Matrix:
    """With the axes in the same order in memory, so that elementwise work on both is contiguous."""
    return wrap(allocate(x.device, unwrap(x).layout.dense_like(x.dtype)))


def _product_like(a: Matrix, b: Matrix, layout: Layout) -> Matrix:
    """`a @ b`, transposed in memory if the layout is, which saves a copy. The sums are the same either way."""
    return (b.mT @ a.mT).mT if abs(layout.strides[-1]) > abs(layout.strides[-2]) else a @ b


def matmul(g: Matrix, a: Matrix | None, b: Matrix | None, first: Layout, second: Layout) -> list[Matrix | None]:
    """Each operand is given only if the other needs its gradient."""
    to_a = to_b = None
    if len(first.shape) == len(second.shape) == 2:
        return [None if b is None else g @ b.T, None if a is None else _product_like(a.T, g, second)]
    if len(second.shape) <= 2:
        # The whole batch is just more rows.
        count, depth, columns = math.prod(first.shape[:-1]), first.shape[-1], math.prod(second.shape[1:])
        rows = g.reshape(count, columns)
        if b is not None:
            to_a = (rows @ b.reshape(depth, columns).T).reshape(first.shape)
        if a is not None:
            left = a.reshape(count, depth).T
            to_b = _product_like(left, rows, second) if len(second.shape) == 2 else (left @ rows).reshape(depth)
        return [to_a, to_b]
    is_vector = len(first.shape) == 1
    g = g[..., None, :] if is_vector else g
    if b is not None:
        to_a = g @ b.mT
    if a is not None:
        to_b = _product_like((a[None] if is_vector else a).mT, g, second)
    return [to_a, to_b]


_total_product = kernel(lambda g, y: g * y, reduce="sum")
_softmax_chain = kernel(lambda g, y, total: y * (g - total))


def softmax(g: Matrix, y: Matrix, axes: Any) -> Matrix:
    # The gradient and the total may nearly cancel, so the total is not rounded to 16 bits.
    result: Matrix = _softmax_chain(g, y, _total_product(wide(g), y, axis=axes, keepdims=True), out=empty_like(y))
    return result


_is_extreme = kernel(lambda x, y: (x == y) | (x != x))
_shared = kernel(lambda is_chosen, g, count: where(is_chosen, g / count, 0))
_over_radius = kernel(lambda g, x, y: g * (x / where(y == 0, math.inf, y)))


def _extreme(g: Matrix, x: Matrix, y: Matrix, axes: Shape, _: Shape) -> Matrix:
    """Equal values share the gradient."""
    is_chosen = _is_extreme(x.astype(y.dtype, copy=False), y)
    return _shared(is_chosen, g, is_chosen.sum(axes, "int32", keepdims=True))  # type: ignore[no-any-return]


def _before(x: Matrix) -> Matrix:
    """The product of all earlier elements along the first axis."""
    return concatenate([ones_like(x[:1]), x[:-1].cumprod(0)])


def _product(g: Matrix, x: Matrix, _: Matrix, axes: Shape, shape: Shape) -> Matrix:
    """The product of the others, without the division that a zero would spoil."""
    front = shapes.moveaxis(wide(x), axes, range(len(axes)))
    flat = front.reshape(math.prod(front.shape[: len(axes)]), *front.shape[len(axes) :])
    others = (_before(flat) * _before(flat[::-1])[::-1]).reshape(front.shape)
    return g * shapes.moveaxis(others, range(len(axes)), axes)


#: Each takes g and y with the reduced axes kept, x, the axes and the shape of x.
REDUCTIONS: dict[str, Callable[..., Matrix]] = {
    "sum": lambda g, x, y, axes, shape: g.broadcast_to(shape),
    "mean": lambda g, x, y, axes, shape: (wide(g) / math.prod(shape[axis] for axis in axes)).broadcast_to(shape),
    "max": _extreme,
    "min": _extreme,
    "prod": _product,
    "norm 1": lambda g, x, y, axes, shape: g * ufuncs.sign(x),
    "norm 2": lambda g, x, y, axes, shape: _over_radius(g, x, y),
    "norm inf": lambda g, x, y, axes, shape: _extreme(g, abs(x), y, axes, shape) * ufuncs.sign(x),
}


def _running_product(g: Matrix, x: Matrix, y: Matrix) -> Matrix:
    """`total[i] = g[i] + x[i + 1] * total[i + 1]`, solved by doubling the reach, times the product before i."""
    total, links, reach = wide(g), wide(x)[1:], 1
    while reach < len(x):
        total = concatenate([total[:-reach] + links * total[reach:], total[-reach:]])
        links, reach = links[:-reach] * links[reach:], 2 * reach
    return total * concatenate([ones_like(y[:1]), y[:-1]])


def _running_extreme(g: Matrix, x: Matrix, y: Matrix) -> Matrix:
    """Each result's gradient goes to the latest element that equals it."""
    g = wide(g).reshape(len(g), -1)
    rows, columns = (arange(n, device=g.device) for n in g.shape)
    sources = ufuncs.maximum.accumulate(where(_is_extreme(x, y).reshape(g.shape), rows[:, None], 0))
    ufuncs.add.at(total := zeros_like(g), (unwrap(sources), unwrap(columns)), g)
    return total.reshape(x.shape)


#: Along the first axis.
RUNNING: dict[str, Callable[..., Matrix]] = {
    "add": lambda g: wide(g)[::-1].cumsum(0)[::-1],
    "multiply": _running_product,
    "maximum": _running_extreme,
    "minimum": _running_extreme,
}


def _combined(scratch: Selection, first: Matrix, values: Matrix, operation: Builtin) -> Matrix:
    """For each index, what its place holds after starting at `first` and taking in all of its values."""
    selection.scatter(scratch, unwrap(first))
    selection.scatter(scratch, unwrap(values), operation)
    return wrap(selection.gather(scratch))


def _extreme_at(operation: Builtin) -> Callable[..., tuple[Matrix, Matrix]]:
    def formula(g: Matrix, old: Matrix, values: Matrix, scratch: Selection) -> tuple[Matrix, Matrix]:
        values = values.astype(old.dtype, copy=False)
        y = _combined(scratch, old, values, operation).astype(old.dtype, copy=False)
        keeps, wins = _is_extreme(old, y), _is_extreme(values, y)
        count = _combined(scratch, keeps.astype(g.dtype), wins.astype(g.dtype), ADD)
        return _shared(keeps, g, count), _shared(wins, g, count)

    return formula


def _product_at(g: Matrix, old: Matrix, values: Matrix, scratch: Selection) -> tuple[Matrix, Matrix]:
    """Zeros are counted and summed apart from the other factors, which is exact up to the second derivative."""
    is_zero, nothing = values == 0, zeros_like(g)
    factors, zeros = where(is_zero, 1, wide(values)), where(is_zero, values, 0)
    product = _combined(scratch, ones_like(g), factors, MULTIPLY)
    count, total = (_combined(scratch, nothing, x.astype(g.dtype), ADD) for x in (is_zero, zeros))

    def with_zeros(product: Matrix, count: Matrix, total: Matrix) -> Any:
        return where(count == 0, product, where(count == 1, product * total, 0))

    return g * with_zeros(product, count, total), g * old * with_zeros(
        product / factors, count - is_zero, total - zeros
    )


#: For `ufunc.at`. Each takes g and the old value for each index, the values, and the same indices into spare memory.
#: It gives the gradients of the old values and of the values.
COMBINED: dict[str, Callable[..., tuple[Matrix, Matrix]]] = {
    "maximum": _extreme_at(MAXIMUM),
    "minimum": _extreme_at(MINIMUM),
    "multiply": _product_at,
}
