"""The base of all losses, and the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..devices.runtime.checks import check_number
from ..devices.runtime.view import Storage
from ..kernels.dtypes import FLOATS
from ..matrix.matrix import Matrix
from ..transforms import trees
from ..transforms.gradients.passes import Pass
from . import functional
from .description import built_in, options_of
from .functional.arrays import as_arguments
from .functional.classification import check_ignore_index, check_smoothing
from .functional.losses import check_reduction
from .loss_weights import DeviceCopy, as_numbers
from .own_backward import as_one_step
from .passes import HasForward, has_own_forward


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

    def _share(self, target: Any, rows: slice) -> float | None:
        """The factor with which the loss of these rows counts in the whole batch's. None for a mean over the rows."""
        return None

    def _prepare_tape(self, run: Pass) -> None:
        run.tape.refuses = _is_trained

    def _as_one_step(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def backward(g: Matrix) -> Any:
            return trees.mapped(lambda part: None if part is None else g * part, self.backward())

        parts = [self, *(item for item in trees.leaves(vars(self)) if isinstance(item, HasForward))]
        return as_one_step(forward, backward, args, kwargs, parts, [], 1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in options_of(self).items())})"


def share_of(loss: Loss, target: Any, rows: slice) -> float | None:
    return None if has_own_forward(loss) else loss._share(target, rows)


class _WithOptions(Loss):
    """The first release had none of these options, so their defaults stand in the classes too, as `built_in` asks."""

    #: "mean", "sum", or "none" for the loss of each element.
    reduction = "mean"
    #: What the constructor has set. A subclass that skips it may use the same names for options of its own.
    _option_names: tuple[str, ...] = ()

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = check_reduction(reduction)
        self._option_names = ("reduction",)

    def _options(self, prediction: Matrix) -> dict[str, Any]:
        """As the loss's function takes them, with any weights beside the prediction."""
        options = {name: getattr(self, name) for name in self._option_names}
        for name in ("weight", "pos_weight"):
            if options.get(name) is not None:
                options[name] = vars(self).setdefault(f"_copy_of_{name}", DeviceCopy()).of(options[name], prediction)
        return options

    def _share(self, target: Any, rows: slice) -> float | None:
        return 1.0 if "reduction" in self._option_names and self.reduction == "sum" else None


class _Weighted(_WithOptions):
    #: None, or numbers in tuples.
    weight: Any = None

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = as_numbers(weight, "weight")
        self._option_names += ("weight",)


@built_in
class NLLLoss(_Weighted):
    """The negative log-likelihood of (N, classes, ...) log-probabilities, for (N, ...) integer labels."""

    ignore_index = -100

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(as_numbers(weight, "weight", is_vector=True), reduction=reduction)
        self.ignore_index = check_ignore_index(ignore_index)
        self._option_names += ("ignore_index",)

    def _share(self, target: Any, rows: slice) -> float | None:
        if not self._option_names or self.reduction == "sum" or target.dtype in FLOATS:
            return super()._share(target, rows)
        labels = target.numpy() if isinstance(target, Matrix) else target
        counts = labels != self.ignore_index
        if self.weight is not None:
            # A label out of range is refused by the rank that has it.
            counts = counts * np.array(as_numbers(self.weight, "weight")).take(labels.astype(np.int64), mode="clip")
        elif counts.all():
            return None
        return float(counts[rows].sum() / total) if (total := counts.sum()) else None

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.nll_loss(prediction, target, **self._options(prediction))


@built_in
class CrossEntropyLoss(NLLLoss):
    """The negative log-likelihood of the softmax of (N, classes, ...) scores, for labels or probabilities."""

    label_smoothing = 0.0

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        self.label_smoothing = check_smoothing(label_smoothing)
        self._option_names += ("label_smoothing",)

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.cross_entropy(prediction, target, **self._options(prediction))


@built_in
class MSELoss(_WithOptions):
    """The squared difference."""

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.mse_loss(prediction, target, **self._options(prediction))


@built_in
class L1Loss(_WithOptions):
    """The absolute difference."""

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.l1_loss(prediction, target, **self._options(prediction))


@built_in
class HuberLoss(_WithOptions):
    """Half the squared difference up to `delta`, and linear beyond."""

    def __init__(self, delta: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.delta = check_number(delta, "delta", above=True)

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.huber_loss(prediction, target, delta=self.delta, **self._options(prediction))


@built_in
class BCELoss(_Weighted):
    """The binary cross-entropy of probabilities. Logarithms stop at -100, as in PyTorch; past [0, 1] it is NaN."""

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.binary_cross_entropy(prediction, target, **self._options(prediction))


@built_in
class BCEWithLogitsLoss(_Weighted):
    """The binary cross-entropy of the sigmoid of scores, without overflow. `pos_weight` scales the positive side."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(weight, reduction=reduction)
        self.pos_weight = as_numbers(pos_weight, "pos_weight")
        self._option_names += ("pos_weight",)

    def forward(self, prediction: Matrix, target: Matrix) -> Matrix:
        return functional.binary_cross_entropy_with_logits(prediction, target, **self._options(prediction))
