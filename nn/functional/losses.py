"""Losses with a term for each element, and what all losses share. Their results are at least float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...devices.runtime.checks import check_number, check_shape
from ...devices.runtime.view import unwrap
from ...kernels.dtypes import arithmetic
from ...matrix.functions import clip, log, maximum, where
from ...matrix.matrix import Matrix
from ...matrix.namespace.ufuncs import logaddexp
from ...matrix.user_kernel import kernel
from .arrays import as_beside, as_input, check_broadcast, empty_like, with_rule


def as_target(target: Any, prediction: Matrix, argument: str = "target") -> Matrix:
    return as_beside(target, argument, prediction, "the prediction")


def check_reduction(reduction: Any) -> str:
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction: got {reduction!r}, expected 'mean', 'sum' or 'none'")
    return reduction


def reduced(terms: Matrix, reduction: str) -> Matrix:
    return terms if reduction == "none" else terms.mean() if reduction == "mean" else terms.sum()


def _as_weights(weights: Any, argument: str, x: Matrix) -> Matrix:
    array = as_target(weights, x, argument)
    check_broadcast(array, argument, x.shape)
    return array.astype(arithmetic(x.dtype), copy=False)


class _Elementwise:
    """A loss whose term is a function of a prediction, its target and any options.

    Its `slopes`, for the prediction and the target, also take the gradient first and the divisor before the options.
    They are part of the bits with which a stored run goes on. Without them the term is differentiated.
    """

    def __init__(self, term: Callable[..., Any], *slopes: Callable[..., Any]) -> None:
        self._kernels = {"none": kernel(term), "mean": kernel(term, reduce="mean"), "sum": kernel(term, reduce="sum")}
        self._slopes = [kernel(slope) for slope in slopes]

    def __call__(self, prediction: Any, target: Any, reduction: str, *options: Any, weight: Any = None) -> Matrix:
        target = as_target(target, x := as_input(prediction, "prediction", None))
        # Broadcasting (N, 1) against (N,) would silently compare everything with everything.
        check_shape(unwrap(target), "target", x.shape)
        if x.size == 0:
            raise ValueError(f"prediction: got shape {x.shape}, expected at least one element")
        target, reduction = target.astype(arithmetic(x.dtype), copy=False), check_reduction(reduction)
        if weight is None:
            return self._run(x, target, reduction, options)
        return reduced(_as_weights(weight, "weight", x) * self._run(x, target, "none", options), reduction)

    def _run(self, x: Matrix, target: Matrix, reduction: str, options: Sequence[Any]) -> Matrix:
        value, divisor = self._kernels[reduction], float(x.size if reduction == "mean" else 1)
        if not self._slopes:
            return value(x, target, *options)  # type: ignore[no-any-return]

        def backward(needs: Sequence[bool], g: Matrix, *arrays: Matrix) -> list[Matrix | None]:
            return [
                slope(g, *arrays, divisor, *options, out=empty_like(like)) if is_needed else None
                for slope, like, is_needed in zip(self._slopes, arrays, needs)
            ]

        return with_rule(lambda: value(x, target, *options), [x, target], backward, [x, target])


_squared = _Elementwise(
    lambda x, t: (x - t) * (x - t),
    lambda g, x, t, count: g * (2 * (x - t) / count),
    lambda g, x, t, count: g * (2 * (t - x) / count),
)


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Matrix:
    """The squared difference."""
    return _squared(prediction, target, reduction)


_absolute = _Elementwise(lambda x, t: abs(x - t))


def l1_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Matrix:
    """The absolute difference."""
    return _absolute(prediction, target, reduction)


_huber = _Elementwise(
    lambda x, t, delta: where(abs(x - t) < delta, 0.5 * (x - t) * (x - t), delta * (abs(x - t) - 0.5 * delta)),
    lambda g, x, t, count, delta: g * (clip(x - t, -delta, delta) / count),
    lambda g, x, t, count, delta: g * (clip(t - x, -delta, delta) / count),
)


def huber_loss(prediction: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Matrix:
    """Half the squared difference up to `delta`, and linear beyond."""
    return _huber(prediction, target, reduction, check_number(delta, "delta", above=True))


def _log_one_minus(p: Any) -> Any:
    """Accurate for tiny p too: the quotient undoes the rounding of 1 - p."""
    rounded = 1 - p
    return where(rounded == 1, -p, log(rounded) * (p / (1 - rounded)))


_entropy = _Elementwise(
    lambda p, t: (t - 1) * maximum(_log_one_minus(p), -100) - t * maximum(log(p), -100),
    lambda g, p, t, count: g * ((p - t) / maximum((1 - p) * p, 1e-12) / count),
    lambda g, p, t, count: g * ((maximum(_log_one_minus(p), -100) - maximum(log(p), -100)) / count),
)


def binary_cross_entropy(prediction: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Matrix:
    """Of probabilities. Logarithms stop at -100, as in PyTorch; past [0, 1] it is NaN."""
    return _entropy(prediction, target, reduction, weight=weight)


# Each side has a logarithm of its own, so that nothing cancels where the prediction is confident and right.
_entropy_of_logits = _Elementwise(lambda x, t, positive: (1 - t) * logaddexp(x, 0) + positive * t * logaddexp(-x, 0))


def binary_cross_entropy_with_logits(
    prediction: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Matrix:
    """The binary cross-entropy of the sigmoid of scores, without overflow. `pos_weight` scales the positive side."""
    x = as_input(prediction, "prediction", None)
    positive = 1.0 if pos_weight is None else _as_weights(pos_weight, "pos_weight", x)
    return _entropy_of_logits(x, target, reduction, positive, weight=weight)
