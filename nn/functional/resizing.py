"""Images brought to another size, one axis after the other. The indices are computed on the device, so they replay."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from ...devices.runtime.checks import check_count, check_flag, check_number
from ...matrix.functions import maximum, minimum, where
from ...matrix.matrix import Matrix
from ...matrix.user_kernel import kernel
from .arrays import as_input, check_layout, counting, from_channels_last, taken, wide
from .windows import Pair, as_image, as_pair

Factors: TypeAlias = tuple[float, float]
#: None keeps an axis's length.
Lengths: TypeAlias = tuple[int | None, int | None]

_MODES = ("nearest", "bilinear")


def _two(value: Any, argument: str) -> tuple[Any, Any]:
    items = value if isinstance(value, tuple | list) else (value, value)
    if len(items) != 2:
        raise ValueError(f"{argument}: got {value!r}, expected one value, or a pair for the rows and the columns")
    return items[0], items[1]


def check_resizing(
    size: Any, scale_factor: Any, mode: Any, align_corners: Any
) -> tuple[Pair | None, Factors | None, str, bool | None]:
    if (size is None) == (scale_factor is None):
        raise ValueError(f"size and scale_factor: got {size!r} and {scale_factor!r}, expected exactly one of them")
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"mode: got {mode!r}, expected 'nearest' or 'bilinear'")
    if mode == "nearest" and align_corners is not None:
        raise ValueError(f"align_corners: got {align_corners!r}, expected None with mode='nearest'")
    align_corners = None if align_corners is None else check_flag(align_corners, "align_corners")
    if size is not None:
        return as_pair(size, "size", 1), None, mode, align_corners
    down, across = (check_number(x, "scale_factor", 0, 2**31, above=True) for x in _two(scale_factor, "scale_factor"))
    return None, (down, across), mode, align_corners


_nearest = kernel(lambda place, step, last: minimum((place.astype("float32") * step).astype("int64"), last))


@kernel
def _neighbours(place: Any, step: Any, centre: Any, last: Any) -> Any:
    """The pixels on either side of where an output pixel lies in the input, and the second one's share."""
    position = maximum((place.astype(step.dtype) + centre) * step - centre, 0)
    before = minimum(position.astype("int64"), last)
    return before, minimum(before + 1, last), minimum(position - before.astype(step.dtype), 1)


_blend = kernel(lambda before, after, share: (1 - share) * before + share * after)


def _resized(image: Matrix, axis: int, length: int, step: float, mode: str, align_corners: bool) -> Matrix:
    """`step` is the distance between two output pixels, in input pixels."""
    places, last = counting(image, length), image.shape[axis] - 1
    if mode == "nearest":
        # PyTorch finds the pixel in float32, and near a border between two its rounding decides.
        return taken(image, axis, _nearest(places, np.float32(step), last))
    step, centre = (last / max(length - 1, 1), 0.0) if align_corners else (step, 0.5)
    before, after, share = _neighbours(places, image.dtype.type(step), image.dtype.type(centre), last)
    share = share.reshape(length, *[1] * (3 - axis))
    return _blend(taken(image, axis, before), taken(image, axis, after), share)  # type: ignore[no-any-return]


def interpolate(
    x: Any,
    size: int | Pair | None = None,
    scale_factor: float | Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    layout: str = "NCHW",
) -> Matrix:
    """Images at another size, from the "nearest" pixel or by "bilinear" interpolation."""
    size, factors, mode, align_corners = check_resizing(size, scale_factor, mode, align_corners)
    image = as_image(x := as_input(x, "x", None), check_layout(layout), "an interpolation")
    batch, height, width, channels = image.shape
    if factors is not None:
        size, steps = (math.floor(height * factors[0]), math.floor(width * factors[1])), [1 / n for n in factors]
        if 0 in size:
            raise ValueError(f"scale_factor: got {scale_factor!r}, which leaves nothing of shape {x.shape}")
    assert size is not None
    steps = [height / size[0], width / size[1]] if factors is None else steps
    down, across = size[0] // height, size[1] // width
    if mode == "nearest" and min(down, across) and steps == [1 / down, 1 / across]:
        # Repeating needs no indices, and its gradient is a plain sum.
        repeated = image[:, :, None, :, None].broadcast_to((batch, height, down, width, across, channels))
        return from_channels_last(repeated.copy().reshape(batch, *size, channels), layout)
    y = image = image if mode == "nearest" else wide(image)
    for axis in (2, 1):
        if size[axis - 1] != image.shape[axis]:
            y = _resized(y, axis, size[axis - 1], steps[axis - 1], mode, bool(align_corners))
    return from_channels_last(y.astype(x.dtype, copy=y is image), layout)


def check_output_size(output_size: Any) -> Lengths:
    lengths = _two(output_size, "output_size")
    down, across = (None if n is None else check_count(n, "output_size", 1, 2**31) for n in lengths)
    return down, across


@kernel
def _window(number: Any, offset: Any, length: Any, count: Any) -> Any:
    """For a place in one of `count` windows: its pixel, and the window's size, or zero if it lies past the end."""
    start, end = number * length // count, ((number + 1) * length + count - 1) // count
    return minimum(start + offset, end - 1), where(start + offset < end, end - start, 0).astype("int32")


_mean_of_window = kernel(lambda x, size: where(size > 0, x / size.astype(x.dtype), 0), reduce="sum")


def _averaged(image: Matrix, axis: int, count: int) -> Matrix:
    """The windows differ in size, so each is gathered at the largest size there can be."""
    length = image.shape[axis]
    pixels, sizes = _window(counting(image, count)[:, None], counting(image, length // count + 2), length, count)
    sizes = sizes.reshape(*sizes.shape, *[1] * (3 - axis))
    return _mean_of_window(taken(image, axis, pixels), sizes, axis=axis + 1)  # type: ignore[no-any-return]


def adaptive_avg_pool2d(x: Any, output_size: int | Lengths, *, layout: str = "NCHW") -> Matrix:
    """The means of as many windows as `output_size` says. They overlap where that does not divide the image."""
    image = as_image(x := as_input(x, "x", None), check_layout(layout), "an adaptive pooling")
    batch, height, width, channels = image.shape
    down, across = (wanted or own for wanted, own in zip(check_output_size(output_size), (height, width)))
    if height % down or width % across:
        y = _averaged(_averaged(wide(image), 1, down), 2, across).astype(x.dtype, copy=False)
    else:
        y = image.reshape(batch, down, height // down, across, width // across, channels).mean((2, 4))
    return from_channels_last(y, layout)
