"""Losses. Each is the mean over the batch, as a Matrix with no axes that is at least float32."""

from __future__ import annotations

import math
from typing import Any

from ...devices.interop.foreign import view_of
from ...devices.runtime import recording
from ...devices.runtime.checks import check_number, check_same_device, check_shape
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import INTEGERS, arithmetic, as_dtype
from ...matrix.functions import clip, exp, log, maximum, where
from ...matrix.matrix import Matrix, wrap
from ...matrix.ops import indexing
from ...matrix.ops.operands import near_enough
from ...matrix.user_kernel import FusedKernel, kernel
from .activations import log_softmax
from .arrays import as_input, empty_like, wide, with_rule


def as_target(target: Any, prediction: Matrix) -> Matrix:
    view = view_of(near_enough(target, "target", prediction.device), "target", prediction.device)
    as_dtype(view.layout.dtype, argument="target")
    check_same_device(view, "target", unwrap(prediction), "the prediction")
    return wrap(view)


@kernel(reduce="sum")
def _negative_likelihood(log_p: Any, label: Any, column: Any, classes: Any, count: Any) -> Any:
    # A replayed step cannot raise, so there a label out of range makes the loss NaN.
    return where((label < 0) | (label >= classes), math.nan, where(label == column, -log_p / count, 0))


_at_the_label = kernel(lambda g, log_p, label, column, count: g * where(label == column, -1 / count, 0))
_beside_the_label = kernel(
    lambda g, log_p, label, column, count: g * ((exp(log_p) - where(label == column, 1, 0)) / count)
)


def _of_labels(prediction: Any, target: Any, has_scores: bool) -> Matrix:
    target = as_target(target, prediction := as_input(prediction, "prediction", None))
    if prediction.ndim != 2 or 0 in prediction.shape:
        raise ValueError(f"prediction: got shape {prediction.shape}, expected (N, classes) with neither 0")
    (count, classes), dtype = prediction.shape, prediction.dtype
    check_shape(unwrap(target), "target", (count,))
    as_dtype(target.dtype, INTEGERS, "target")
    recording.outside_replay(lambda: indexing.whole_numbers(target, None, 0, classes, "target"))
    log_p = log_softmax(wide(prediction)) if has_scores else wide(prediction)
    operands = log_p, target[:, None], wrap(indexing.counting(target.device, classes))
    chain = _beside_the_label if has_scores else _at_the_label

    def backward(_: object, g: Matrix, log_p: Matrix, *labels: Matrix) -> list[Matrix]:
        return [chain(g, log_p, *labels, float(count), out=Matrix.empty(log_p.shape, dtype, log_p.device))]

    return with_rule(lambda: _negative_likelihood(*operands, classes, float(count)), [prediction], backward, operands)


def nll_loss(prediction: Any, target: Any) -> Matrix:
    """The negative log-likelihood of (N, classes) log-probabilities, for (N,) integer labels."""
    return _of_labels(prediction, target, False)


def cross_entropy(prediction: Any, target: Any) -> Matrix:
    """The negative log-likelihood of the softmax of (N, classes) scores, for (N,) integer labels."""
    return _of_labels(prediction, target, True)


def _elementwise(
    prediction: Any, target: Any, value: FusedKernel, slopes: tuple[FusedKernel, FusedKernel], *options: float
) -> Matrix:
    target = as_target(target, x := as_input(prediction, "prediction", None))
    # Broadcasting (N, 1) against (N,) would silently compare everything with everything.
    check_shape(unwrap(target), "target", x.shape)
    if x.size == 0:
        raise ValueError(f"prediction: got shape {x.shape}, expected at least one element")
    target = target.astype(arithmetic(x.dtype), copy=False)

    def backward(needs: list[bool], g: Matrix, *arrays: Matrix) -> list[Matrix | None]:
        return [
            slope(g, *arrays, float(like.size), *options, out=empty_like(like)) if is_needed else None
            for slope, like, is_needed in zip(slopes, arrays, needs)
        ]

    return with_rule(lambda: value(x, target, *options), [x, target], backward, [x, target])


_squared = kernel(lambda x, t: (x - t) * (x - t), reduce="mean")
_SQUARED_SLOPES = (
    kernel(lambda g, x, t, count: g * (2 * (x - t) / count)),
    kernel(lambda g, x, t, count: g * (2 * (t - x) / count)),
)


def mse_loss(prediction: Any, target: Any) -> Matrix:
    """The mean squared difference."""
    return _elementwise(prediction, target, _squared, _SQUARED_SLOPES)


def _log_one_minus(p: Any) -> Any:
    """Accurate for tiny p too: the quotient undoes the rounding of 1 - p."""
    rounded = 1 - p
    return where(rounded == 1, -p, log(rounded) * (p / (1 - rounded)))


_entropy = kernel(lambda p, t: (t - 1) * maximum(_log_one_minus(p), -100) - t * maximum(log(p), -100), reduce="mean")
_ENTROPY_SLOPES = (
    kernel(lambda g, p, t, count: g * ((p - t) / maximum((1 - p) * p, 1e-12) / count)),
    kernel(lambda g, p, t, count: g * ((maximum(_log_one_minus(p), -100) - maximum(log(p), -100)) / count)),
)


def binary_cross_entropy(prediction: Any, target: Any) -> Matrix:
    """Of probabilities. Logarithms stop at -100, as in PyTorch; past [0, 1] it is NaN."""
    return _elementwise(prediction, target, _entropy, _ENTROPY_SLOPES)


_huber = kernel(
    lambda x, t, delta: where(abs(x - t) < delta, 0.5 * (x - t) * (x - t), delta * (abs(x - t) - 0.5 * delta)),
    reduce="mean",
)
_HUBER_SLOPES = (
    kernel(lambda g, x, t, count, delta: g * (clip(x - t, -delta, delta) / count)),
    kernel(lambda g, x, t, count, delta: g * (clip(t - x, -delta, delta) / count)),
)


def huber_loss(prediction: Any, target: Any, *, delta: float = 1.0) -> Matrix:
    """Half the squared difference up to `delta`, and linear beyond."""
    return _elementwise(prediction, target, _huber, _HUBER_SLOPES, check_number(delta, "delta", above=True))
