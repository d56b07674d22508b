"""Convolution. Each of its three passes is one product over a window view, with no unfolded copy of the image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...devices.runtime.view import unwrap
from ...kernels.dtypes import arithmetic
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops.products import tensordot
from .arrays import as_input, as_operands, check_layout, from_channels_last, with_rule
from .windows import Pair, Windows, as_pair


def _contract(a: Matrix, b: Matrix, bias: Matrix | None = None) -> Matrix:
    """Sums over the last three axes of `a` and the first three of `b`."""
    return wrap(tensordot(unwrap(a), unwrap(b), None if bias is None else unwrap(bias)))


def _to_image(g: Matrix, weight: Matrix, windows: Windows, size: Pair) -> Matrix:
    """The gradient, spread out by the stride among zeros, is correlated with the mirrored filters."""
    (top, left), (down, across) = windows.reach, windows.stride
    height, width = (length + 2 * margin for length, margin in zip(size, windows.padding))
    spread = Matrix.zeros((len(g), top + height, left + width, g.shape[3]), g.dtype, g.device)
    spread[:, top::down, left::across][:, : g.shape[1], : g.shape[2]] = g
    patches = Windows(windows.size, (1, 1), (0, 0), windows.dilation).view(
        spread[:, windows.padding[0] :, windows.padding[1] :], size
    )
    return _contract(patches, weight[:, :, ::-1, ::-1].transpose(2, 3, 0, 1))


def convolved(image: Matrix, weight: Matrix, bias: Matrix | None, windows: Windows) -> Matrix:
    """Of a channels-last image that has been checked."""
    padded, counts, size = windows.padded(image, 0), windows.counts(image), (image.shape[1], image.shape[2])

    def backward(needs: Sequence[bool], g: Matrix, padded: Matrix, weight: Matrix) -> list[Matrix | None]:
        return [
            _to_image(g, weight, windows, size) if needs[0] else None,
            _contract(windows.view(padded, counts).transpose(3, 4, 5, 0, 1, 2), g).transpose(3, 2, 0, 1)
            if needs[1]
            else None,
            # Whole rows of pixels first: a pixel's few channels would leave SIMD lanes idle.
            g.sum((0, 1), arithmetic(g.dtype)).sum(0) if needs[2] else None,
        ]

    return with_rule(
        lambda: _contract(windows.view(padded, counts), weight.transpose(2, 3, 1, 0), bias),
        [image, weight, bias],
        backward,
        lambda needs: [padded if needs[1] else None, weight if needs[0] else None],
    )


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    *,
    layout: str = "NCHW",
) -> Matrix:
    """PyTorch's cross-correlation. The weight is (out_channels, in_channels, rows, columns) in both layouts."""
    x, weight = as_operands(x, weight)
    if weight.ndim != 4 or 0 in weight.shape:
        raise ValueError(f"weight: got shape {weight.shape}, expected (out_channels, in_channels, rows, columns)")
    bias = None if bias is None else as_input(bias, "the bias", weight, any_float=True)
    pairs = as_pair(stride, "stride", 1), as_pair(padding, "padding", 0), as_pair(dilation, "dilation", 1)
    windows = Windows((weight.shape[2], weight.shape[3]), *pairs)
    image = windows.image(x, check_layout(layout), "a convolution", weight.shape[1])
    return from_channels_last(convolved(image, weight, bias, windows), layout)
