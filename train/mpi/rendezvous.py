"""How ranks find out that they no longer do the same thing.

Before any data moves, the ranks exchange a small note with what each has come for. So an exception, an early exit or
a call on only some ranks is seen by all, and raised as an error.
"""

from __future__ import annotations

import hashlib
import math
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from ...devices.runtime.signals import Interrupts
from . import aborts

_NOTE = struct.Struct("24s5d")
_FAILED, CRASHED, EXITED = (word.ljust(24, b"\0") for word in (b"a failure", b"an uncaught error", b"its exit"))
#: How long a rank that has failed waits to tell the others, before it aborts the job.
_PATIENCE_SECONDS = 3.0
#: A wait spins this long, and then sleeps, so that a rank that works alone has the cores.
_SPIN_SECONDS, _NAP_SECONDS = 0.02, 0.001
_MESSAGE_BYTES = 2000

# With more ranks than cores, the one that is awaited may need this core.
_yield = getattr(os, "sched_yield", lambda: None)


class RankError(RuntimeError):
    """Another rank has failed or ended, or is doing something else."""


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def wait(is_done: Callable[[], bool], seconds: float = math.inf) -> bool:
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        if waited > _SPIN_SECONDS:
            time.sleep(_NAP_SECONDS)
        else:
            _yield()
    return True


class Rendezvous:
    """The control channel of a group of ranks. `Ranks` describes its public methods."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        # A communicator of its own, so that a note can never be taken for data or for a message of the user's.
        self._comm = comm.Dup()
        self._mpi, self._process = mpi, os.getpid()
        self.rank: int = comm.rank
        self.size: int = comm.size
        self._notes = bytearray(_NOTE.size * self.size)
        self._request: Any = None
        #: The error that the latest rendezvous raised, which every rank has seen and so need not be reported.
        self._known: BaseException | None = None

    def _post(self, purpose: bytes, numbers: Sequence[float]) -> None:
        self._sent, self._known = _NOTE.pack(purpose, *numbers, *(0,) * (5 - len(numbers))), None
        self._request = self._comm.Iallgather(self._sent, self._notes)

    def _known_to_all(self, error: BaseException) -> BaseException:
        self._known = error
        return error

    def _is_known_to_all(self, error: BaseException | None) -> bool:
        return error is not None and (error is self._known or self._is_known_to_all(error.__context__))

    def _is_answered(self) -> bool:
        if self._request is not None and self._request.Test():
            self._request = None
        return self._request is None

    def _rows(self) -> list[tuple[Any, ...]]:
        return list(_NOTE.iter_unpack(self._notes))

    def _text_of(self, root: int, text: str) -> str:
        data = text.encode(errors="backslashreplace") if self.rank == root else b""
        length = bytearray(struct.pack("q", len(data)))
        self._comm.Bcast(length, root)
        received = bytearray(data) if self.rank == root else bytearray(struct.unpack("q", length)[0])
        self._comm.Bcast(received, root)
        return received.decode()

    def _failure_among(self, rows: Sequence[tuple[Any, ...]], own: str = "") -> BaseException | None:
        """Every rank of a rendezvous calls this, since the first that failed sends its message."""
        rank = next((rank for rank, row in enumerate(rows) if row[0] == _FAILED), None)
        if rank is None:
            return None
        text = self._text_of(rank, own[:_MESSAGE_BYTES])
        return aborts.interrupt_for(rows[rank][1]) or RankError(f"rank {rank} failed with {text}")

    def rendezvous(self, purpose: str, *numbers: float) -> Sequence[Sequence[float]]:
        self._post(purpose.encode(), numbers)
        try:
            while not wait(self._is_answered, _PATIENCE_SECONDS):
                Interrupts.stop_waiting()
        except BaseException as error:
            self._abort_job(max(aborts.status_for(error), 130))
        rows = self._rows()
        own = rows[self.rank][0]
        for rank, row in enumerate(rows):
            if row[0] != own:
                other = row[0].rstrip(b"\0").decode()
                raise self._known_to_all(
                    self._failure_among(rows)
                    or RankError(
                        f"rank {rank} has come to {other} while rank {self.rank} is at {purpose}; "
                        f"all ranks must make the same calls, for the same number of steps"
                    )
                )
        return [row[1:] for row in rows]

    def _abort_job(self, status: int) -> NoReturn:
        """A signal's handler has raised during a wait. The others will go on to send data that nobody receives."""
        aborts.abort(self._mpi, lambda: print(f"tercet: rank {self.rank} was interrupted", file=sys.stderr), status)

    def check_agreement(self, purpose: str, facts: Mapping[str, str]) -> None:
        import json

        text = json.dumps(facts)
        digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest(), "little")
        digests = [row[0] for row in self.rendezvous(purpose, digest)]
        rank = next((rank for rank, other in enumerate(digests) if other != digests[0]), None)
        if rank is not None:
            first, second = (json.loads(self._text_of(root, text)) for root in (0, rank))
            name = next((name for name in first | second if first.get(name) != second.get(name)), None)
            raise self._known_to_all(
                ValueError(
                    f"the ranks disagree on {name or 'the order of their settings'}: rank 0 has "
                    f"{first.get(name, 'none')}, and rank {rank} has {second.get(name, 'none')}"
                )
            )

    def report(self, error: BaseException, seconds: float | None = None) -> None:
        """Make the others' next rendezvous raise. If they do not come to one in time, the job is aborted."""
        if self._is_known_to_all(error):
            return
        self._post(_FAILED, [aborts.status_for(error)])
        if not wait(self._is_answered, seconds or _PATIENCE_SECONDS):
            aborts.abort(self._mpi, lambda: aborts.show(error, self.rank), aborts.status_for(error))
        self._failure_among(self._rows(), summary(error))
        self._known_to_all(error)

    @contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        self.rendezvous(purpose)
        try:
            yield
        except BaseException as error:
            self.report(error, math.inf)
            raise
        self.rendezvous(purpose)

    def _has_ended_with_all(self, purpose: bytes, numbers: Sequence[float]) -> bool:
        """To be called until it is true. Ranks that still work raise at their rendezvous, and so come here too."""
        if self._request is None:
            self._post(purpose, numbers)
        if not self._is_answered():
            return False
        self._failure_among(rows := self._rows())
        return all(row[0] in (CRASHED, EXITED) for row in rows)
