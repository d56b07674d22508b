"""What `tercet train --reproducible` costs: epochs of each recipe with and without it.

The mode only keeps products of 2^28 multiply-adds or more from a vendor's library, which a batch of 64 never reaches
and one of 8,192 does. A device without such a library runs the same code both ways, so its ratio shows the noise.
"""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial
from itertools import islice

import tercet

from ..harness import Bench, Contender, Row, Workload
from . import training

#: The most that an epoch may take on a CPU, as a multiple of its time without the mode.
_MOST = 1.1
#: Each has a job of the training suite, a batch size and the steps of one turn.
_WORKLOADS = {
    "mlp": ("mlp-adam", training.BATCH, 100),
    "cnn": ("cnn-adam", training.BATCH, 6),
    "mlp-8192": ("mlp-adam", 8192, 8),
}


def workloads(bench: Bench) -> dict[str, Workload]:
    if bench.backend not in ("cpu", "cuda", "opencl"):
        return {}
    return {name: partial(_cost, bench, *entry) for name, entry in _WORKLOADS.items()}


def _contender(bench: Bench, job: str, batch: int, steps: int) -> Contender:
    session, batches = training.session_for(bench, training.JOBS[job]), training.endless(training.data()[0], batch)
    return Contender(lambda: session.run(islice(batches, steps)), bench.device.synchronize)


def _cost(bench: Bench, job: str, batch: int, steps: int) -> list[Row]:
    steps = steps if bench.pause else 3
    benches = {
        "default": bench,
        "--reproducible": replace(bench, device=tercet.get_device(bench.device, reproducible=True)),
    }
    # Both use the same threads, so they need no pause, and many short turns leave less noise.
    brisk = replace(bench, rounds=bench.rounds * (7 if bench.pause else 1), burst=0, pause=0)
    times = brisk.race({name: _contender(each, job, batch, steps) for name, each in benches.items()})
    turns = -(-len(training.data()[0].y) // batch) / steps
    rows = [Row(name, statistics.median(seconds) * turns, note="an epoch") for name, seconds in times.items()]
    # Round by round, so that the machine's drift cancels.
    ratio = statistics.median(second / first for first, second in zip(*times.values()))
    return [*rows, Row("with it over without", ratio, "x", most=_MOST if bench.backend == "cpu" else None)]
