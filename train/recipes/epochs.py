"""Training a classifier for one epoch, and scoring it."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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


def _first_parameter(model: Layer) -> Matrix:
    return next(iter(model.parameters().values()))


def finish_epoch(session: TrainingSession, batches: Batches, callbacks: Sequence[Any] = ()) -> float:
    """Train to the end of the epoch that the session's step lies in, and give the seconds that took."""
    start = time.perf_counter()
    session.run(batches.rest_of_epoch(session.step), callbacks=callbacks)
    _first_parameter(session.model).device.synchronize()
    return time.perf_counter() - start


def evaluate(model: Layer, loss: Loss, examples: Examples, communicator: Communicator | None = None) -> Score:
    """The mean loss and the accuracy, in evaluation mode. Ranks take the batches in turn."""
    rank, ranks = (0, 1) if communicator is None else (communicator.rank, communicator.size)
    like, count = _first_parameter(model), len(examples.y)
    size = max(1, min(_SCORED_VALUES // math.prod(examples.x.shape[1:]), 1024))
    total, correct, was_training = 0.0, 0, model.training
    model.eval()
    try:
        for start in range(rank * size, count, ranks * size):
            rows = slice(start, start + size)
            labels, output = examples.y[rows], model(Matrix(examples.inputs(rows), like.dtype, like.device))
            total += float(loss(output, Matrix(labels, device=like.device))) * len(labels)
            correct += int(np.count_nonzero(output.numpy().argmax(axis=1) == labels))
    finally:
        model.train(was_training)
    if communicator is not None:
        total, correct = np.cumsum(ranks_of(communicator).rendezvous("scoring", total, correct), axis=0)[
            -1, :2
        ].tolist()
    return Score(total / count, correct / count)
