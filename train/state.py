"""Where a session stands."""

from __future__ import annotations

import enum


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
