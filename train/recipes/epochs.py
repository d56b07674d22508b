"""Training a model for one epoch, and scoring it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...formats.datasets.encoding import moments
from ...kernels.dtypes import Array
from ...matrix.io.names import shown
from ...matrix.matrix import Matrix
from ...nn import Layer, Loss
from ...optim.distributed.ranks import ranks_of
from ..mpi.communicator import Communicator
from ..session import TrainingSession
from .batches import Batches, Examples

#: Input values in a batch that is scored. A convolution's output may be many times that.
_SCORED_VALUES = 1 << 18


class Score(NamedTuple):
    loss: float
    #: The share of examples whose class got the highest output.
    acc: float

    def __str__(self) -> str:
        return f"test loss {self.loss:.4f}, accuracy {self.acc:.2%}"


class RegressionScore(NamedTuple):
    #: The mean squared error, in the label's own unit.
    loss: float
    #: The share of the labels' variance that the model explains. None if they are all equal.
    r2: float | None

    def __str__(self) -> str:
        r2 = "undefined" if self.r2 is None else f"{self.r2:.4f}"
        return f"test loss {self.loss:.6g} (a typical error of {math.sqrt(self.loss):.4g}), r2 {r2}"


def _first_parameter(model: Layer) -> Matrix:
    return next(iter(model.parameters().values()))


def finish_epoch(session: TrainingSession, batches: Batches, callbacks: Sequence[Any] = ()) -> float:
    """Train to the end of the epoch that the session's step lies in, and give the seconds that took."""
    start = time.perf_counter()
    session.run(batches.rest_of_epoch(session.step), callbacks=callbacks)
    _first_parameter(session.model).device.synchronize()
    return time.perf_counter() - start


def outputs_of(model: Layer, examples: Examples, rank: int = 0, ranks: int = 1) -> Iterator[tuple[slice, Matrix]]:
    """Each batch's rows and output, in evaluation mode. Ranks take the batches in turn."""
    like, was_training = _first_parameter(model), model.training
    size = max(1, min(_SCORED_VALUES // math.prod(examples.sample), 1024))
    model.eval()
    try:
        for start in range(rank * size, len(examples.x), ranks * size):
            rows = slice(start, start + size)
            yield rows, model(Matrix(examples.inputs(rows), like.dtype, like.device))
    finally:
        model.train(was_training)


def _regression_score(mean_square: float, y: Array, scale: float) -> RegressionScore:
    """From the error in standardised labels."""
    variance = float(moments(y.ravel())[1]) ** 2 if y.min() < y.max() else 0.0
    return RegressionScore(mean_square * scale * scale, 1 - mean_square / variance if variance else None)


def evaluate(
    model: Layer, loss: Loss, examples: Examples, communicator: Communicator | None = None
) -> Score | RegressionScore:
    rank, ranks = (0, 1) if communicator is None else (communicator.rank, communicator.size)
    total, correct, count = 0.0, 0, len(examples.y)
    quantity = examples.table.quantity if examples.table else None
    for rows, output in outputs_of(model, examples, rank, ranks):
        labels = examples.y[rows]
        if quantity is None:
            total += float(loss(output, Matrix(labels, device=output.device))) * len(labels)
            correct += int(np.count_nonzero(output.numpy().argmax(axis=1) == labels))
        else:
            total += math.fsum(np.square(output.numpy().astype(np.float64) - labels).ravel().tolist())
    if communicator is not None:
        sums = ranks_of(communicator).rendezvous("scoring", total, correct)
        total, correct = np.cumsum(sums, axis=0)[-1, :2].tolist()
    if quantity is not None:
        return _regression_score(total / count, examples.y, quantity.scale)
    return Score(total / count, correct / count)


def baseline(score: Score | RegressionScore, train: Examples, test: Examples, labels: Sequence[str]) -> str:
    """The score beside that of always guessing the commonest class of the training rows, or their mean."""
    if isinstance(score, Score):
        commonest = int(np.bincount(train.y).argmax())
        return (
            f"Baseline: always guessing the commonest class, {shown(labels[commonest])}, is right for "
            f"{np.mean(test.y == commonest):.2%}, and the model for {score.acc:.2%}"
        )
    quantity = test.table.quantity if test.table else None
    assert quantity is not None
    mean = train.y.mean(dtype=np.float64)
    guess = _regression_score(float(np.mean(np.square(test.y - mean))), test.y, quantity.scale)
    ours, theirs = (
        ("" if each.r2 is None else f"r2 {each.r2:.4f} and ") + f"a typical error of {math.sqrt(each.loss):.4g}"
        for each in (score, guess)
    )
    value = float(quantity.restored(np.array(mean)))
    return f"Baseline: always guessing the mean, {value:.6g}, has {theirs}, and the model {ours}"
