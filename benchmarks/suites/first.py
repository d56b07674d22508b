"""The first step of a new process, with its tracing and compiling, from an empty cache and a warm one, beside JAX's."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from .. import trainers
from ..harness import Bench, Missing, Row, Workload, quartiles

COLD, WARM = "Tercet, empty cache", "Tercet, warm cache"
#: As a multiple of JAX's time.
_MOST = {COLD: 1.5, WARM: 0.25}
#: The drivers' own caches count too.
_CACHES = "TERCET_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"


def workloads(bench: Bench) -> dict[str, Workload]:
    return {f"first-{name}": partial(_compare, bench, name) for name in ("mlp", "transformer")}


def _seconds(library: str, bench: Bench, name: str, cache: str) -> float:
    command = [sys.executable, "-m", "benchmarks.first_step", library, bench.device.info.name, name]
    environment, root = os.environ | dict.fromkeys(_CACHES, cache), Path(__file__).parents[2]
    return float(subprocess.check_output(command, env=environment, cwd=root))


def _compare(bench: Bench, name: str) -> list[Row]:
    libraries = {COLD: "tercet", WARM: "tercet", trainers.JAX: "jax"}
    try:
        trainers.jax_on(bench)
    except Missing:
        del libraries[trainers.JAX]
    times: dict[str, list[float]] = {subject: [] for subject in libraries}
    for _ in range(min(bench.rounds, 5)):
        with tempfile.TemporaryDirectory() as cache:
            for subject, library in libraries.items():
                times[subject].append(_seconds(library, bench, name, cache))
    rows = [Row(subject, statistics.median(own), quartiles=quartiles(own)) for subject, own in times.items()]
    for subject, most in _MOST.items() if trainers.JAX in times else ():
        share = statistics.median(a / b for a, b in zip(times[subject], times[trainers.JAX]))
        rows.append(Row(f"{subject}, over JAX", share, "x", most=most))
    return rows
