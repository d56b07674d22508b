"""Convolutional layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...devices.protocol import Device
from ...devices.runtime.checks import check_count, check_flag
from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from .. import functional
from ..description import built_in
from ..functional.arrays import check_layout, draw_weights, input_of, new_parameter
from ..functional.windows import as_pair
from ..layer import Layer, fresh_key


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

    def forward(self, x: Matrix) -> Matrix:
        x = input_of(self, x, self.weight)
        return functional.conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, layout=self.layout
        )
