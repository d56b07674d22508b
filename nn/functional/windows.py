"""Sliding windows over channels-last images, as strided views."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from ...devices.runtime.checks import check_count
from ...devices.runtime.view import unwrap
from ...kernels.layout import Layout
from ...matrix.matrix import Matrix, wrap
from .arrays import channels_last

Pair: TypeAlias = tuple[int, int]


def as_pair(value: Any, argument: str, low: int) -> Pair:
    items = value if isinstance(value, tuple | list) else (value, value)
    if len(items) != 2:
        raise ValueError(f"{argument}: got {value!r}, expected a whole number or a pair of them")
    return check_count(items[0], argument, low, 2**31), check_count(items[1], argument, low, 2**31)


def as_image(x: Matrix, layout: str, user: str, channels: int | None = None) -> Matrix:
    """The input as an (N, H, W, C) view, after checking it."""
    if x.ndim != 4 or channels not in (None, channels_last(x, layout).shape[-1]):
        expected = ", ".join(str(channels or axis) if axis == "C" else axis for axis in layout)
        raise ValueError(f"the input of {user}: got shape {x.shape}, expected ({expected})")
    if 0 in x.shape[1:]:
        raise ValueError(f"the input of {user}: got shape {x.shape}, expected at least one pixel and one channel")
    return channels_last(x, layout)


class Windows(NamedTuple):
    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair = (1, 1)

    @property
    def reach(self) -> Pair:
        """From a window's first element to its last."""
        return self.dilation[0] * (self.size[0] - 1), self.dilation[1] * (self.size[1] - 1)

    def counts(self, image: Matrix) -> Pair:
        """How many windows fit down and across an image that is not padded yet."""
        down, across = (
            (image.shape[1 + n] + 2 * self.padding[n] - self.reach[n] - 1) // self.stride[n] + 1 for n in (0, 1)
        )
        return down, across

    def are_tiles(self, image: Matrix) -> bool:
        """Whether the windows cover each element of the padded image exactly once."""
        lengths = (image.shape[1 + n] + 2 * self.padding[n] for n in (0, 1))
        return self.size == self.stride and not any(length % size for length, size in zip(lengths, self.size))

    def image(self, x: Matrix, layout: str, user: str, channels: int | None = None) -> Matrix:
        """The input as an (N, H, W, C) view, after checking it."""
        image = as_image(x, layout, user, channels)
        if min(self.counts(image)) < 1:
            raise ValueError(f"the input of {user}: got shape {x.shape}, which is smaller than a window of {self.size}")
        return image

    def frame(self, image: Matrix, value: float | None) -> tuple[Matrix, Matrix]:
        """An array of the image's shape plus the padding, full of `value` if any, and its view without the padding."""
        (batch, height, width, channels), (top, left) = image.shape, self.padding
        whole = Matrix.empty((batch, height + 2 * top, width + 2 * left, channels), image.dtype, image.device)
        if value is not None:
            whole[...] = value
        return whole, whole[:, top : top + height, left : left + width]

    def padded(self, image: Matrix, value: float) -> Matrix:
        if self.padding == (0, 0):
            return image
        whole, inside = self.frame(image, value)
        inside[...] = image
        return whole

    def view(self, padded: Matrix, counts: Pair) -> Matrix:
        """(N, down, across, window rows, window columns, C). Elements repeat where windows overlap."""
        dtype, (batch, _, _, channels), (sample, row, column, channel) = unwrap(padded).layout
        steps = row * self.stride[0], column * self.stride[1], row * self.dilation[0], column * self.dilation[1]
        return wrap(
            unwrap(padded).reshaped(Layout(dtype, (batch, *counts, *self.size, channels), (sample, *steps, channel)))
        )
