"""The optimizers: a few steps over several tensors, with a changing rate, a missing gradient and a resume; and rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..kernels.dtypes import Array, dtype_named
from ..matrix.rows import RowGradient
from ..optim import Optimizer
from .adam import BOUND
from .case import Case
from .floats import computed_in, rounded, ulp, widened
from .formulas import Reference
from .reductions import SUM
from .samples import LONG, ordinary
from .setups import QUICK, RULES, Setup, pairwise
from .trial import Bound, Trial

_SHAPES = {"long": (LONG,), "scalar": (), "empty": (0, 3), "table": (13, 67)}
_RATES = (0.02, 0.01, 0.015, 0.005, 0.02)
# The norm of the gradients is about 125.
_MAX_NORM = 100.0
_GRAD_SCALE = 384.0
_STATE = Bound(8, 16)
#: The relative spacing of each narrow kind of state.
_SPACING = {"float32": 2.0**-23, "bfloat16": 2.0**-7, "int8": 2.0**-3}
#: For narrow state: in units of that spacing, times the furthest that a weight has moved.
_NARROW_BOUND = 2


def _has_narrow_state(setup: Setup) -> bool:
    return setup.state is not None and setup.state != computed_in(setup.weights) and setup.rule != "SGD"


class _Run:
    def __init__(self, trial: Trial, setup: Setup) -> None:
        self.trial, self.setup, self.rule = trial, setup, RULES[setup.rule]
        self.dtype, _, self.rounding = setup.weights.partition("-")
        self.real = computed_in(self.dtype)
        self.spacing = _SPACING[str(setup.state)] if _has_narrow_state(setup) else 0.0
        self.options: dict[str, Any] = {
            **self.rule.options,
            "weight_decay": 0.05 * setup.decay,
            "l1_penalty": 0.02 * setup.l1,
            "maximize": setup.maximize,
            "rounding": self.rounding or "master",
            "state_dtype": setup.state,
            "max_grad_norm": _MAX_NORM if setup.clip else None,
            "skip_nonfinite": setup.skip,
        }
        starts = {name: ordinary(trial, self.dtype, shape) for name, shape in _SHAPES.items()}
        self.params = {name: trial.put(x, n, writable=True) for n, (name, x) in enumerate(starts.items())}
        if setup.strided:
            self.params["table"] = trial.put(starts["table"].T, writable=True).T
        self.references = {name: Reference(self.rule.formula, start) for name, start in starts.items()}
        self.travel = 0.0

    def optimizer(self) -> Optimizer:
        return self.rule.optimizer(self.params, seed=5, **self.options)

    def gradient(self, name: str) -> Array:
        g = ordinary(self.trial, "float64", _SHAPES[name])
        if self.setup.rule == "Lion":
            # Where the two terms nearly cancel, rounding would decide the sign of a whole step.
            beta, m = self.options["betas"][0], self.references[name].state["exp_avg"].reshape(g.shape)
            is_close = np.abs(beta * np.abs(m) - (1 - beta) * np.abs(g)) < 0.35
            g = np.where(is_close, np.copysign(g, -m if self.setup.maximize else m), g)
        return np.asarray(rounded(g * (_GRAD_SCALE if self.setup.scale else 1), self.setup.gradients))

    def spoilt_step(self, optimizer: Optimizer, poison: float) -> None:
        gradients = {name: self.gradient(name) for name in _SHAPES}
        gradients["table"][-1, -1] = poison
        before = {name: p.numpy() for name, p in self.params.items()}
        result = optimizer.step({name: self.trial.put(g) for name, g in gradients.items()})
        self.trial.require(result.skipped, f"a step with {poison} in its last gradient was not skipped")
        for name, p in self.params.items():
            self.trial.equal(f"{name} after a skipped step", p, before[name])

    def step(self, optimizer: Optimizer, lr: float, label: str, absent: str | None) -> None:
        trial, setup, scale = self.trial, self.setup, _GRAD_SCALE if self.setup.scale else 1.0
        gradients = {name: self.gradient(name) for name in _SHAPES if name != absent}
        optimizer.lr = lr
        placed = {name: trial.put(g, 1) for name, g in gradients.items()}
        result = optimizer.step({name: placed.get(name) for name in _SHAPES}, grad_scale=scale)
        trial.require(not result.skipped, f"{label} was skipped, though its gradients are finite")
        norm = np.sqrt(sum(np.square(widened(g)).sum() for g in gradients.values())) / scale
        if setup.clip or setup.skip:
            real = "float64" if "float64" in (self.dtype, setup.gradients) else "float32"
            trial.close(f"grad_norm, {label}", np.array(result.grad_norm, real), norm, real, SUM)
        factor = min(1, _MAX_NORM / (norm + 1e-6)) if setup.clip else 1
        before = self.references["long"].p
        for name, g in gradients.items():
            self.references[name].step(widened(g) / scale * factor, self.options | {"lr": lr})
        self.travel += float(np.abs(self.references["long"].p - before).max())
        for name in _SHAPES:
            self.judge_weights(name, f"{name}, {label}")

    def judge_weights(self, name: str, label: str, master: Array | None = None) -> None:
        trial, reference = self.trial, self.references[name]
        got = trial.fetch(label, self.params[name], self.dtype, _SHAPES[name]) if master is None else master
        got, expected = got.reshape(-1), reference.p
        unit = ulp(widened(2), self.real)
        allowed = trial.limit(BOUND) * unit + _NARROW_BOUND * self.spacing * self.travel
        if got.itemsize == 2:
            unit = ulp(np.abs(expected) + allowed, self.dtype)
            allowed = allowed + unit * (1 if self.rounding == "stochastic" else 0.5)
        trial.within(label, got, expected, allowed, np.maximum(unit, self.spacing * self.travel))
        if self.rounding == "stochastic" and name == "long" and self.setup.state != "int8":
            errors = (widened(got) - expected) / unit
            leanings = {"the nearest value": widened(rounded(expected, self.dtype)) - expected, "zero": -expected}
            for target, direction in leanings.items():
                bias = float(np.mean(errors * np.sign(direction)))
                trial.require(abs(bias) < 0.05, f"{label}: stochastic rounding leans {bias:.2f} ulp toward {target}")
        if self.rounding in ("stochastic", "nearest"):
            # Nothing keeps the lost bits, so the next step starts from the rounded weight.
            reference.p = widened(got)

    def judge_state(self, name: str, state: Mapping[str, Any]) -> None:
        trial, reference = self.trial, self.references[name]
        trial.require(state["step"] == reference.steps, f"{name} took {state['step']} steps, not {reference.steps}")
        if self.rounding == "master" and self.dtype == "float16":
            self.judge_weights(name, f"the master of {name}", state["master"])
        elif self.rounding == "master":
            upper = self.params[name].numpy().view(np.int16).astype(np.int32) << 16
            self.judge_weights(name, f"{name} with its residual", (upper + state["residual"]).view(np.float32))
        for key, expected in reference.state.items():
            label, stored = f"{key} of {name}", self.setup.state or self.real
            got = trial.fetch(label, state[key], stored, _SHAPES[name]).reshape(-1)
            size = np.abs(self.references["long"].state[key]).max()
            if stored == "int8":
                # The codes show in the weights of the next step; here only their bits are compared.
                trial.record(label, got)
                trial.record(f"the scales of {label}", state[f"{key}.scales"])
            elif self.spacing:
                unit = self.spacing * size
                trial.within(label, got, expected, len(_RATES) * unit, unit)
            else:
                trial.close(label, got, expected, stored, _STATE, scale=size)


def _steps(trial: Trial, setup: Setup) -> None:
    run = _Run(trial, setup)
    optimizer = run.optimizer()
    for step, lr in enumerate(_RATES, 1):
        if setup.skip and step in (1, 4):
            run.spoilt_step(optimizer, np.inf if step == 1 else np.nan)
        run.step(optimizer, lr, f"step {step}", absent="table" if step == 2 else None)
        if step == 3:
            saved, optimizer = optimizer.state_dict(), run.optimizer()
            optimizer.load_state_dict(saved)
    for name, state in optimizer.state_dict()["state"].items():
        run.judge_state(name, state)


def _extreme_norms(trial: Trial, dtype: str, size: float) -> None:
    """The squares of these gradients overflow their dtype."""
    gradient = np.array([3 * size, 4 * size], dtype_named(dtype))
    p = trial.put(np.zeros(2, computed_in(dtype)), writable=True)
    result = RULES["SGD"].optimizer([p], 1.0, max_grad_norm=1.0).step([trial.put(gradient)])
    trial.close("grad_norm", np.array(result.grad_norm, p.dtype), 5 * size, p.dtype.name, SUM)
    expected = -widened(gradient) / (5 * widened(size) + 1e-6)
    trial.close("the clipped step", p, expected, p.dtype.name, SUM)


def _rows(trial: Trial, dtype: str, *, is_clipped: bool, is_strided: bool) -> None:
    """Adam on rows that repeat, some counted from the end. The last step has more than a GPU adds without sorting."""
    rule, start, real = RULES["Adam"], ordinary(trial, dtype, (401, 19)), computed_in(dtype)
    table = trial.put(start.T, writable=True).T if is_strided else trial.put(start, 1, writable=True)
    options = {**rule.options, "lr": 0.02, "weight_decay": 0.05}
    optimizer = rule.optimizer([table], max_grad_norm=1.0 if is_clipped else None, **options)
    references, is_named = [Reference(rule.formula, row) for row in start], np.zeros(len(start), bool)
    for step, count in enumerate((29, 0, 301)):
        rows, values = trial.rng.integers(-len(start), len(start), count), ordinary(trial, dtype, (count, 19))
        result = optimizer.step([RowGradient(trial.put(rows), trial.put(values, 1))])
        sums = np.zeros(start.shape, real)
        np.add.at(sums, rows, values.astype(real))
        norm = np.sqrt(np.square(widened(sums)).sum())
        if is_clipped:
            trial.close(f"grad_norm of {count} rows", np.array(result.grad_norm, real), norm, real, SUM)
        for row in np.unique(rows % len(start)):
            references[row].steps, is_named[row] = step, True
            references[row].step(widened(sums[row]) / (max(norm + 1e-6, 1) if is_clipped else 1), options)
    trial.close("the table", table, np.stack([row.p for row in references]), dtype, BOUND, scale=2)
    trial.equal("the rows that no step named", table.numpy()[~is_named], start[~is_named])


def cases() -> Iterator[Case]:
    for setup in dict.fromkeys([*QUICK, *pairwise()]):
        feature = "narrow-state" if _has_narrow_state(setup) else "optimizers"
        float64 = "float64" in (setup.weights, setup.gradients)
        yield Case(feature, str(setup), partial(_steps, setup=setup), quick=setup in QUICK, float64=float64)
    for dtype, size in (("float64", 2.0**600), ("float32", 2.0**64), ("float16", 128.0), ("bfloat16", 2.0**64)):
        check = partial(_extreme_norms, dtype=dtype, size=size)
        yield Case("optimizers", f"{dtype}-huge-norm", check, quick=False, float64=dtype == "float64")
    yield Case("optimizers", "float32-rows", partial(_rows, dtype="float32", is_clipped=False, is_strided=False))
    for dtype, is_strided in (("float64", False), ("float32", True), ("float16", False), ("bfloat16", True)):
        check = partial(_rows, dtype=dtype, is_clipped=True, is_strided=is_strided)
        yield Case("optimizers", f"{dtype}-clipped-rows", check, quick=False, float64=dtype == "float64")
