"""Every step's loss as a number, for callbacks that should not wait for a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...matrix.matrix import Matrix
from ..state import State

if TYPE_CHECKING:
    from ..session import TrainingSession


class LossReader:
    """Shares the value that the session read for its NaN check, which on a GPU is one step behind."""

    def __init__(self) -> None:
        self._seen: Matrix | None = None
        self._pending: list[tuple[int, Matrix]] = []

    def read(
        self, session: TrainingSession, state: State, loss: Matrix | None, step: int, wait: bool = False
    ) -> list[tuple[int, float]]:
        """The steps and losses that have become known. The end of a run gives all that are left."""
        if loss is not None and loss is not self._seen:
            self._seen = loss
            self._pending.append((step, loss))
        checked, value = session._checked
        is_held = not wait and state is State.STEP_COMPLETED and loss is not checked
        count = len(self._pending) - is_held
        known, self._pending = self._pending[:count], self._pending[count:]
        return [(number, value if matrix is checked else matrix.item()) for number, matrix in known]
