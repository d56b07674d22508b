"""The count of an optimizer's steps."""

from __future__ import annotations

from ..result import StepResult


class StepCount:
    """An optimizer has one. Each parameter's own count is an offset from it, so a step counts once for all."""

    __slots__ = ("launched", "may_be_skipped")

    def __init__(self) -> None:
        #: The steps that have been applied, with the last one even if the device may yet skip it.
        self.launched = 0
        #: The result of that step, in that case.
        self.may_be_skipped: StepResult | None = None

    def applied(self) -> int:
        """This waits for the last step if it may have been skipped."""
        if self.may_be_skipped is not None:
            self.launched, self.may_be_skipped = self.launched - self.may_be_skipped.skipped, None
        return self.launched


#: What a parameter follows while it gets no gradient.
STOPPED = StepCount()
