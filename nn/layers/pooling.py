"""Pooling layers."""

from __future__ import annotations

from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from .. import functional
from ..description import built_in
from ..functional.arrays import check_layout, input_of
from ..functional.pooling import pooling_windows
from ..layer import Layer


class _Pool(Layer):
    _TRAITS = Traits(takes_images=True)

    def __init__(
        self,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] | None = None,
        padding: int | tuple[int, int] = 0,
        *,
        layout: str = "NCHW",
    ) -> None:
        self.kernel_size, self.stride, self.padding, _ = pooling_windows(kernel_size, stride, padding)
        self.layout = check_layout(layout)


@built_in
class MaxPool2d(_Pool):
    """The largest value in each window. Of equal ones the first gets the gradient."""

    def forward(self, x: Matrix) -> Matrix:
        return functional.max_pool2d(input_of(self, x), self.kernel_size, self.stride, self.padding, layout=self.layout)


@built_in
class AvgPool2d(_Pool):
    """The mean of each window. Padding counts as zeros, as it does by default in PyTorch."""

    def forward(self, x: Matrix) -> Matrix:
        return functional.avg_pool2d(input_of(self, x), self.kernel_size, self.stride, self.padding, layout=self.layout)
