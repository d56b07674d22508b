"""How a job ends: no rank is left waiting, and each error is shown once."""

from __future__ import annotations

import atexit
import math
import os
import signal
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from types import TracebackType

from . import aborts, rendezvous
from .rendezvous import CRASHED, EXITED, RankError, Rendezvous, summary, wait

#: The name of a session's thread, which may be at a rendezvous while the main one crashes.
TRAINING_THREAD = "tercet-training"

_groups: list[Rendezvous] = []


def _close_all() -> list[Rendezvous]:
    """The groups of ranks that this process was part of, the largest first."""
    own = [group for group in _groups if group._process == os.getpid() and not group._mpi.Is_finalized()]
    _groups.clear()
    if any(group.size > 1 for group in own) and threading.current_thread() is threading.main_thread():
        # The others count on this rank until the last rendezvous, and it is leaving anyway.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return sorted(own, key=lambda group: -group.size)


def _end(own: Sequence[Rendezvous], purpose: bytes, numbers: Sequence[float], seconds: float) -> bool:
    """Whether all their ranks came to an end in time."""
    left = list(own)

    def is_done() -> bool:
        left[:] = [group for group in left if not group._has_ended_with_all(purpose, numbers)]
        return not left

    return wait(is_done, seconds)


def end_job(error: BaseException, show: Callable[[], object]) -> None:
    """For an error that ends this process. Each distinct one is shown once, and no rank is left waiting."""
    fingerprint = isinstance(error, RankError), zlib.crc32(summary(error).encode(errors="replace"))
    if not (own := _close_all()):
        show()
        return
    largest = own[0]
    is_training = largest.size > 1 and any(thread.name == TRAINING_THREAD for thread in threading.enumerate())
    if is_training or not _end(own, CRASHED, fingerprint, rendezvous._PATIENCE_SECONDS):
        aborts.abort(largest._mpi, show, aborts.status_for(error))
    errors = {rank: row[1:3] for rank, row in enumerate(largest._rows()) if row[0] == CRASHED}
    # Errors that only follow from another are shown if there is nothing better.
    causes = {rank: found for rank, found in errors.items() if not found[0]} or dict(list(errors.items())[:1])
    if largest.rank == next((rank for rank, found in causes.items() if found == fingerprint), None):
        show()
        sys.stderr.flush()
    # A launcher kills the others as soon as one has failed, perhaps before the message is out.
    largest._comm.Barrier()
    if largest.size < largest._mpi.COMM_WORLD.size:
        # The rest of the job comes to no rendezvous of this group, and may be waiting for this rank.
        aborts.abort(largest._mpi, lambda: None, aborts.status_for(error))


def rank_of_process() -> int | None:
    """None outside a job of several ranks."""
    return _groups[0].rank if _groups and _groups[0].size > 1 else None


def _on_uncaught(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    rank = rank_of_process()
    end_job(error, lambda: aborts.show(error, rank))


def _on_exit() -> None:
    own = _close_all()
    _end(own, EXITED, (), math.inf)
    if own and any(row[0] == CRASHED for row in own[0]._rows()):
        own[0]._comm.Barrier()


def watch(group: Rendezvous) -> None:
    """When this process ends, it tells their other ranks."""
    if not _groups and sys.excepthook is not _on_uncaught:
        aborts.usual_hook, sys.excepthook = sys.excepthook, _on_uncaught
        atexit.register(_on_exit)
    _groups.append(group)
