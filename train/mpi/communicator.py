"""Joining an MPI job. mpi4py is imported only then."""

from __future__ import annotations

import math
import os
from collections import Counter
from typing import Any

import numpy as np

from ...devices import registry
from ...devices.backends.cpu import processor
from ...devices.runtime.checks import check_count, check_flag
from ...matrix.io.stored import traits_of
from ...nn.layer import Layer, place_rows
from ...optim.distributed.ranks import HasRanks
from .collectives import MpiRanks

#: Where the launchers of MPICH, Intel MPI, Open MPI and MVAPICH, and Slurm's, say how many ranks there are.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_INSTALL = "install Tercet's 'mpi' extra and an MPI library, as with: pip install mpi4py mpich"

_worlds: dict[bool, MpiRanks] = {}
_is_machine_shared = False


def launched_ranks() -> int:
    """How many processes the launcher says that it started. 0 stands for several, where it does not say."""
    sizes = [os.environ.get(name, "") for name in _SIZES]
    if "PMIX_RANK" in os.environ:
        sizes.append(os.environ.get("SLURM_STEP_NUM_TASKS", "0"))
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ImportError(f"training with several ranks needs MPI ({reason}); {_INSTALL}") from None
    count = launched_ranks()
    if MPI.COMM_WORLD.size == 1 and (count > 1 or os.environ.get("PMIX_RANK", "0") != "0"):
        raise ImportError(
            f"the launcher started {count or 'several'} ranks, but mpi4py's MPI library sees only one, so each would "
            f"train alone; use the mpiexec that comes with that library ({MPI.get_vendor()[0]})"
        )
    return MPI


def _share_machine(mpi: Any, everyone: Any) -> None:
    """Give each of a machine's ranks its own GPU, and its part of the cores that it may run on."""
    global _is_machine_shared
    _is_machine_shared = True
    local = everyone.Split_type(mpi.COMM_TYPE_SHARED, mpi.COMM_WORLD.rank)
    own = np.array(processor.allowed_cores(), np.int64)
    lengths = np.empty(local.size, np.int64)
    local.Allgather(np.array([own.size], np.int64), lengths)
    cores = np.empty(lengths.sum(), np.int64)
    local.Allgatherv(own, [cores, lengths.tolist()])
    masks = [mask.tolist() for mask in np.split(cores, lengths.cumsum()[:-1])]
    registry.share_machine(local.rank, cores_of(masks, local.rank, processor.cpu_quota()))
    local.Free()


def cores_of(masks: list[list[int]], rank: int, quota: float) -> int:
    """A core that several ranks may use counts in equal parts for each."""
    users = Counter(core for mask in masks for core in mask)
    share = math.fsum(1 / users[core] for core in masks[rank])
    return max(1, int(min(share, quota / len(masks)) + 1e-9))


class Communicator(HasRanks):
    """The ranks of an MPI job, or of an mpi4py communicator, for an optimizer's `communicator`.

    All of them must make it, before their model: "auto", "cuda" and "opencl" then name each rank's own GPU, the cores
    are shared out, and an uncaught exception ends the whole job. With `gpu_aware`, MPI is handed CUDA's own memory.
    A `comm` with only part of the job shares out nothing, so make one for the whole job first.
    """

    def __init__(self, comm: Any = None, *, gpu_aware: bool = False) -> None:
        gpu_aware, mpi = check_flag(gpu_aware, "gpu_aware"), _import_mpi()
        if comm is not None and not (isinstance(comm, mpi.Intracomm) and comm):
            raise TypeError(f"comm: got {type(comm).__name__}, expected an mpi4py Intracomm that this process is in")
        comm = mpi.COMM_WORLD if comm is None else comm
        # A part of the job cannot know which other ranks are on its machines.
        if not _is_machine_shared and comm.size == mpi.COMM_WORLD.size:
            _share_machine(mpi, comm)
        if comm != mpi.COMM_WORLD:
            self._ranks = MpiRanks(mpi, comm, gpu_aware)
            return
        if gpu_aware not in _worlds:
            _worlds[gpu_aware] = MpiRanks(mpi, mpi.COMM_WORLD, gpu_aware)
        self._ranks = _worlds[gpu_aware]

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._ranks.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._ranks.size

    def share(self, count: int, model: Layer | None = None) -> slice:
        """This rank's rows of a global batch of `count` samples. Later ranks get fewer, or none.

        Given the `model`, its dropout draws the masks of those rows, and its BatchNorm never gets a single one.
        """
        count = check_count(count, "count", 1)
        if model is not None and not isinstance(model, Layer):
            raise TypeError(f"model: got {type(model).__name__}, expected one of Tercet's layers, or None")
        least = 1 if model is None else max(traits_of(layer).least_samples for layer in model.layers().values())
        each, more = divmod(count, min(self.size, max(count // least, 1)))
        rows = slice(*(min(rank * each + min(rank, more), count) for rank in (self.rank, self.rank + 1)))
        if model is not None:
            place_rows(model.layers().values(), rows)
        return rows

    def __repr__(self) -> str:
        return f"<Communicator, rank {self.rank} of {self.size}>"
