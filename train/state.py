"""Where a session stands, and the signature of the callbacks that are told."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from ..matrix.matrix import Matrix

if TYPE_CHECKING:
    from .session import TrainingSession


class State(enum.Enum):
    """Callbacks get STEP_COMPLETED, and then one of COMPLETED, STOPPED and ERROR."""

    READY = enum.auto()
    RUNNING = enum.auto()
    STEP_COMPLETED = enum.auto()
    COMPLETED = enum.auto()
    STOPPED = enum.auto()
    ERROR = enum.auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")

    def __repr__(self) -> str:
        return f"State.{self.name}"


#: Gets the session, the state, the latest loss (None before a run's first step) and the batches trained in all.
Callback: TypeAlias = Callable[["TrainingSession", State, Matrix | None, int], object]
