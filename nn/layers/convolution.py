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
from ..functional.arrays import WeightShapes, check_layout, draw_weights, input_of, new_parameter
from ..functional.convolution import check_groups, check_output_padding, check_padding
from ..functional.windows import as_pair
from ..layer import Layer, fresh_key


def _weight_shape(options: Mapping[str, Any], whole: str, grouped: str) -> list[int]:
    """The options name the channels of the first axis, and those of which the second has one group."""
    channels = {name: check_count(options[name], name, 1) for name in (whole, grouped)}
    groups = check_groups(options["groups"], **channels)
    return [channels[whole], channels[grouped] // groups, *as_pair(options["kernel_size"], "kernel_size", 1)]


@built_in
class Conv2d(Layer):
    """PyTorch's cross-correlation. In both layouts the weight is (outputs, inputs / groups, rows, columns)."""

    _TRAITS = Traits(takes_images=True)
    groups = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        layout: str = "NCHW",
        dtype: object = "float32",
        device: str | Device | None = None,
    ) -> None:
        self.in_channels = check_count(in_channels, "in_channels", 1)
        self.out_channels = check_count(out_channels, "out_channels", 1)
        self.kernel_size = as_pair(kernel_size, "kernel_size", 1)
        self.stride = as_pair(stride, "stride", 1)
        self.padding = check_padding(padding, self.stride)
        self.dilation = as_pair(dilation, "dilation", 1)
        self.groups = check_count(groups, "groups", 1)
        self.layout = check_layout(layout)
        self.weight = new_parameter(tuple(_weight_shape(vars(self), "out_channels", "in_channels")), dtype, device)
        self.bias = new_parameter((self.out_channels,), dtype, device) if check_flag(bias, "bias") else None
        self._initialize(fresh_key())

    @staticmethod
    def _weight_shapes(options: Mapping[str, Any]) -> WeightShapes:
        yield "weight", _weight_shape(options, "out_channels", "in_channels")

    def _initialize(self, key: int) -> None:
        draw_weights(self.weight, self.bias, key)

    def forward(self, x: Matrix) -> Matrix:
        x, options = input_of(self, x, self.weight), (self.stride, self.padding, self.dilation, self.groups)
        return functional.conv2d(x, self.weight, self.bias, *options, layout=self.layout)


@built_in
class ConvTranspose2d(Layer):
    """The transpose of a `Conv2d`. In both layouts the weight is (inputs, outputs / groups, rows, columns)."""

    _TRAITS = Traits(takes_images=True, is_transposed=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        output_padding: int | tuple[int, int] = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: int | tuple[int, int] = 1,
        *,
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
        self.output_padding = check_output_padding(output_padding, self.stride, self.dilation)
        self.groups = check_count(groups, "groups", 1)
        self.layout = check_layout(layout)
        self.weight = new_parameter(tuple(_weight_shape(vars(self), "in_channels", "out_channels")), dtype, device)
        self.bias = new_parameter((self.out_channels,), dtype, device) if check_flag(bias, "bias") else None
        self._initialize(fresh_key())

    @staticmethod
    def _weight_shapes(options: Mapping[str, Any]) -> WeightShapes:
        yield "weight", _weight_shape(options, "in_channels", "out_channels")

    def _initialize(self, key: int) -> None:
        draw_weights(self.weight, self.bias, key)

    def forward(self, x: Matrix) -> Matrix:
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        x = input_of(self, x, self.weight)
        return functional.conv_transpose2d(x, self.weight, self.bias, *options, layout=self.layout)
