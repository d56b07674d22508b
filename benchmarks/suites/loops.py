"""A value and its gradient through `scan` under `jit`, beside JAX's; and how time grows with length and with size."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tercet
from tercet.transforms import trees

from .. import trainers
from ..harness import TERCET, Bench, Contender, Disagreement, Missing, Row, Workload, time_calls
from ..loops import MODELS, Model

JAX = "JAX, at its best"
_TARGETS = {"lotka-volterra": 15, "four-bodies": 6, "garch": 4, "gru": 2}
_UNROLLS = 1, 2, 4, 8, 16
_MOST_GROWTH = 12


def workloads(bench: Bench) -> dict[str, Workload]:
    if not bench.device.info.float64:
        return {}
    return {name: partial(_beside_jax, bench, name) for name in MODELS} | {"growth": partial(_growth, bench)}


def _ours(bench: Bench, model: Model, form: str, length: int) -> Contender:
    function = tercet.jit(tercet.value_and_grad(model.forms[form](np, tercet.scan)))
    arguments = trees.mapped(partial(tercet.Matrix, device=bench.device), model.arguments(length))
    return Contender(partial(function, *arguments), bench.device.synchronize)


def _theirs(bench: Bench, model: Model) -> tuple[Contender, str]:
    """The fastest of its forms and of several amounts of unrolling."""
    jax, device = trainers.jax_on(bench)
    jax.config.update("jax_enable_x64", True)
    arguments, found = jax.device_put(model.arguments(model.length), device), {}
    for form, make in model.forms.items():
        before = math.inf
        for unroll in _UNROLLS if bench.rounds > 1 else [1]:
            function = jax.jit(jax.value_and_grad(make(jax.numpy, partial(jax.lax.scan, unroll=unroll))))
            contender = Contender(partial(lambda f: jax.block_until_ready(f(*arguments)), function))
            seconds = min(time_calls(contender, 2) for _ in range(6))
            found[seconds] = contender, f"{form}, unroll={unroll}"
            # Past its best, unrolling can make XLA's loop thousands of times slower.
            if seconds > 1.1 * before:
                break
            before = seconds
    return found[min(found)]


def _beside_jax(bench: Bench, name: str) -> list[Row]:
    model = MODELS[name]
    first = next(iter(model.forms))
    contenders: dict[str, Contender | Missing] = {
        TERCET if form == first else f"Tercet, {form}": _ours(bench, model, form, model.length) for form in model.forms
    }
    try:
        theirs, note = _theirs(bench, model)
    except Missing as error:
        return bench.compare(contenders | {JAX: error})
    expected = theirs.run()
    for subject, ours in contenders.items():
        assert isinstance(ours, Contender)
        value, gradient = ours.run()  # type: ignore[misc]
        gradient = dict(sorted(gradient.items())) if isinstance(gradient, dict) else gradient
        for mine, other in zip(trees.leaves([value, gradient]), trees.leaves(expected), strict=True):
            if np.abs(mine.numpy() - other).max() > (1e-4 if mine.itemsize == 4 else 1e-8) * np.abs(other).max():
                raise Disagreement(f"{subject} differs from JAX on {name}")
    rows = bench.compare(contenders | {JAX: theirs}, {JAX: _TARGETS[name]} if bench.backend == "cpu" else {})
    rows[0].note, rows[-1].note = first, note
    return rows


def _chain(count: int, offset: float) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        for step in range(count // 4):
            x = np.tanh(x * 0.5 + (offset + step)) - x[::-1]
        return x.sum()

    return function


def _growth(bench: Bench) -> list[Row]:
    """Each call is a first one, with its tracing and planning. The kernels have been compiled."""
    model, sizes = MODELS["lotka-volterra"], itertools.count()
    x = tercet.Matrix.zeros(64, device=bench.device)

    def loop(length: int) -> Any:
        return _ours(bench, model, "arrays", length).run()

    def chain(count: int) -> Any:
        # A size that has not come before, so that no plan is reused.
        return tercet.jit(tercet.grad(_chain(count + 4 * (next(sizes) % 16), 0.25)))(x[: 48 + next(sizes) // 32 % 16])

    rows = []
    for name, run, size in (("steps", loop, 100_000), ("operations", chain, 1000)):
        size = size if bench.rounds > 1 else size // 50
        times = bench.race({n: Contender(partial(run, n * size), bench.device.synchronize) for n in (1, 10)})  # type: ignore[misc]
        small, large = map(statistics.median, times.values())
        rows += [
            Row(f"{size:,} {name}", small),
            Row(f"ten times the {name}", large / small, "x", most=_MOST_GROWTH),
        ]
    return rows
