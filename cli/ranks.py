"""What `tercet train` does differently under `mpiexec`."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from ..optim.distributed.ranks import ranks_of
from ..train.mpi.communicator import Communicator, launched_ranks

#: A rank's number on its machine, from the launchers of MPICH and Intel MPI, Open MPI, MVAPICH and Slurm.
_LOCAL_RANKS = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("under mpiexec").add_argument
    add("--shard-state", action="store_true", help="keep only a share of the optimizer's state on each rank")
    add("--gpu-aware-mpi", action="store_true", help="hand MPI the GPU's memory, not a copy on the host")


def join(gpu_aware: bool = False) -> Communicator | None:
    """None where this process was started alone."""
    if launched_ranks() == 1:
        return None
    try:
        with warnings.catch_warnings():
            # mpi4py warns when the launcher belongs to another MPI library, which Tercet's own error says too.
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            return Communicator(gpu_aware=gpu_aware)
    except ImportError as error:
        _leave_without_mpi(f"tercet: error: {error}")


def _leave_without_mpi(message: str) -> NoReturn:
    """The first rank of each machine speaks, since the ranks cannot meet."""
    if next((os.environ[name] for name in _LOCAL_RANKS if name in os.environ), "0") != "0":
        # A launcher may end the job at the first exit, before the message is out.
        time.sleep(1)
        sys.exit(1)
    print(message, file=sys.stderr, flush=True)
    if os.environ.get("MPI_LOCALNRANKS") not in (None, str(launched_ranks())):
        # Other machines may have MPI. MPICH lets their ranks wait for ever for one that exits, but not one that dies.
        time.sleep(0.2)
        signal.raise_signal(signal.SIGTERM)
    sys.exit(1)


@contextmanager
def downloading_once(communicator: Communicator | None, data: str) -> Iterator[None]:
    """Rank 0 goes first where the data is not a path, so that the others find what it has fetched."""
    if communicator is None:
        yield
        return
    is_named = any(row[0] for row in ranks_of(communicator).rendezvous("finding the data", not os.path.exists(data)))
    if is_named and communicator.rank:
        ranks_of(communicator).rendezvous("reading the data")
    yield
    if is_named and not communicator.rank:
        ranks_of(communicator).rendezvous("reading the data")
