"""A float32 Adam step through the public `step`."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias
from unittest import mock

import numpy as np

import tercet

from .. import adams
from ..adams import BETA1, BETA2, EPS, LR, Stepper
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload, quartiles, time_calls
from ..models import GPT2, MANY, MLP, Array, Shapes, count, values

TORCH, OPTAX, NUMPY = "torch fused", "optax, jitted", "NumPy, in place"
TINYGRAD = {"tinygrad, jitted": adams.TinygradAdam, "tinygrad, jitted and fused": adams.TinygradFusedAdam}
LOOP, COPY = "memory loop", "device copy"
_PEERS: dict[str, Mapping[str, type[Stepper]]] = {
    "cpu": {TORCH: adams.TorchAdam, OPTAX: adams.OptaxAdam, NUMPY: adams.NumpyAdam},
    "cuda": {TORCH: adams.TorchAdam, OPTAX: adams.OptaxAdam},
    "opencl": TINYGRAD,
}
#: Bytes a parameter: four float32 reads and three writes.
_TRAFFIC = 28
_2_20: Shapes = [(2**20,)]
_2_24: Shapes = [(2**24,)]

#: How a workload drives an optimizer, given the values of its gradients.
Style: TypeAlias = Callable[[Stepper, Sequence[Array]], Contender]


def workloads(bench: Bench) -> dict[str, Workload]:
    steps = partial(partial, _steps, bench)
    checks = {"flat": partial(_flat, bench), "memory": partial(_memory, bench)}
    if bench.is_gpu:
        # They take a minute to compile a step over 1,000 tensors.
        slow = (OPTAX, *TINYGRAD)
        return {
            "small": steps(MLP, {TORCH: 2}),
            "many": steps(MANY, {TORCH: 2}, without=slow),
            "many-fresh": steps(MANY, {}, _fresh, without=slow),
            "2^20": steps(_2_20, {}),
            "2^24": steps(_2_24, {}),
            "gpt2": steps(GPT2, {COPY: 0.9}, without=tuple(TINYGRAD)),
            **checks,
        }
    if bench.backend == "opencl":
        return {
            "small": steps(MLP, dict.fromkeys(TINYGRAD, 5)),
            "2^20": steps(_2_20, dict.fromkeys(TINYGRAD, 3)),
            "2^24": steps(_2_24, dict.fromkeys(TINYGRAD, 1.5)),
            **checks,
        }
    return {
        "small": steps(MLP, {TORCH: 4}),
        "many": steps(MANY, {TORCH: 10}),
        "many-fresh": steps(MANY, {TORCH: 3}, _fresh),
        "2^20": steps(_2_20, {TORCH: 1.4}),
        "gpt2": steps(GPT2, {TORCH: 1, LOOP: 0.95}),
        "alternating": steps(_2_20, {TORCH: 4}, _alternating),
        "start": partial(_start, bench),
        **checks,
    }


def _steady(stepper: Stepper, _: Sequence[Array]) -> Contender:
    return Contender(stepper.step, stepper.wait)


def _fresh(stepper: Stepper, gradients: Sequence[Array]) -> Contender:
    # While earlier gradients live, the allocator cannot hand out their addresses again.
    earlier: deque[list[Any]] = deque(maxlen=2)

    def renew() -> None:
        earlier.append(stepper.gradients)
        stepper.load(gradients)

    return Contender(stepper.step, stepper.wait, renew)


def _alternating(stepper: Stepper, _: Sequence[Array]) -> Contender:
    """As in a NumPy model, where the optimizer's threads meet those of BLAS."""
    a, b, product = (array.copy() for array in values([(256, 256)] * 3, seed=0))

    def run() -> None:
        np.matmul(a, b, out=product)
        stepper.step()
        stepper.wait()

    return Contender(run)


def _steps(
    bench: Bench, shapes: Shapes, targets: Mapping[str, float], style: Style = _steady, without: Sequence[str] = ()
) -> list[Row]:
    weights, history = values(shapes, seed=0), [values(shapes, seed) for seed in (1, 2, 3)]
    expected = reference(weights, history)
    contenders: dict[str, Contender | Missing] = {}
    kinds: dict[str, type[Stepper]] = {TERCET: adams.TercetAdam, **_PEERS.get(bench.backend, {})}
    for name, kind in kinds.items():
        if name in without:
            continue
        try:
            contenders[name] = style(verified(name, kind(bench, weights), history, expected), history[-1])
        except Exception as error:
            if name == TERCET or isinstance(error, Disagreement):
                raise
            contenders[name] = error if isinstance(error, Missing) else Missing(f"it failed with {error!r}"[:200])
    if style is _steady:
        contenders[LOOP] = adams.memory_loop(bench, weights, history[-1])
    traffic = _TRAFFIC * count(shapes)
    if COPY in targets:
        contenders[COPY] = adams.device_copy(bench, traffic)

    rows = bench.compare(contenders, targets)
    for row in rows:
        if row.value and count(shapes) >= count(_2_24):
            row.note = f"{traffic / row.value / 1e9:,.1f} GB/s"
        if row.subject == COPY:
            row.note += f"; Tercet reaches {row.ratio:.1%} of it"
    return rows


def _sample(array: Array) -> Array:
    flat = array.reshape(-1)
    return np.concatenate([flat[:: 1 + flat.size // 1000], flat[-16:]], dtype=np.float64)


def reference(weights: Sequence[Array], history: Sequence[Sequence[Array]]) -> Array:
    """A sample of every weight after a step with each set of gradients, by the paper's formulas in float64."""
    p = np.concatenate([_sample(weight) for weight in weights])
    m, v = np.zeros_like(p), np.zeros_like(p)
    for t, gradients in enumerate(history, 1):
        g = np.concatenate([_sample(gradient) for gradient in gradients])
        m = BETA1 * m + (1 - BETA1) * g
        v = BETA2 * v + (1 - BETA2) * g * g
        p = p - LR * (m / (1 - BETA1**t)) / (np.sqrt(v / (1 - BETA2**t)) + EPS)
    return p


def verified(name: str, stepper: Stepper, history: Sequence[Sequence[Array]], expected: Array) -> Stepper:
    """Take the reference's steps, which also gets compiling out of the way, and insist on its result."""
    for gradients in history:
        stepper.load(gradients)
        stepper.step()
        stepper.wait()
    found = np.concatenate([_sample(stepper.weight(position)) for position in range(len(history[0]))])
    error = np.abs(found - expected).max() / LR
    if not error < 1e-3:
        raise Disagreement(f"{name} is off the reference by {error:.2g} of a step after {len(history)} steps")
    return stepper


_FIRST_STEP = """
import time
start = time.perf_counter()
import numpy, tercet
weight = numpy.ones(1000, "float32")
tercet.optim.Adam([weight]).step([weight.copy()])
print(time.perf_counter() - start)
"""


def _start(bench: Bench) -> list[Row]:
    """In a new process, NumPy's import included."""

    def first_step(cache: str) -> float:
        environment = os.environ | {"TERCET_CACHE_DIR": cache, "TERCET_DEVICE": str(bench.device)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        return float(subprocess.check_output([sys.executable, "-c", _FIRST_STEP], env=environment))

    warm, cold = [], []
    with tempfile.TemporaryDirectory() as folder:
        # Leaves the bytecode that an install would have compiled.
        first_step(folder)
        for number in range(min(bench.rounds, 5)):
            cache = os.path.join(folder, str(number))
            cold.append(first_step(cache))
            warm.append(first_step(cache))
    return [
        Row(f"import and first step, {name} cache", statistics.median(times), most=most, quartiles=quartiles(times))
        for name, times, most in (("warm", warm, 0.5), ("cold", cold, 2.0))
    ]


def _flat(bench: Bench) -> list[Row]:
    """Once gradients stop, moments decay into subnormals, on which many processors are slow."""
    weights = values([(2**16,)], seed=0)
    fading, control = adams.TercetAdam(bench, weights), adams.TercetAdam(bench, weights)
    for stepper in (fading, control):
        stepper.load([np.ones_like(weights[0])])
        stepper.step()
    fading.load([np.zeros_like(weights[0])])
    # The control steps in turn with it, and takes out the machine's drift.
    pair = [Contender(stepper.step, stepper.wait) for stepper in (fading, control)]
    times = np.array([[time_calls(contender, 1) for contender in pair] for _ in range(2000)])
    windows = np.median(times.reshape(-1, 100, 2), axis=1)
    ratios = windows[:, 0] / windows[:, 1]
    note = "2,000 zero gradients after g=1: the slowest 100 steps over the first 100"
    return [Row("slowdown as moments fade", float(ratios.max() / ratios[0]), "x", most=1.25, note=note)]


def _memory(bench: Bench) -> list[Row]:
    """Host memory as tracemalloc sees it, plus all that is asked of a device with memory of its own."""
    device = bench.device
    weights, gradients = ([adams.upload(bench, array) for array in values(GPT2, seed)] for seed in (0, 1))
    # Compiles the kernel; and a pool that held memory would hide its reuse.
    tercet.optim.Adam(weights[-1:]).step(gradients[-1:])
    device.release_memory()
    allocate, asked = device.allocate, [0]

    def counted(nbytes: int) -> Any:
        asked[0] += 0 if device.info.memory == "host" else nbytes
        return allocate(nbytes)

    tracemalloc.start()
    try:
        with mock.patch.object(device, "allocate", counted):
            optimizer = tercet.optim.Adam(weights)
            for _ in range(2):
                optimizer.step(gradients)
            device.release_memory()
            held = tracemalloc.get_traced_memory()[0] + asked[0]
            tracemalloc.reset_peak()
            optimizer.step(gradients)
            device.synchronize()
            peak = tracemalloc.get_traced_memory()[1] + asked[0]
    finally:
        tracemalloc.stop()
    return [
        Row("held, a parameter", held / count(GPT2), "B", most=8.1, note="GPT-2: 8, with plans and allocator rounding"),
        Row("extra at a steady step's peak", peak - held, "B", most=1e6),
    ]
