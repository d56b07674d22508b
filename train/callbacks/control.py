"""Callbacks that act on a run: periodic checkpoints and early stopping."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...devices.runtime.checks import check_count, check_number
from ...matrix.matrix import Matrix
from ..state import State
from .loss_reader import LossReader

if TYPE_CHECKING:
    from ..session import TrainingSession


def check_path(path: str | os.PathLike[str]) -> str:
    """A missing folder is found before training, and not at the first write."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path: got {type(path).__name__}, expected a path")
    name = os.fsdecode(path)
    if not name or os.path.isdir(name) or not os.path.isdir(os.path.dirname(name) or "."):
        raise ValueError(f"path: got {name!r}, expected a file in a folder that exists")
    return name


class Checkpoint:
    """Saves the session every so many steps, and when a run completes or stops. "{step}" in the path is filled in."""

    def __init__(self, path: str | os.PathLike[str], *, every: int = 1000) -> None:
        self.path, self.every = check_path(path), check_count(every, "every", 1)
        if self.path.lower().endswith((".npz", ".json")):
            raise ValueError(f"path: got {self.path!r}, expected a .safetensors file, which can hold an optimizer")

    def __call__(self, session: TrainingSession, state: State, loss: Matrix | None, step: int) -> None:
        if step % self.every == 0 if state is State.STEP_COMPLETED else state is not State.ERROR and loss is not None:
            session.save(self.path.replace("{step}", str(step)))


class EarlyStopping:
    """Stops a run once `patience` scores in a row have failed to be more than `min_delta` below the best.

    A score is taken every so many steps: `metric(session)`, or else the mean training loss since the last one.
    """

    def __init__(
        self,
        patience: int = 3,
        *,
        every: int = 100,
        min_delta: float = 0.0,
        metric: Callable[[TrainingSession], float | Matrix] | None = None,
    ) -> None:
        self.patience, self.every = check_count(patience, "patience", 1), check_count(every, "every", 1)
        self.min_delta = check_number(min_delta, "min_delta")
        if metric is not None and not callable(metric):
            raise TypeError(f"metric: got {type(metric).__name__}, expected a function of the session")
        self.best, self.best_step, self.stopped = math.inf, 0, False
        self._metric, self._reader = metric, LossReader()
        self._total, self._count, self._misses = 0.0, 0, 0

    def __call__(self, session: TrainingSession, state: State, loss: Matrix | None, step: int) -> None:
        # Waiting when a score is due makes every device stop at the same step.
        is_due = step % self.every == 0 and state in (State.STEP_COMPLETED, State.COMPLETED)
        for _, value in self._reader.read(session, state, loss, step, wait=is_due):
            if math.isfinite(value):
                self._total, self._count = self._total + value, self._count + 1
        if not is_due:
            return
        mean = self._total / self._count if self._count else math.nan
        score, self._total, self._count = mean if self._metric is None else float(self._metric(session)), 0.0, 0
        if score < self.best - self.min_delta:
            self.best, self.best_step, self._misses = score, step, 0
        else:
            self._misses += 1
        self.stopped = self._misses >= self.patience
        if self.stopped:
            session.stop()
