"""Short runs of the recipes and of a NumPy model, a long one, and the weights that exact devices end with."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..devices.protocol import Device
from ..devices.registry import get_device
from ..nn import NLLLoss
from ..train import recipes
from ..train.checksum import checksum
from ..train.recipes.batches import Batches, Examples, shuffled
from ..train.recipes.epochs import Score, evaluate, finish_epoch
from ..train.session import TrainingSession
from . import numpy_model, transformer
from .case import Case
from .floats import ulp, widened
from .trial import Trial

_SIDE, CLASSES = 12, 8
BATCH, RATE, TEST_EXAMPLES = 64, 0.01, 200
#: How far the test loss may be from an exact device's, as a share of it.
_LOSS_TOLERANCE = 1e-3


class Outcome(NamedTuple):
    #: Of each epoch; the first one compiles.
    seconds: list[float]
    score: Score
    checksum: str


class Run(NamedTuple):
    """Adam from seed 0. The last batch of each epoch is short."""

    model: str
    examples: int
    epochs: int
    #: What an exact device ends with. A change to either means that Tercet's results have changed.
    checksum: str
    loss: float

    def train(self, device: Device) -> Outcome:
        model, _ = recipes.MODELS[self.model]((1, _SIDE, _SIDE), CLASSES, get_device(device, reproducible=True))
        optimizer = recipes.OPTIMIZERS["adam"](model.initialize(0).parameters(), lr=RATE)
        batches = Batches(strokes(self.examples, seed=0), BATCH, seed=0)
        with TrainingSession(model, NLLLoss(), optimizer) as session:
            seconds = [finish_epoch(session, batches) for _ in range(self.epochs)]
        score = evaluate(model, NLLLoss(), strokes(TEST_EXAMPLES, seed=1))
        assert isinstance(score, Score)
        return Outcome(seconds, score, checksum(model))


class NumpyRun(Run):
    def train(self, device: Device) -> Outcome:
        data = strokes(self.examples, seed=0), strokes(TEST_EXAMPLES, seed=1)
        params, seconds, *score = numpy_model.train(
            get_device(device, reproducible=True), *data, CLASSES, BATCH, self.epochs
        )
        return Outcome(seconds, Score(*score), checksum(params))


RUNS = (
    Run("mlp", 488, 4, "b307285654156bcd", 0.5295726656913757),
    Run("cnn", 168, 4, "f1389588569c914d", 1.4944623708724976),
)
NUMPY_RUN = NumpyRun("custom", 512, 4, "e9b233dd8dd9c924", 0.02441185526549816)
#: The checksum and the test loss after the long run.
TRANSFORMER = "96878a9934f48e7d", 0.5783474445343018


def strokes(count: int, seed: int) -> Examples:
    """Each class is a row or a column that is brighter than the noise. Only integers, so every machine has the same."""
    noise = shuffled(np.arange(count * _SIDE * _SIDE), seed, 0) % 166
    labels = np.arange(count) % CLASSES
    rows, columns = np.indices((_SIDE, _SIDE))
    patterns = np.array([(rows, columns)[label % 2] == 1 + 3 * (label // 2) for label in range(CLASSES)])
    pixels = noise.reshape(count, _SIDE, _SIDE) + 90 * patterns[labels]
    return Examples(pixels.astype(np.uint8)[:, None], labels, 255.0)


def _judge(trial: Trial, got: tuple[str, float], expected: tuple[str, float], tolerance: float) -> None:
    trial.compare_checksum(got[0], expected[0])
    found, loss = np.asarray(got[1], np.float32), widened(np.float32(expected[1]))
    trial.within("the test loss", found, loss, tolerance * loss, ulp(loss, "float32"), bits=False)


def _check(trial: Trial, run: Run) -> None:
    outcome = run.train(trial.device)
    _judge(trial, (outcome.checksum, outcome.score.loss), (run.checksum, run.loss), _LOSS_TOLERANCE)


def _check_transformer(trial: Trial) -> None:
    model, loss = transformer.train(get_device(trial.bare, reproducible=True))
    _judge(trial, (checksum(model), loss), TRANSFORMER, _LOSS_TOLERANCE)


def cases() -> Iterator[Case]:
    for run in (*RUNS, NUMPY_RUN):
        yield Case("training", run.model, partial(_check, run=run))
    yield Case("training", "transformer", _check_transformer, quick=False)
