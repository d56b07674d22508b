"""Showing a rank's last error, and aborting a job whose ranks can no longer meet."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

#: Gives the line to show for an error on a rank, or None where its traceback is wanted.
Wording = Callable[[BaseException, int | None], str | None]

#: What shows a traceback: the hook that was set before the first rank joined.
usual_hook = sys.__excepthook__
_wordings: list[Wording] = []


@contextmanager
def worded_by(wording: Wording) -> Iterator[None]:
    """For a command, which gets no chance to catch an error that aborts the job."""
    _wordings.append(wording)
    try:
        yield
    finally:
        _wordings.pop()


def show(error: BaseException, rank: int | None) -> None:
    if _wordings and (line := _wordings[-1](error, rank)) is not None:
        print(line, file=sys.stderr)
        return
    if rank is not None:
        print(f"On rank {rank}:", file=sys.stderr)
    usual_hook(type(error), error, error.__traceback__)


class Terminated(KeyboardInterrupt):
    """SIGTERM, in a command that treats it as Ctrl-C."""


def status_for(error: BaseException) -> int:
    """As a shell reports it: 128 and the number of the signal, if one was the cause."""
    return 143 if isinstance(error, Terminated) else 130 if isinstance(error, KeyboardInterrupt) else 1


def interrupt_for(status: float) -> KeyboardInterrupt | None:
    """The interrupt with this exit status, which is how ranks tell each other of one."""
    return next((error for error in (Terminated(), KeyboardInterrupt()) if status_for(error) == status), None)


def abort(mpi: Any, say: Callable[[], object], status: int) -> NoReturn:
    with suppress(Exception):
        say()
        sys.stdout.flush()
        sys.stderr.flush()
    # The launcher drops output that it has not passed on yet.
    time.sleep(0.2)
    mpi.COMM_WORLD.Abort(status)
    os._exit(status)
