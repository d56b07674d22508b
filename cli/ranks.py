"""What `tercet train` does differently under `mpiexec`."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ..matrix.matrix import Matrix
from ..train.mpi import Communicator, launched_ranks
from ..train.session import TrainingSession
from ..train.state import Callback, State


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("under mpiexec").add_argument
    add("--shard-state", action="store_true", help="keep only a share of the optimizer's state on each rank")
    add("--gpu-aware-mpi", action="store_true", help="hand MPI the GPU's memory, not a copy on the host")


def join(arguments: argparse.Namespace) -> Communicator | None:
    """None where this process was started alone."""
    if launched_ranks() == 1:
        return None
    try:
        return Communicator(gpu_aware=arguments.gpu_aware_mpi)
    except ImportError as error:
        raise OSError(str(error)) from None


@contextmanager
def downloading_once(communicator: Communicator | None, data: str) -> Iterator[None]:
    """Rank 0 goes first where the data is not a path, so that the others find what it has fetched."""
    if communicator is None:
        yield
        return
    is_named = any(row[0] for row in communicator._ranks.meet("finding the data", not os.path.exists(data)))
    if is_named and communicator.rank:
        communicator._ranks.meet("reading the data")
    yield
    if is_named and not communicator.rank:
        communicator._ranks.meet("reading the data")


@contextmanager
def stopping_together(communicator: Communicator | None) -> Iterator[list[Callback]]:
    """Callbacks that turn Ctrl-C into a stop. It reaches each rank at another moment, but all stop after one step."""
    if communicator is None:
        yield []
        return
    presses: list[object] = []

    def stop_if_pressed(session: TrainingSession, state: State, loss: Matrix | None, step: int) -> None:
        if presses:
            session.stop()

    handler = signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        yield [stop_if_pressed]
    finally:
        signal.signal(signal.SIGINT, handler)
