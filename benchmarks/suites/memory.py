"""The peak memory of a transformer's step under `jit`, tracing included, beside the plain call's."""

from __future__ import annotations

import gc
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tercet

from .. import networks
from ..harness import Bench, Row, Workload


def workloads(bench: Bench) -> dict[str, Workload]:
    return {"jit-memory": partial(_compare, bench)} if bench.device.info.memory == "host" else {}


def _peak(bench: Bench, wrap: Callable[[Any], Any]) -> int:
    weights = {name: tercet.Matrix(x, device=bench.device) for name, x in networks.transformer_weights().items()}
    optimizer, gradients = tercet.optim.Adam(weights), tercet.grad(networks.transformer(np))
    step, batch = wrap(lambda *batch: optimizer.step(gradients(weights, *batch))), networks.transformer_batch()
    gc.collect()
    bench.device.release_memory()
    tracemalloc.start()
    try:
        for _ in range(4):
            step(*batch)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _compare(bench: Bench) -> list[Row]:
    # The first run of each fills the caches of kernels and plans.
    plain, jitted = ([_peak(bench, wrap) for _ in range(2)][1] for wrap in (lambda function: function, tercet.jit))
    return [Row("the plain call", plain, "B"), Row("under jit", jitted, "B", most=plain, note="on the host's heap")]
