"""Convolution. Each of its three passes is one product over a window view, with no unfolded copy of the image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_flag
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import arithmetic
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops.products import tensordot
from ..description import built_in
from ..functional.arrays import (
    as_gradient,
    as_input,
    channels_last,
    check_layout,
    draw_weights,
    from_channels_last,
    gradient_of,
    new_parameter,
    saved,
)
from ..functional.windows import Windows, as_pair
from ..layer import Layer, fresh_key


def _contract(a: Matrix, b: Matrix, bias: Matrix | None = None) -> Matrix:
    """Sums over the last three axes of `a` and the first three of `b`."""
    return wrap(tensordot(unwrap(a), unwrap(b), None if bias is None else unwrap(bias)))


@built_in
class Conv2d(Layer):
    """PyTorch's cross-correlation. The weight is (out_channels, in_channels, rows, columns) in both layouts."""

    _TRAITS = Traits(takes_images=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        *,
        bias: bool = True,
        layout: str = "NCHW",
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        self.in_channels = check_count(in_channels, "in_channels", 1)
        self.out_channels = check_count(out_channels, "out_channels", 1)
        self.kernel_size = as_pair(kernel_size, "kernel_size", 1)
        self.stride = as_pair(stride, "stride", 1)
        self.padding = as_pair(padding, "padding", 0)
        self.dilation = as_pair(dilation, "dilation", 1)
        self.layout = check_layout(layout)
        self.weight = new_parameter((self.out_channels, self.in_channels, *self.kernel_size), dtype, device)
        self.bias = new_parameter((self.out_channels,), dtype, device) if check_flag(bias, "bias") else None
        self._initialize(fresh_key())

    @staticmethod
    def _weight_shape(options: Mapping[str, Any]) -> list[Any]:
        size = options.get("kernel_size")
        window = size if isinstance(size, list) else [size, size]
        return [options.get("out_channels"), options.get("in_channels"), *window]

    def _initialize(self, key: int) -> None:
        draw_weights(self.weight, self.bias, key)

    @property
    def _windows(self) -> Windows:
        return Windows(self.kernel_size, self.stride, self.padding, self.dilation)

    def forward(self, x: Matrix) -> Matrix:
        windows = self._windows
        image = windows.image(as_input(x, "the input of Conv2d", self.weight), self.layout, self, self.in_channels)
        self._image, self._padded = image, windows.padded(image, 0)
        y = _contract(windows.view(self._padded, windows.counts(image)), self.weight.transpose(2, 3, 1, 0), self.bias)
        self._output = from_channels_last(y, self.layout)
        return self._output

    def _fill_gradients(self, gradient: Matrix) -> Matrix:
        g = channels_last(as_gradient(self, gradient, saved(self, "_output")), self.layout)
        patches = self._windows.view(self._padded, self._windows.counts(self._image))
        gradient_of(self.weight)[...] = _contract(patches.transpose(3, 4, 5, 0, 1, 2), g).transpose(3, 2, 0, 1)
        if self.bias is not None:
            # Whole rows of pixels first: a pixel's few channels would leave SIMD lanes idle.
            total = g.sum((0, 1), arithmetic(g.dtype)).sum(0)
            gradient_of(self.bias)[...] = total
        return g

    def backward(self, gradient: Matrix) -> Matrix:
        g = self._fill_gradients(gradient)
        (batch, height, width, _), (top, left) = self._padded.shape, self._windows.reach
        # The gradient, spread out by the stride among zeros, is correlated with the mirrored filters.
        spread = Matrix.zeros((batch, top + height, left + width, self.out_channels), g.dtype, g.device)
        spread[:, top :: self.stride[0], left :: self.stride[1]][:, : g.shape[1], : g.shape[2]] = g
        patches = Windows(self.kernel_size, (1, 1), (0, 0), self.dilation).view(
            spread[:, self.padding[0] :, self.padding[1] :], (self._image.shape[1], self._image.shape[2])
        )
        return from_channels_last(_contract(patches, self.weight[:, :, ::-1, ::-1].transpose(2, 3, 0, 1)), self.layout)
