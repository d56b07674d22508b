"""The base of all losses, and the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..devices.runtime.checks import check_number
from ..devices.runtime.view import Storage
from ..matrix.matrix import Matrix
from ..transforms import trees
from ..transforms.gradients.passes import Pass
from . import functional
from .description import built_in, options_of
from .functional.arrays import as_arguments
from .own_backward import as_one_step
from .passes import HasForward


def _is_trained(storage: Storage) -> str | None:
    return (
        "the loss read a Parameter, whose gradient its backward cannot give; train with a TrainingSession or "
        "tercet.value_and_grad, or freeze the Parameter"
        if storage.is_trained
        else None
    )


class Loss(HasForward):
    """Subclass it with `forward`."""

    _DIFFERENTIATED = 1

    def forward(self, prediction: Any, target: Any) -> Matrix:
        """The loss, with no axes."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward(prediction, target)")

    def backward(self) -> Any:
        """The gradient of the last loss with respect to its prediction. A subclass may write its own."""
        return self._backward_by_tape(None)

    def __call__(self, prediction: Any, target: Any, *more: Any, **named: Any) -> Matrix:
        prediction = as_arguments(prediction, "prediction", lambda: None)
        device = next((item.device for item in trees.leaves(prediction) if isinstance(item, Matrix)), None)
        target, more, named = as_arguments((target, more, named), "target", lambda: device)
        return self.forward(prediction, target, *more, **named)

    def _prepare_tape(self, run: Pass) -> None:
        run.tape.refuses = _is_trained

    def _as_one_step(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def backward(g: Matrix) -> Any:
            return trees.mapped(lambda part: None if part is None else g * part, self.backward())

        parts = [self, *(item for item in trees.leaves(vars(self)) if isinstance(item, HasForward))]
        return as_one_step(forward, backward, args, kwargs, parts, [], 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in options_of(self).items())})"


@built_in
class NLLLoss(Loss):
    """The negative log-likelihood of (N, classes) log-probabilities, for (N,) integer labels."""

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.nll_loss(prediction, target)


@built_in
class CrossEntropyLoss(NLLLoss):
    """The negative log-likelihood of the softmax of (N, classes) scores, for (N,) integer labels."""

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.cross_entropy(prediction, target)


@built_in
class MSELoss(Loss):
    """The mean squared difference."""

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.mse_loss(prediction, target)


@built_in
class BCELoss(Loss):
    """The binary cross-entropy of probabilities. Logarithms stop at -100, as in PyTorch; past [0, 1] it is NaN."""

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.binary_cross_entropy(prediction, target)


@built_in
class HuberLoss(Loss):
    """Half the squared difference up to `delta`, and linear beyond."""

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = check_number(delta, "delta", above=True)

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.huber_loss(prediction, target, delta=self.delta)
