"""Data parallelism on one machine: `cnn` on two ranks of one thread, and the memory that sharded state saves.

Each workload starts real MPI jobs, whose ranks run `benchmarks/rank.py`.
"""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from ..harness import TERCET, Bench, Row, Workload, quartiles

ONE, SHARDED, DDP = "one rank", "two ranks, sharded state", "torch DDP on gloo, two ranks"
#: What the machine allows: its cores may share a cache, or be two threads of one core.
APART = "half batches, no messages"
_TARGETS = {ONE: 1.6, DDP: 1.0}
_ROOT = Path(__file__).resolve().parents[2]


def workloads(bench: Bench) -> dict[str, Workload]:
    return {"cnn-ranks": partial(_speed, bench), "sharding": partial(_memory, bench)} if bench.backend == "cpu" else {}


def _launcher() -> str | None:
    found = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    return found if importlib.util.find_spec("mpi4py") else None


def _job(launcher: str, ranks: int, *words: object) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        command = [launcher, "-n", str(ranks), sys.executable, "-m", "benchmarks.rank", folder, *map(str, words)]
        threads = dict.fromkeys(("TERCET_NUM_THREADS", "OMP_NUM_THREADS"), "1")
        return json.loads(subprocess.check_output(command, cwd=_ROOT, env=os.environ | threads))


def _speed(bench: Bench) -> list[Row]:
    if (launcher := _launcher()) is None:
        return [Row(TERCET, note="missing: mpi4py and mpiexec")]
    result = _job(launcher, 2, "speed", bench.rounds, 60 if bench.pause else 2)
    rows, ours = [], statistics.median(result["times"][TERCET])
    for name, times in result["times"].items():
        rows.append(row := Row(name, least_ratio=_TARGETS.get(name), note=result["notes"].get(name, "")))
        if times:
            row.value, row.quartiles = statistics.median(times), quartiles(times)
            row.ratio = None if name == TERCET else statistics.median(times) / ours
    return rows


def _memory(bench: Bench) -> list[Row]:
    if (launcher := _launcher()) is None or not Path("/proc/self/status").exists():
        return [Row("a parameter", note="missing: mpi4py, mpiexec or /proc")]
    rows, model = [], "GPT2" if bench.pause else "MLP"
    for ranks, mode in (1, "alone"), (2, "replicated"), (2, "sharded"), (4, "sharded"):
        found = _job(launcher, ranks, "memory", model, mode)
        note = f"the largest peak over weights and gradients, with a save; {found['state']:.2f} B of it is state"
        rows.append(Row(f"{ranks} rank(s), {mode}, a parameter", found["peak"], "B", note=note))
    return rows
