"""How `tercet train` answers Ctrl-C, and the SIGTERM with which a scheduler ends a job."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..matrix.matrix import Matrix
from ..optim.distributed.ranks import ranks_of
from ..train.mpi import aborts
from ..train.mpi.communicator import Communicator
from ..train.session import TrainingSession
from ..train.state import State


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Any) -> Iterator[None]:
    is_allowed = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_allowed}
    try:
        yield
    finally:
        for number, previous in before.items():
            # None stands for a handler that Python did not set, and so cannot set again.
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


class StopSignals:
    """Remembers a request to stop. As a callback it stops the session; all ranks then stop after the same step."""

    def __init__(self, communicator: Communicator | None) -> None:
        self._communicator = communicator
        #: The exit status that the signal calls for, or 0.
        self._status = 0

    @contextmanager
    def sigterm_as_ctrl_c(self) -> Iterator[None]:
        # A program that calls the command with a handler of its own, or ignores the signal, keeps that choice.
        is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        usual = sys.unraisablehook
        # `check` makes up for an exception that is lost in a finalizer, so its traceback need not be shown.
        sys.unraisablehook = lambda lost: None if lost.exc_type is aborts.Terminated else usual(lost)
        try:
            with _handling([signal.SIGTERM] if is_free else [], self._terminate):
                yield
        finally:
            sys.unraisablehook = usual

    @contextmanager
    def training(self) -> Iterator[None]:
        """A signal reaches each rank at another moment, so with several ranks it is only noted."""
        with _handling([] if self._communicator is None else [signal.SIGINT, signal.SIGTERM], self._note):
            yield

    def _note(self, number: int, _: object) -> None:
        self._status = 128 + number

    def _terminate(self, number: int, frame: object) -> None:
        # The status is kept as well as raised, because Python drops an exception that is raised inside a finalizer.
        self._note(number, frame)
        # Launchers often send it twice, and the second must not abandon the save that the first has begun.
        if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            raise aborts.Terminated

    def __call__(self, session: TrainingSession, state: State, loss: Matrix | None, step: int) -> None:
        if self._status:
            session.stop()

    def check(self) -> None:
        """Raise if a signal has come, to any rank."""
        status: float = self._status
        if self._communicator is not None:
            status = max(row[0] for row in ranks_of(self._communicator).rendezvous("the end of an epoch", status))
        if interrupt := aborts.interrupt_for(status):
            raise interrupt
