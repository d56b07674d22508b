"""What the built-in layers share: checks on their arrays, and new arrays that lie as others do."""

from __future__ import annotations

import math
from typing import Any

from ...devices.interop.foreign import view_of
from ...devices.protocol import Device
from ...devices.reproducible import WithoutGemm
from ...devices.runtime.checks import check_same_device, check_shape
from ...devices.runtime.view import allocate, unwrap
from ...kernels.dtypes import FLOATS, arithmetic, as_dtype
from ...kernels.layout import Shape
from ...kernels.math.random import step_key
from ...matrix.matrix import Matrix, Parameter, wrap

_LAYOUTS = ("NCHW", "NHWC")


def as_input(x: Any, argument: str, like: Matrix | None) -> Matrix:
    """A float Matrix that shares the array's memory, with the dtype and device of `like`."""
    view = view_of(x, argument, None if like is None else like.device)
    as_dtype(view.layout.dtype, FLOATS, argument)
    if like is not None:
        check_same_device(view, argument, unwrap(like), "the layer")
        if view.layout.dtype != like.dtype:
            raise TypeError(f"{argument}: got dtype {view.layout.dtype}, expected {like.dtype}; convert it with astype")
        if view.device is not like.device and type(like.device) is WithoutGemm:
            # A weight's gradient is a product of an input and a gradient alone, so they must rule out vendors too.
            return wrap(view._replace(device=like.device))
    return x if type(x) is Matrix else wrap(view)


def saved(layer: object, name: str) -> Any:
    if name not in vars(layer):
        raise RuntimeError(f"{type(layer).__name__}.backward was called before its forward pass")
    return vars(layer)[name]


def as_gradient(layer: object, gradient: Any, like: Matrix, shape: Shape | None = None) -> Matrix:
    argument = f"the gradient for {type(layer).__name__}"
    result = as_input(gradient, argument, like)
    check_shape(unwrap(result), argument, like.shape if shape is None else shape)
    return result


def empty_like(x: Matrix) -> Matrix:
    """With the axes in the same order in memory, so that elementwise work on both is contiguous."""
    return wrap(allocate(x.device, unwrap(x).layout.dense_like(x.dtype)))


def wide(x: Matrix) -> Matrix:
    """16-bit floats as float32, and any others as they are."""
    return x if x.dtype == arithmetic(x.dtype) else x.astype(arithmetic(x.dtype))


def new_parameter(shape: Shape, dtype: object, device: str | Device | None) -> Parameter:
    parameter = Parameter.zeros(shape, dtype, device)
    gradient_of(parameter)
    return parameter


def gradient_of(parameter: Parameter) -> Matrix:
    """The array that a backward pass overwrites."""
    if parameter.grad is None:
        parameter.grad = Matrix.zeros(parameter.shape, parameter.dtype, parameter.device)
    return parameter.grad  # type: ignore[no-any-return]


def draw_weights(weight: Parameter, bias: Parameter | None, key: int) -> None:
    """PyTorch's default: uniform within one over the square root of the fan-in."""
    bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
    for number, parameter in enumerate((weight, bias)):
        if parameter is not None:
            options: dict[str, Any] = {"dtype": parameter.dtype, "device": parameter.device}
            parameter[...] = Matrix.uniform(parameter.shape, -bound, bound, seed=step_key(key, number), **options)


def check_layout(layout: object) -> str:
    if not isinstance(layout, str) or layout not in _LAYOUTS:
        raise ValueError(f"layout: got {layout!r}, expected 'NCHW' or 'NHWC'")
    return layout


def channels_last(x: Matrix, layout: str) -> Matrix:
    return x if layout == "NHWC" else x.transpose(0, *range(2, x.ndim), 1)


def from_channels_last(x: Matrix, layout: str) -> Matrix:
    """A view: an NCHW result still lies channels-last in memory, which suits the next layer."""
    return x if layout == "NHWC" else x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
