"""Convolution. Each of its three passes is one product over a window view, with no unfolded copy of the image."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ...devices.runtime.checks import check_count, check_shape
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import arithmetic
from ...matrix.functions import concatenate
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops.products import tensordot
from ...matrix.user_kernel import kernel
from .arrays import as_input, as_operands, check_layout, from_channels_last, wide, with_rule
from .windows import Pair, Windows, as_image, as_pair

_total_product = kernel(lambda a, b: a * b, reduce="sum")


def _contract(a: Matrix, b: Matrix, bias: Matrix | None = None) -> Matrix:
    """Sums over the last three axes of `a` and the first three of `b`."""
    return wrap(tensordot(unwrap(a), unwrap(b), None if bias is None else unwrap(bias)))


def _in_groups(x: Matrix, groups: int) -> Matrix:
    """With the last axis as two: the group, and the channel within it."""
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


def _correlated(patches: Matrix, filters: Matrix, groups: int, bias: Matrix | None = None) -> Matrix:
    """The filters are (rows, columns, the inputs of one group, all outputs)."""
    if groups == 1:
        return _contract(patches, filters, bias)
    if 1 in (filters.shape[2], filters.shape[3] // groups):
        # A product for each group would leave most SIMD lanes idle, so here they run across the groups.
        inputs, factors = _in_groups(patches, groups).mT[..., None], _in_groups(wide(filters).copy(), groups)
        y: Matrix = _total_product(inputs, factors, axis=(3, 4, 5)).reshape(*patches.shape[:3], filters.shape[3])
        return (y if bias is None else y + bias).astype(patches.dtype, copy=False)
    patches, filters = _in_groups(patches, groups), _in_groups(filters, groups)
    biases = [None] * groups if bias is None else list(_in_groups(bias, groups))
    return concatenate([_contract(patches[..., n, :], filters[..., n, :], biases[n]) for n in range(groups)], -1)


def _to_weight(patches: Matrix, g: Matrix, groups: int) -> Matrix:
    by_place = patches.transpose(3, 4, 5, 0, 1, 2)
    if groups == 1:
        filters = _contract(by_place, g)
    elif 1 in (inputs := patches.shape[5] // groups, g.shape[3] // groups):
        factors = _in_groups(patches, groups).mT[..., None], _in_groups(g, groups)[:, :, :, None, None, None]
        filters = _total_product(*factors, axis=(0, 1, 2)).reshape(*patches.shape[3:5], inputs, g.shape[3])
    else:
        parts = [by_place[:, :, n * inputs : (n + 1) * inputs] for n in range(groups)]
        filters = concatenate([_contract(x, _in_groups(g, groups)[..., n, :]) for n, x in enumerate(parts)], -1)
    return filters.transpose(3, 2, 0, 1)


def _to_image(g: Matrix, weight: Matrix, windows: Windows, size: Pair, groups: int) -> Matrix:
    """The gradient, spread out by the stride among zeros, is correlated with the mirrored filters."""
    (top, left), (down, across) = windows.reach, windows.stride
    height, width = (length + 2 * margin for length, margin in zip(size, windows.padding))
    spread = Matrix.zeros((len(g), top + height, left + width, g.shape[3]), g.dtype, g.device)
    spread[:, top::down, left::across][:, : g.shape[1], : g.shape[2]] = g
    patches = Windows(windows.size, (1, 1), (0, 0), windows.dilation).view(
        spread[:, windows.padding[0] :, windows.padding[1] :], size
    )
    mirrored = weight[:, :, ::-1, ::-1].reshape(groups, -1, *weight.shape[1:]).transpose(3, 4, 1, 0, 2)
    return _correlated(patches, mirrored.reshape(*mirrored.shape[:3], -1), groups)


def _to_bias(g: Matrix) -> Matrix:
    # Whole rows of pixels first: a pixel's few channels would leave SIMD lanes idle.
    return g.sum((0, 1), arithmetic(g.dtype)).sum(0)


def _convolved(image: Matrix, weight: Matrix, bias: Matrix | None, windows: Windows, groups: int) -> Matrix:
    """Of a channels-last image that has been checked."""
    padded, counts, size = windows.padded(image, 0), windows.counts(image), (image.shape[1], image.shape[2])

    def backward(needs: Sequence[bool], g: Matrix, padded: Matrix, weight: Matrix) -> list[Matrix | None]:
        return [
            _to_image(g, weight, windows, size, groups) if needs[0] else None,
            _to_weight(windows.view(padded, counts), g, groups) if needs[1] else None,
            _to_bias(g) if needs[2] else None,
        ]

    return with_rule(
        lambda: _correlated(windows.view(padded, counts), weight.transpose(2, 3, 1, 0), groups, bias),
        [image, weight, bias],
        backward,
        lambda needs: [padded if needs[1] else None, weight if needs[0] else None],
    )


def check_groups(groups: Any, **channels: int) -> int:
    count = check_count(groups, "groups", 1)
    for name, number in channels.items():
        if number % count:
            raise ValueError(f"groups: got {count}, expected a divisor of {name}, which is {number}")
    return count


def check_padding(padding: Any, stride: Pair) -> Pair | str:
    if not isinstance(padding, str):
        return as_pair(padding, "padding", 0)
    if padding not in ("same", "valid"):
        raise ValueError(f"padding: got {padding!r}, expected 'same', 'valid', a whole number or a pair of them")
    if padding == "same" and stride != (1, 1):
        raise ValueError(f"stride: got {stride}, expected 1 with padding='same'")
    return padding


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Pair = 1,
    padding: int | Pair | str = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    *,
    layout: str = "NCHW",
) -> Matrix:
    """PyTorch's cross-correlation. In both layouts the weight is (outputs, inputs / groups, rows, columns)."""
    x, weight = as_operands(x, weight)
    if weight.ndim != 4 or 0 in weight.shape:
        raise ValueError(f"weight: got shape {weight.shape}, expected (out_channels, in_channels, rows, columns)")
    bias = None if bias is None else as_input(bias, "the bias", weight, any_float=True)
    if (groups := check_groups(groups, out_channels=len(weight))) > 1 and bias is not None:
        check_shape(unwrap(bias), "the bias", weight.shape[:1])
    stride, size = as_pair(stride, "stride", 1), (weight.shape[2], weight.shape[3])
    windows, extra = Windows(size, stride, (0, 0), as_pair(dilation, "dilation", 1)), (0, 0)
    if not isinstance(padding := check_padding(padding, stride), str):
        windows = windows._replace(padding=padding)
    elif padding == "same":
        # An odd reach needs less padding before the image than after it. Both get more, and the first window goes.
        down, across = windows.reach
        windows, extra = windows._replace(padding=(-(-down // 2), -(-across // 2))), (down % 2, across % 2)
    image = windows.image(x, check_layout(layout), "a convolution", weight.shape[1] * groups)
    y = _convolved(image, weight, bias, windows, groups)
    return from_channels_last(y[:, extra[0] :, extra[1] :] if any(extra) else y, layout)


def _stamped(image: Matrix, weight: Matrix, bias: Matrix | None, windows: Windows, size: Pair, groups: int) -> Matrix:
    """One product gives what each pixel adds to each place of its window. The bias and those are added in order."""
    (batch, height, width, _), outputs = image.shape, weight.shape[1] * groups
    by_group = wide(weight).reshape(groups, -1, *weight.shape[1:]).transpose(1, 0, 3, 4, 2)
    shares = _correlated(image[:, :, :, None, None], by_group.reshape(1, 1, len(by_group), -1), groups)
    shares = shares.reshape(batch, height, width, *by_group.shape[1:])
    like = Matrix.empty((), by_group.dtype, image.device).broadcast_to((batch, *size, outputs))
    whole, inside = windows.frame(like, None)
    whole[...] = 0 if bias is None else bias
    patches = _in_groups(windows.view(whole, (height, width)), groups)
    for row, column in itertools.product(*map(range, windows.size)):
        place = patches[:, :, :, row, column]
        place += shares[:, :, :, :, row, column]
    return inside.astype(image.dtype, copy=any(windows.padding))


def check_output_padding(output_padding: Any, stride: Pair, dilation: Pair) -> Pair:
    pair = as_pair(output_padding, "output_padding", 0)
    if any(extra >= max(steps) for extra, *steps in zip(pair, stride, dilation)):
        raise ValueError(
            f"output_padding: got {output_padding!r}, expected less than the stride {stride} or the dilation {dilation}"
        )
    return pair


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    output_padding: int | Pair = 0,
    groups: int = 1,
    dilation: int | Pair = 1,
    *,
    layout: str = "NCHW",
) -> Matrix:
    """The transpose of `conv2d`. In both layouts the weight is (inputs, outputs / groups, rows, columns)."""
    x, weight = as_operands(x, weight)
    if weight.ndim != 4 or 0 in weight.shape:
        raise ValueError(f"weight: got shape {weight.shape}, expected (in_channels, out_channels, rows, columns)")
    groups = check_groups(groups, in_channels=len(weight))
    if bias is not None:
        bias = as_input(bias, "the bias", weight, any_float=True)
        check_shape(unwrap(bias), "the bias", (weight.shape[1] * groups,))
    pairs = as_pair(stride, "stride", 1), as_pair(padding, "padding", 0), as_pair(dilation, "dilation", 1)
    windows = Windows((weight.shape[2], weight.shape[3]), *pairs)
    extra = check_output_padding(output_padding, windows.stride, windows.dilation)
    image = as_image(x, check_layout(layout), "a transposed convolution", len(weight))
    counts = image.shape[1], image.shape[2]
    height, width = (
        (counts[n] - 1) * windows.stride[n] + windows.reach[n] + 1 + extra[n] - 2 * windows.padding[n] for n in (0, 1)
    )
    if min(height, width) < 1:
        raise ValueError(f"padding: got {padding!r}, which leaves no output for an input of shape {x.shape}")

    def backward(needs: Sequence[bool], g: Matrix, image: Matrix, weight: Matrix) -> list[Matrix | None]:
        patches = windows.view(windows.padded(g, 0), counts)
        return [
            _correlated(patches, weight.transpose(2, 3, 1, 0), groups) if needs[0] else None,
            _to_weight(patches, image, groups) if needs[1] else None,
            _to_bias(g) if needs[2] else None,
        ]

    y = with_rule(
        lambda: _stamped(image, weight, bias, windows, (height, width), groups),
        [image, weight, bias],
        backward,
        lambda needs: [image if needs[1] else None, weight if needs[0] else None],
    )
    return from_channels_last(y, layout)
