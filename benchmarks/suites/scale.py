"""Up to 100,000 tensors of 8 values in one Adam with clipping. In linear time, the cost of each tensor stays the same.

Each phase runs once, with the collector on, and is timed by the processor time of the process.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tercet

from ..harness import Bench, Row, Workload

_FEW = 2_000
#: Time that grew with the square of the count would give 50 for the larger workload.
_MOST_GROWTH = 3.0


def workloads(bench: Bench) -> dict[str, Workload]:
    return {f"tensors-{count // 1000}k": partial(measure, bench, count) for count in (20_000, 100_000)}


def seconds_a_tensor(device: tercet.Device, count: int) -> dict[str, float]:
    values = np.random.default_rng(0).standard_normal((2, count, 8), np.float32)
    params, gradients = ([tercet.Matrix(row, device=device) for row in rows] for rows in values)
    model, make = {str(number): p for number, p in enumerate(params)}, partial(tercet.optim.Adam, max_grad_norm=1.0)
    seconds = {}

    def timed(phase: str, call: Callable[..., Any], *arguments: Any) -> Any:
        device.synchronize()
        start = time.process_time()
        result = call(*arguments)
        device.synchronize()
        seconds[phase] = (time.process_time() - start) / count
        return result

    optimizer = timed("construction", make, params)
    for phase in ("first step", "second step", "steady step"):
        timed(phase, optimizer.step, gradients)
    timed("load_state_dict", optimizer.load_state_dict, timed("state_dict", optimizer.state_dict))
    with tempfile.TemporaryDirectory() as folder:
        for call in (tercet.save, tercet.load):
            timed(call.__name__, call, Path(folder, "run.safetensors"), model, optimizer)
    optimizer = make(params[:1])
    timed("add_group for each", lambda: [optimizer.add_group([p]) for p in params[1:]])
    return seconds


def measure(bench: Bench, count: int) -> list[Row]:
    # The first run only compiles.
    _, few, many = (seconds_a_tensor(bench.device, size) for size in (3, _FEW, count))
    return [
        Row(
            f"{phase}, growth a tensor",
            many[phase] / few[phase],
            "x",
            most=_MOST_GROWTH,
            note=f"{1e6 * few[phase]:.3g} us among {_FEW:,}, {1e6 * many[phase]:.3g} us among {count:,}",
        )
        for phase in few
    ]
