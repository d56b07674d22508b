"""Where the channel axis lies: second (NCHW), last (NHWC), or second in vectors that make a last axis (NCHWvectC)."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels.layout import Shape
from ...matrix.io.names import shown
from ..io.refusal import Refusal
from .tensor import Tensor

NCHW, NHWC, VECTORED = NAMES = ("NCHW", "NHWC", "NCHWvectC")


def is_8_bit(tensor: Tensor) -> bool:
    return tensor.dtype.name in ("int8", "uint8")


def marked(tensor: Tensor, layout: Any, what: str) -> Tensor:
    """The tensor with the layout that a file declares for it."""
    if layout is not None and layout not in NAMES:
        raise Refusal(f"the layout of {what}: got {shown(layout)}, expected one of {', '.join(NAMES)}")
    if layout == VECTORED and not (is_8_bit(tensor) and len(tensor.shape) == 5):
        raise Refusal(f"{what} is {tensor.dtype} {tensor.shape}, expected 8-bit integers [N,C/v,H,W,v] for {VECTORED}")
    return replace(tensor, layout=layout)


def is_standard(tensor: Tensor) -> bool:
    """Whether the values are in PyTorch's order."""
    return tensor.layout in (None, NCHW) or len(tensor.shape) < 3


def standard(tensor: Tensor) -> Tensor:
    if not is_standard(tensor):
        first, *middle, last = tensor.shape
        if tensor.layout == NHWC:
            tensor = tensor.rearranged((first, last, *middle), lambda array: np.moveaxis(array, -1, 1))
        else:
            tensor = tensor.rearranged((first, middle[0] * last, *middle[1:]), lambda array: np.moveaxis(array, -1, 2))
    return replace(tensor, layout=None if tensor.layout is None else NCHW)


def channels_last(tensor: Tensor) -> Tensor:
    if tensor.layout != NHWC and len((tensor := standard(tensor)).shape) >= 3:
        first, channels, *rest = tensor.shape
        tensor = tensor.rearranged((first, *rest, channels), lambda array: np.moveaxis(array, 1, -1))
    return replace(tensor, layout=NHWC)


def vectored(tensor: Tensor, width: int, what: str) -> Tensor:
    n, channels, h, w = (tensor := standard(tensor)).shape
    if channels % width:
        raise Refusal(f"{what} has {channels} channels, expected a multiple of {width} for {VECTORED}")
    split = (n, channels // width, width, h, w)
    tensor = tensor.rearranged((*split[:2], h, w, width), lambda array: np.moveaxis(array.reshape(split), 2, -1))
    return replace(tensor, layout=VECTORED)


def hides_order(tensor: Tensor, channels: int) -> bool:
    """Whether a weight takes a flattened image of so many channels, and its shape does not show where those lie."""
    shape = standard(tensor).shape
    inputs = math.prod(shape[1:])
    return 1 < channels < inputs and inputs % channels == 0 and shape[1] in (1, inputs)


def with_four_axes(tensor: Tensor) -> Shape:
    """Its shape with axes of length one added: a vector is channels, and a matrix is a 1x1 convolution."""
    shape = (1,) * (2 - len(tensor.shape)) + tensor.shape
    at = 1 if tensor.layout == NHWC else 2
    return shape[:at] + (1,) * (4 - len(shape)) + shape[at:]
