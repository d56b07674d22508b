"""The layers and losses that are composed of other operations: attention, recurrences, resizing and their kin.

Each has a reference for its forward pass alone. A tiny imaginary step in one element of an input shows up in the
imaginary part of the result as that element's slope, with none of the cancellation of a finite difference.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..kernels.dtypes import Array
from ..matrix.functions import concatenate, softmax
from ..matrix.matrix import Matrix
from ..nn import functional
from ..transforms.gradients.calls import vjp
from .case import Case
from .chains import chained_product
from .floats import computed_in, rounded, widened
from .samples import FLOATS, ordinary
from .trial import Bound, Trial

#: At the size of the array's largest value.
_BOUND = Bound(16, 32)
_STEP = 2.0**-100
_QUICK = {"float32-layer-norm"}

Function = Callable[..., Any]


def _gradient(reference: Function, arrays: Sequence[Array], which: int, g: Array) -> Array:
    moved, slopes = [array + 0j for array in arrays], np.empty_like(arrays[which])
    for place in np.ndindex(slopes.shape):
        moved[which].imag[place] = _STEP
        slopes[place] = (reference(*moved).imag * g).sum() / _STEP
        moved[which].imag[place] = 0
    return slopes


def _compare(
    trial: Trial,
    dtype: str,
    function: Function,
    reference: Function,
    *shapes: tuple[int, ...],
    bits: bool = True,
    is_loss: bool = False,
) -> None:
    """Without `bits` a product takes part, for which the numpy device does not give those of an exact one."""
    values = [ordinary(trial, dtype, shape) for shape in shapes]
    arrays, stored = list(map(widened, values)), computed_in(dtype) if is_loss else dtype
    y, pull = vjp(function, *(trial.put(x, 1) for x in values))
    expected = reference(*arrays)
    trial.close("the output", y, expected, stored, _BOUND, scale=np.abs(expected).max(), bits=bits)
    g = ordinary(trial, stored, y.shape)
    for which, found in enumerate(pull(trial.put(g, 3))):
        expected = _gradient(reference, arrays, which, widened(g))
        trial.close(f"gradient {which}", found, expected, dtype, _BOUND, scale=np.abs(expected).max(), bits=bits)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _shares(x: Array) -> Any:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _unit(x: Array) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 2.0**-7)


def _layer_norm(trial: Trial, dtype: str) -> None:
    def function(x: Matrix, weight: Matrix, bias: Matrix) -> Matrix:
        return functional.layer_norm(x, 131, weight, bias, 2.0**-7)

    def reference(x: Array, weight: Array, bias: Array) -> Any:
        return _unit(x - x.mean(-1, keepdims=True)) * weight + bias

    _compare(trial, dtype, function, reference, (3, 131), (131,), (131,))


def _rms_norm(trial: Trial, dtype: str) -> None:
    _compare(
        trial, dtype, lambda x, w: functional.rms_norm(x, 131, w, 2.0**-7), lambda x, w: _unit(x) * w, (3, 131), (131,)
    )


def _smooth_activations(trial: Trial, dtype: str) -> None:
    def gelu(x: Array) -> Any:
        """By the series of the normal distribution function."""
        series = np.cumprod([x, *(x * x / (2 * n + 1) for n in range(1, 40))], 0).sum(0)
        return x * (0.5 + series * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))

    def by_tanh(x: Array) -> Any:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    _compare(trial, dtype, functional.gelu, gelu, (67,))
    _compare(trial, dtype, partial(functional.gelu, approximate="tanh"), by_tanh, (67,))
    _compare(trial, dtype, functional.silu, lambda x: x * _sigmoid(x), (67,))


def _embedding(trial: Trial, dtype: str) -> None:
    rows = trial.rng.integers(0, 7, (3, 11))

    def reference(weight: Array) -> Array:
        return np.where(rows[..., None] == 2, weight[rows].real, weight[rows])

    _compare(trial, dtype, lambda weight: functional.embedding(trial.put(rows), weight, 2), reference, (9, 19))


def _attention(trial: Trial, dtype: str) -> None:
    is_seen = (trial.rng.random((5, 19)) < 0.7) | (np.arange(19) == 0)
    function = partial(functional.scaled_dot_product_attention, attn_mask=trial.put(is_seen), scale=0.125)

    def reference(query: Array, key: Array, value: Array, mask: Array = is_seen) -> Any:
        weights = np.exp(query @ key.mT / 8) * mask
        return weights / weights.sum(-1, keepdims=True) @ value

    _compare(trial, dtype, function, reference, (2, 5, 3), (2, 19, 3), (2, 19, 2), bits=False)
    causal = partial(reference, mask=is_seen & np.tri(5, 19, dtype=bool))
    _compare(trial, dtype, partial(function, is_causal=True), causal, (5, 3), (19, 3), (19, 2), bits=False)

    # The order of the operations, with a scale whose place among them shows.
    arrays, real = [ordinary(trial, dtype, (length, 7)) for length in (5, 19, 19)], computed_in(dtype)
    query, key, value = (array.astype(real) for array in arrays)
    scores = chained_product(query * np.array(1 / math.sqrt(7), real), key.T) + np.where(is_seen, 0, -np.inf)
    expected = chained_product(softmax(Matrix(scores, real, "numpy")).numpy(), value)
    trial.compare_bits("the output", function(*map(trial.put, arrays), scale=None).numpy(), rounded(expected, dtype))


def _cells(trial: Trial, dtype: str) -> None:
    def gru(x: Array, h: Array, weight_ih: Array, weight_hh: Array, bias_ih: Array, bias_hh: Array) -> Any:
        given, kept = np.split(x @ weight_ih.T + bias_ih, 3, -1), np.split(h @ weight_hh.T + bias_hh, 3, -1)
        reset, update = _sigmoid(given[0] + kept[0]), _sigmoid(given[1] + kept[1])
        return (1 - update) * np.tanh(given[2] + reset * kept[2]) + update * h

    def lstm(x: Array, h: Array, c: Array, weight_ih: Array, weight_hh: Array) -> Array:
        admit, keep, new, show = np.split(x @ weight_ih.T + h @ weight_hh.T, 4, -1)
        c = _sigmoid(keep) * c + _sigmoid(admit) * np.tanh(new)
        return np.concatenate([_sigmoid(show) * np.tanh(c), c])

    def joined(x: Matrix, h: Matrix, c: Matrix, *weights: Matrix) -> Matrix:
        return concatenate(functional.lstm_cell(x, (h, c), *weights))

    _compare(trial, dtype, functional.gru_cell, gru, (7, 2), (7, 3), (9, 2), (9, 3), (9,), (9,), bits=False)
    _compare(trial, dtype, joined, lstm, (7, 2), (7, 3), (7, 3), (12, 2), (12, 3), bits=False)


def _grouped_convolutions(trial: Trial, dtype: str) -> None:
    def places(size: int, groups: int) -> Iterator[tuple[Any, ...]]:
        """For each place of a 2 by 3 window and each group, an index into the weight and one into the larger image."""
        for row, column, group in itertools.product(range(2), range(3), range(groups)):
            pixels = slice(row, row + 3, 2), slice(column, column + 5, 2)
            yield (group, ..., row, column), (slice(None), *pixels, slice(group * size, (group + 1) * size))

    def convolved(x: Array, weight: Array, bias: Array, groups: int) -> Any:
        filters = weight.reshape(groups, -1, *weight.shape[1:])
        y = np.zeros((len(x), 2, 3, *filters.shape[:2]), x.dtype)
        for tap, pixels in places(weight.shape[1], groups):
            y[..., tap[0], :] += x[pixels] @ filters[tap].T
        return y.reshape(*y.shape[:3], -1) + bias

    def transposed(x: Array, weight: Array, bias: Array, groups: int) -> Any:
        filters, y = weight.reshape(groups, -1, *weight.shape[1:]), np.zeros((len(x), 4, 7, len(bias)), x.dtype)
        for tap, pixels in places(weight.shape[1], groups):
            y[pixels] += x.reshape(*x.shape[:3], groups, -1)[..., tap[0], :] @ filters[tap]
        return y + bias

    for groups, inputs, outputs in ((5, 1, 2), (2, 2, 3)):
        wider, narrower = (2, 2, 3, groups * outputs), (2, 4, 7, groups * inputs)
        weight, options = (groups * outputs, inputs, 2, 3), {"stride": 2, "groups": groups, "layout": "NHWC"}
        for function, reference, image, bias in (
            (functional.conv2d, convolved, narrower, wider[3:]),
            (functional.conv_transpose2d, transposed, wider, narrower[3:]),
        ):
            pair = partial(function, **options), partial(reference, groups=groups)  # type: ignore[arg-type]
            _compare(trial, dtype, *pair, image, weight, bias, bits=inputs == 1)


def _resizing(trial: Trial, dtype: str) -> None:
    """Along each axis, the result is the product with a matrix that says how much each pixel counts."""

    def nearest(count: int, length: int) -> Any:
        return np.arange(count)[:, None] * length // count == np.arange(length)

    def linear(count: int, length: int) -> Any:
        positions = np.clip((widened(np.arange(count)) + 0.5) * length / count - 0.5, 0, length - 1)
        return np.maximum(1 - np.abs(positions[:, None] - np.arange(length)), 0)

    def mean(count: int, length: int) -> Any:
        pixels, windows = np.arange(length) * count, np.arange(count)[:, None] * length
        touches = widened((pixels + count > windows) & (pixels < windows + length))
        return touches / touches.sum(1, keepdims=True)

    table: list[tuple[Function, Function, tuple[int, int]]] = [
        (functional.interpolate, nearest, (10, 21)),
        (functional.interpolate, nearest, (8, 4)),
        (partial(functional.interpolate, mode="bilinear"), linear, (8, 4)),
        (functional.adaptive_avg_pool2d, mean, (3, 4)),
        (functional.adaptive_avg_pool2d, mean, (1, 1)),
    ]
    for function, shares, size in table:
        reference = partial(lambda down, across, x: down @ x @ across.T, shares(size[0], 5), shares(size[1], 7))
        _compare(trial, dtype, partial(lambda call, size, x: call(x, size), function, size), reference, (2, 3, 5, 7))


def _loss_options(trial: Trial, dtype: str) -> None:
    labels, weight = trial.rng.integers(0, 5, (7, 3)), np.abs(ordinary(trial, dtype, 5))
    aims = rounded(trial.rng.random((21, 5)), dtype)
    hot, w, t = np.eye(5)[labels], widened(weight), widened(aims)
    counts, on_device = labels[..., None] != 1, trial.put(weight)

    def smoothed(x: Array) -> Any:
        terms = -np.log(_shares(x.swapaxes(1, 2))) * (0.75 * hot + 0.25 / widened(5)) * w
        return (terms * counts).sum() / (hot * w * counts).sum()

    def of_logits(x: Array) -> Any:
        return -w * t * np.log(_sigmoid(x)) - (1 - t) * np.log(_sigmoid(-x))

    def compare(function: Function, target: Array, reference: Function, shape: tuple[int, ...], **options: Any) -> None:
        _compare(trial, dtype, lambda x: function(x, trial.put(target), **options), reference, shape, is_loss=True)

    compare(
        functional.cross_entropy, labels, smoothed, (7, 5, 3), weight=on_device, ignore_index=1, label_smoothing=0.25
    )
    compare(functional.cross_entropy, aims, lambda x: -(np.log(_shares(x)) * t).sum(), aims.shape, reduction="sum")
    compare(
        functional.binary_cross_entropy_with_logits, aims, of_logits, t.shape, reduction="none", pos_weight=on_device
    )
    compare(functional.l1_loss, aims, lambda x: ((x - t) * np.sign(x.real - t)).mean(), aims.shape)


_CHECKS = (
    _layer_norm,
    _rms_norm,
    _smooth_activations,
    _embedding,
    _attention,
    _cells,
    _grouped_convolutions,
    _resizing,
    _loss_options,
)


def cases() -> Iterator[Case]:
    for dtype, check in itertools.product(FLOATS, _CHECKS):
        name = dtype + check.__name__.replace("_", "-")
        yield Case("layers", name, partial(check, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
