"""Losses. Each is the mean over the batch, as a Matrix with no axes that is at least float32."""

from __future__ import annotations

import math
from typing import Any

from ..devices.interop.foreign import view_of
from ..devices.runtime import recording
from ..devices.runtime.checks import check_number, check_same_device, check_shape
from ..devices.runtime.view import unwrap
from ..kernels.dtypes import INTEGERS, arithmetic, as_dtype
from ..matrix.functions import clip, exp, log, maximum, where
from ..matrix.matrix import Matrix, wrap
from ..matrix.ops import indexing
from ..matrix.user_kernel import FusedKernel, kernel
from .description import built_in
from .functional.arrays import as_input, empty_like, saved, wide
from .layers.activations import LogSoftmax
from .options import HasOptions


class Loss(HasOptions):
    """Subclass it with `forward` and `backward`."""

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        """The loss, with no axes. Keep on `self` whatever `backward` needs."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward(prediction, target)")

    def backward(self) -> Matrix:
        """The gradient of the last loss with respect to its prediction."""
        raise NotImplementedError(f"{type(self).__name__} defines no backward()")

    def __call__(self, prediction: Any, target: Any) -> Matrix:
        prediction = as_input(prediction, "prediction", None)
        view = view_of(target, "target", prediction.device)
        as_dtype(view.layout.dtype, argument="target")
        check_same_device(view, "target", unwrap(prediction), "the prediction")
        return self.forward(prediction, wrap(view))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def last_prediction(loss: Loss) -> Matrix | None:
    """What a built-in loss was last given."""
    prediction = vars(loss).get("_prediction")
    return prediction if isinstance(prediction, Matrix) else None


@kernel(reduce="sum")
def _negative_likelihood(log_p: Any, label: Any, column: Any, classes: Any, count: Any) -> Any:
    # A replayed step cannot raise, so there a label out of range makes the loss NaN.
    return where((label < 0) | (label >= classes), math.nan, where(label == column, -log_p / count, 0))


_at_the_label = kernel(lambda like, label, column, count: where(label == column, -1 / count, 0))
_beside_the_label = kernel(lambda log_p, label, column, count: (exp(log_p) - where(label == column, 1, 0)) / count)


@built_in
class NLLLoss(Loss):
    """The negative log-likelihood of (N, classes) log-probabilities, for (N,) integer labels."""

    _gradient = _at_the_label

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        if prediction.ndim != 2 or 0 in prediction.shape:
            raise ValueError(f"prediction: got shape {prediction.shape}, expected (N, classes) with neither 0")
        count, classes = prediction.shape
        check_shape(unwrap(target), "target", (count,))
        as_dtype(target.dtype, INTEGERS, "target")
        recording.outside_replay(lambda: indexing.whole_numbers(target, None, 0, classes, "target"))
        self._prediction = prediction
        self._operands = (
            self._log_probabilities(wide(prediction)),
            target[:, None],
            wrap(indexing.counting(target.device, classes)),
        )
        result: Matrix = _negative_likelihood(*self._operands, classes, float(count))
        return result

    def _log_probabilities(self, prediction: Matrix) -> Matrix:
        return prediction

    def backward(self) -> Matrix:
        prediction = saved(self, "_prediction")
        result: Matrix = self._gradient(*self._operands, float(len(prediction)), out=empty_like(prediction))
        return result


@built_in
class CrossEntropyLoss(NLLLoss):
    """The negative log-likelihood of the softmax of (N, classes) scores, for (N,) integer labels."""

    _gradient = _beside_the_label

    def _log_probabilities(self, prediction: Matrix) -> Matrix:
        return LogSoftmax()(prediction)


class _Elementwise(Loss):
    _value: FusedKernel
    _slope: FusedKernel

    def _options(self) -> tuple[float, ...]:
        return ()

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        # Broadcasting (N, 1) against (N,) would silently compare everything with everything.
        check_shape(unwrap(target), "target", prediction.shape)
        if prediction.size == 0:
            raise ValueError(f"prediction: got shape {prediction.shape}, expected at least one element")
        real = arithmetic(prediction.dtype)
        self._prediction, self._target = prediction, target if target.dtype == real else target.astype(real)
        result: Matrix = self._value(prediction, self._target, *self._options())
        return result

    def backward(self) -> Matrix:
        x = saved(self, "_prediction")
        result: Matrix = self._slope(x, self._target, float(x.size), *self._options(), out=empty_like(x))
        return result


@built_in
class MSELoss(_Elementwise):
    """The mean squared difference."""

    _value = kernel(lambda x, t: (x - t) * (x - t), reduce="mean")
    _slope = kernel(lambda x, t, count: 2 * (x - t) / count)


@built_in
class BCELoss(_Elementwise):
    """The binary cross-entropy of probabilities. Logarithms stop at -100, as in PyTorch; past [0, 1] it is NaN."""

    _value = kernel(lambda p, t: (t - 1) * maximum(_log_one_minus(p), -100) - t * maximum(log(p), -100), reduce="mean")
    _slope = kernel(lambda p, t, count: (p - t) / maximum((1 - p) * p, 1e-12) / count)


def _log_one_minus(p: Any) -> Any:
    """Accurate for tiny p too: the quotient undoes the rounding of 1 - p."""
    rounded = 1 - p
    return where(rounded == 1, -p, log(rounded) * (p / (1 - rounded)))


@built_in
class HuberLoss(_Elementwise):
    """Half the squared difference up to `delta`, and linear beyond."""

    _value = kernel(
        lambda x, t, delta: where(abs(x - t) < delta, 0.5 * (x - t) * (x - t), delta * (abs(x - t) - 0.5 * delta)),
        reduce="mean",
    )
    _slope = kernel(lambda x, t, count, delta: clip(x - t, -delta, delta) / count)

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = check_number(delta, "delta", above=True)

    def _options(self) -> tuple[float, ...]:
        return (self.delta,)

    def __repr__(self) -> str:
        return f"HuberLoss(delta={self.delta})"
