"""What the built-in layers share: checks on their arrays, and new arrays that lie as others do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...devices.interop.foreign import is_device_array, view_of
from ...devices.protocol import Device
from ...devices.reproducible import WithoutGemm
from ...devices.runtime import listening
from ...devices.runtime.checks import check_same_device
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import FLOATS, as_dtype
from ...kernels.layout import Shape
from ...kernels.math.random import step_key
from ...matrix.matrix import Matrix, Parameter, wrap
from ...matrix.ops import indexing, selection
from ...matrix.ops.operands import near_enough
from ...transforms import trees
from ...transforms.gradients.formulas import empty_like as empty_like
from ...transforms.gradients.formulas import wide as wide
from ...transforms.gradients.steps import step
from ...transforms.gradients.tape import Backward

#: The name and the shape of each weight.
WeightShapes: TypeAlias = Iterable[tuple[str, list[Any]]]

_LAYOUTS = ("NCHW", "NHWC")


def as_input(x: Any, argument: str, like: Matrix | None, *, any_float: bool = False) -> Matrix:
    """A float Matrix that shares the array's memory, with the device of `like` and, unless `any_float`, its dtype."""
    near = listening.current.device if like is None else like.device
    view = view_of(near_enough(x, argument, near), argument, near)
    as_dtype(view.layout.dtype, FLOATS, argument)
    if like is not None:
        check_same_device(view, argument, unwrap(like), "the layer")
        if view.layout.dtype != like.dtype and not any_float:
            raise TypeError(f"{argument}: got dtype {view.layout.dtype}, expected {like.dtype}; convert it with astype")
        if view.device is not like.device and type(like.device) is WithoutGemm:
            # A weight's gradient is a product of an input and a gradient alone, so they must rule out vendors too.
            return wrap(view._replace(device=like.device))
    return x if type(x) is Matrix else wrap(view)


def input_of(layer: object, x: Any, like: Matrix | None = None) -> Matrix:
    return as_input(x, f"the input of {type(layer).__name__}", like)


def as_operands(x: Any, weight: Any, names: tuple[str, str] = ("x", "weight")) -> tuple[Matrix, Matrix]:
    """Of one dtype and device, which the first Matrix among them sets."""
    if isinstance(weight, Matrix) or not isinstance(x, Matrix):
        weight = as_input(weight, names[1], None)
        return as_input(x, names[0], weight), weight
    return as_input(x, names[0], None), as_input(weight, names[1], x)


def as_beside(array: Any, argument: str, other: Matrix, other_argument: str) -> Matrix:
    """A Matrix of any dtype that shares the array's memory, on the device of another."""
    view = view_of(near_enough(array, argument, other.device), argument, other.device)
    as_dtype(view.layout.dtype, argument=argument)
    check_same_device(view, argument, unwrap(other), other_argument)
    return wrap(view)


def check_broadcast(array: Matrix, argument: str, shape: Shape) -> None:
    indexing.broadcast_to(unwrap(array), shape, argument)


def counting(like: Matrix, count: int) -> Matrix:
    """0, 1, 2, ..., made on the device of another array."""
    return wrap(indexing.counting(like.device, count))


def taken(x: Matrix, axis: int, indices: Matrix) -> Matrix:
    """`take` for indices that are known to be in range, which saves the wait for their check."""
    return wrap(selection.gather(selection.select(unwrap(x), (*[slice(None)] * axis, unwrap(indices)))))


def as_arguments(tree: Any, argument: str, near: Callable[[], Device | None]) -> Any:
    """With other libraries' arrays as Matrix objects that share their memory. Host memory goes to the `near` device."""

    def converted(item: Any) -> Any:
        if isinstance(item, Matrix) or not (isinstance(item, np.ndarray) or is_device_array(item)):
            return item
        device = near() or listening.current.device
        view = view_of(near_enough(item, argument, device), argument, device)
        as_dtype(view.layout.dtype, argument=argument)
        return wrap(view)

    return trees.mapped(converted, tree)


def with_rule(
    forward: Callable[[], Any], inputs: Sequence[Any], backward: Backward, keep: Any = (), *, keeps_result: bool = False
) -> Matrix:
    """The result of `forward`, whose operations no tape sees. `backward` stands for them, as `step` describes."""
    return step(forward, inputs, backward, keep, keeps_results=keeps_result)  # type: ignore[no-any-return]


def new_parameter(shape: Shape, dtype: object, device: str | Device | None) -> Parameter:
    parameter = Parameter.zeros(shape, dtype, device)
    add_gradient(parameter)
    return parameter


def add_gradient(parameter: Parameter) -> None:
    """Give it the array that a backward pass overwrites."""
    parameter.grad = Matrix.zeros(parameter.shape, parameter.dtype, parameter.device)


def draw_uniform(parameter: Parameter, bound: float, key: int, number: int) -> None:
    """`number` tells the parameters of one layer apart."""
    options: dict[str, Any] = {"dtype": parameter.dtype, "device": parameter.device}
    parameter[...] = Matrix.uniform(parameter.shape, -bound, bound, seed=step_key(key, number), **options)


def draw_weights(weight: Parameter, bias: Parameter | None, key: int) -> None:
    """PyTorch's default: uniform within one over the square root of the fan-in."""
    for number, parameter in enumerate((weight, bias)):
        if parameter is not None:
            draw_uniform(parameter, 1 / math.sqrt(math.prod(weight.shape[1:])), key, number)


def check_layout(layout: object) -> str:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise ValueError(f"layout: got {layout!r}, expected 'NCHW' or 'NHWC'")
    return layout


def channels_last(x: Matrix, layout: str) -> Matrix:
    return x if layout == "NHWC" else x.transpose(0, *range(2, x.ndim), 1)


def from_channels_last(x: Matrix, layout: str) -> Matrix:
    """A view: an NCHW result still lies channels-last in memory, which suits the next layer."""
    return x if layout == "NHWC" else x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
