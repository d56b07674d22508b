"""Losses over classes. The classes are the second axis of the prediction, and any further axes are more samples."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from ...devices.runtime import recording
from ...devices.runtime.checks import check_count, check_number, check_shape
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import FLOATS, INTEGERS, arithmetic, as_dtype
from ...matrix.functions import exp, where
from ...matrix.matrix import Matrix
from ...matrix.ops.indexing import whole_numbers
from ...matrix.user_kernel import kernel
from .activations import log_softmax
from .arrays import as_input, channels_last, counting, wide, with_rule
from .losses import as_target, check_reduction, reduced


def check_ignore_index(ignore_index: Any) -> int:
    return check_count(ignore_index, "ignore_index", -(2**31), 2**31 - 1)


def check_smoothing(label_smoothing: Any) -> float:
    return check_number(label_smoothing, "label_smoothing", 0.0, 1.0, below=False)


_unless_ignored = kernel(lambda label, ignored: where(label == ignored, 0, label))
_count = kernel(lambda label, ignored, one: where(label == ignored, 0, one), reduce="sum")


class Checked(Matrix):
    """Labels that are known to be in range. Checking them on a device would wait for it."""

    __slots__ = ()

    @classmethod
    def sharing(cls, labels: Matrix) -> Checked:
        return cls._of(unwrap(labels))


def _check_labels(labels: Matrix, classes: int, ignored: int) -> None:
    # Most batches have no ignored label, and are spared a kernel. A recording cannot tell yet.
    if recording.current.recorder is None:
        with suppress(IndexError):
            whole_numbers(labels, None, 0, classes, "target")
            return
    whole_numbers(_unless_ignored(labels, ignored), None, 0, classes, "target")


def _counted(term: Any, label: Any, classes: Any, ignored: Any) -> Any:
    # A replay raises only after this has run. Until then a label out of range makes the loss NaN.
    return where(label == ignored, 0, where((label < 0) | (label >= classes), math.nan, term))


@kernel(reduce="sum")
def _mean_likelihood(log_p: Any, label: Any, column: Any, count: Any, classes: Any, ignored: Any) -> Any:
    return _counted(where(label == column, -log_p / count, 0), label, classes, ignored)


@kernel
def _at_the_label(g: Any, log_p: Any, label: Any, column: Any, count: Any, ignored: Any) -> Any:
    return where(label == ignored, 0, g * where(label == column, -1 / count, 0))


@kernel
def _beside_the_label(g: Any, log_p: Any, label: Any, column: Any, count: Any, ignored: Any) -> Any:
    return where(label == ignored, 0, g * ((exp(log_p) - where(label == column, 1, 0)) / count))


def _plain_mean(x: Matrix, log_p: Matrix, labels: Matrix, ignored: int, has_scores: bool) -> Matrix:
    """With the default options the gradient is one kernel, whose bits stored runs go on with."""
    classes, dtype, chain = x.shape[-1], x.dtype, _beside_the_label if has_scores else _at_the_label
    operands = log_p, labels, counting(labels, classes), _count(labels, ignored, log_p.dtype.type(1))

    def backward(_: object, g: Matrix, log_p: Matrix, *others: Matrix) -> list[Matrix]:
        return [chain(g, log_p, *others, ignored, out=Matrix.empty(log_p.shape, dtype, log_p.device))]

    return with_rule(lambda: _mean_likelihood(*operands, classes, ignored), [x], backward, operands)


@kernel(reduce="sum")
def _likelihood(
    log_p: Any, label: Any, column: Any, weight: Any, kept: Any, spread: Any, classes: Any, ignored: Any
) -> Any:
    share = where(label == column, kept, 0) + spread
    # A class that has no share may be ruled out by a score of minus infinity.
    return _counted(where(share == 0, 0, -log_p * (share * weight)), label, classes, ignored)


_total_weight = kernel(
    lambda label, column, weight, ignored: where((label == column) & (label != ignored), weight, 0), reduce="sum"
)
_share_of = kernel(lambda total, count: total / where(count == 0, 1, count))
_soft_likelihood = kernel(
    lambda log_p, chance, weight, kept, spread: -log_p * ((chance * kept + spread) * weight), reduce="sum"
)


def _over_classes(
    prediction: Any, target: Any, weight: Any, ignored: int, reduction: str, smoothing: float, has_scores: bool
) -> Matrix:
    is_checked = type(target) is Checked
    target = as_target(target, prediction := as_input(prediction, "prediction", None))
    ignored, reduction, smoothing = check_ignore_index(ignored), check_reduction(reduction), check_smoothing(smoothing)
    if prediction.ndim < 2 or 0 in prediction.shape:
        raise ValueError(
            f"prediction: got shape {prediction.shape}, expected (N, classes) with neither 0, or (N, classes, ...)"
        )
    x = channels_last(prediction, "NCHW")
    classes, real = x.shape[-1], arithmetic(x.dtype)
    if weight is not None:
        check_shape(unwrap(weight := as_target(weight, x, "weight").astype(real, copy=False)), "weight", (classes,))
    options = 1.0 if weight is None else weight, 1 - smoothing, smoothing / classes
    if has_scores and target.dtype in FLOATS and target.shape == prediction.shape:
        if ignored >= 0:
            raise ValueError(f"ignore_index: got {ignored}, expected the default where the targets are probabilities")
        chances = channels_last(target, "NCHW").astype(real, copy=False)
        return reduced(_soft_likelihood(log_softmax(wide(x)), chances, *options, axis=-1), reduction)

    if target.shape != x.shape[:-1]:
        soft = f" for labels, or floats of shape {prediction.shape}" if has_scores else ""
        raise ValueError(f"target: got shape {target.shape}, expected {x.shape[:-1]}{soft}")
    as_dtype(target.dtype, INTEGERS, "target")
    if not is_checked:
        _check_labels(target, classes, ignored)
    log_p, labels = log_softmax(wide(x)) if has_scores else wide(x), target[..., None]
    if reduction == "mean" and weight is None and not smoothing:
        return _plain_mean(x, log_p, labels, ignored, has_scores)
    columns = counting(x, classes)
    terms: Matrix = _likelihood(log_p, labels, columns, *options, classes, ignored, axis=-1)
    if reduction != "mean":
        return reduced(terms, reduction)
    count = _count(labels, ignored, real.type(1)) if weight is None else _total_weight(labels, columns, weight, ignored)
    return _share_of(terms.sum(), count)  # type: ignore[no-any-return]


def nll_loss(
    prediction: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Matrix:
    """The negative log-likelihood of (N, classes, ...) log-probabilities, for (N, ...) integer labels."""
    return _over_classes(prediction, target, weight, ignore_index, reduction, 0.0, False)


def cross_entropy(
    prediction: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Matrix:
    """The negative log-likelihood of the softmax of (N, classes, ...) scores, for labels or probabilities."""
    return _over_classes(prediction, target, weight, ignore_index, reduction, label_smoothing, True)
