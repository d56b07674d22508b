"""Layers that bring images to another size."""

from __future__ import annotations

from ...matrix.io.stored import Traits
from ...matrix.matrix import Matrix
from .. import functional
from ..description import built_in
from ..functional.arrays import check_layout, input_of
from ..functional.resizing import check_output_size, check_resizing
from ..layer import Layer


class _Resizing(Layer):
    layout: str

    def _declared_traits(self) -> Traits:
        return Traits(takes_images=True, is_channels_last=self.layout == "NHWC")


@built_in
class Upsample(_Resizing):
    """Images at a `size`, or scaled by a factor, from the "nearest" pixel or by "bilinear" interpolation."""

    def __init__(
        self,
        size: int | tuple[int, int] | None = None,
        scale_factor: float | tuple[float, float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        *,
        layout: str = "NCHW",
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = check_resizing(
            size, scale_factor, mode, align_corners
        )
        self.layout = check_layout(layout)

    def forward(self, x: Matrix) -> Matrix:
        options = self.size, self.scale_factor, self.mode, self.align_corners
        return functional.interpolate(input_of(self, x), *options, layout=self.layout)


@built_in
class AdaptiveAvgPool2d(_Resizing):
    """The means of as many windows as `output_size` says, whatever the size of the images. None keeps a length."""

    def __init__(self, output_size: int | tuple[int | None, int | None], *, layout: str = "NCHW") -> None:
        self.output_size = check_output_size(output_size)
        self.layout = check_layout(layout)

    def forward(self, x: Matrix) -> Matrix:
        return functional.adaptive_avg_pool2d(input_of(self, x), self.output_size, layout=self.layout)
