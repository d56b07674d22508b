"""Many cases in one MPI job, since ranks take a second to start.

A case is a function in a module of this folder. It runs on every rank, and a failure on one ends it on all.
"""

import hashlib
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import numpy as np

from tests.backends import choose_cuda, open_backend
from tests.ranks import start_ranks, wait_for


class Job:
    """What a case is given."""

    def __init__(self, backend, folder):
        from mpi4py import MPI

        from tercet.train import Communicator

        self.world, self.comm, self.folder = Communicator(), MPI.COMM_WORLD, Path(folder)
        self.rank, self.size, self.is_last = self.world.rank, self.world.size, self.world.rank == self.world.size - 1
        self.device = open_backend(backend)

    def everyones(self, value):
        # A meeting first, which raises where the exchange would wait for a rank that has failed.
        self.world._ranks.rendezvous("a comparison")
        return self.comm.allgather(value)

    def assert_same_on_all(self, arrays):
        digests = self.everyones([hashlib.sha256(np.asarray(array).tobytes()).digest() for array in arrays])
        assert digests == [digests[0]] * self.size


def run_cases(count, folder, *names, backend="cpu"):
    """A name is "module.case", or "module" for all of its cases. Those that take `shard` run both ways."""
    result = wait_for(start_ranks(count, "-m", __name__, backend, folder, *names))
    assert result.returncode == 0, result.stdout + result.stderr
    reports = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(count)]
    failures = [
        f"{case}, rank {n}: {text}" for n, report in enumerate(reports) for case, text in report.items() if text
    ]
    assert reports[0]
    assert not failures, "\n".join(sorted(failures))


def _cases(names):
    for module, _, name in (name.partition(".") for name in names):
        members = vars(importlib.import_module(f"tests.mpi.{module}"))
        yield from [members[f"case_{name}"]] if name else [x for key, x in members.items() if key.startswith("case_")]


def main(backend, folder, *names):
    from tercet.train import RankError

    if backend == "cuda":
        choose_cuda()
    job, report = Job(backend, folder), {}
    for case in _cases(names):
        for arguments in [(False,), (True,)] if case.__code__.co_argcount == 2 else [()]:
            label = f"{case.__name__}{', sharded' * any(arguments)}"
            # For the message of a job that hangs.
            os.write(1, f"rank {job.rank}: {label}\n".encode())
            try:
                with job.world._ranks.together("a case"):
                    case(job, *arguments)
                report[label] = None
            except RankError as error:
                report[label] = str(error)[:200]
            except BaseException:
                report[label] = traceback.format_exc()
    (job.folder / f"rank{job.rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
