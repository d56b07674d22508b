"""The bare Adam kernel."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..kernels.dtypes import dtype_named
from . import formulas
from .case import Case
from .floats import computed_in, widened
from .samples import FLOATS, LENGTHS, ordinary
from .trial import Bound, Trial

#: After up to five steps, at the size of the largest weight, gradient or squared gradient.
BOUND = Bound(4, 8)

_OPTIONS: tuple[dict[str, Any], ...] = (
    {"lr": 0.05, "betas": (0.9, 0.999), "eps": 1e-8},
    {"lr": 0.02, "betas": (0.4, 0.7), "eps": 0.1, "weight_decay": 0.1, "maximize": True},
    {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.5, "decoupled_weight_decay": True},
)


def _steps(trial: Trial, dtype: str, *, has_master: bool) -> None:
    kernel, real = trial.device.adam_kernel(dtype), computed_in(dtype)
    trial.require(kernel.source.strip(), "the kernel shows no source")
    for number, length in enumerate(LENGTHS):
        options, start = _OPTIONS[number % len(_OPTIONS)], ordinary(trial, dtype, length)
        p, reference = trial.put(start, number % 4, writable=True), formulas.Reference(formulas.adam, start)
        m, v, master = (trial.put(np.zeros(length, real), offset, writable=True) for offset in (0, number % 2, 0))
        for step in range(1, 6):
            g = ordinary(trial, dtype, length)
            kernel(p, trial.put(g), m, v, step=step, master=master if has_master else None, **options)
            reference.step(g, options)
            trial.close(f"p of {length} values, step {step}", p, reference.p, dtype, BOUND, scale=2)
            if dtype != real and not has_master:
                reference.p = widened(p.numpy())
        gain1, gain2 = (1 - beta**5 for beta in options["betas"])
        trial.close(f"m of {length} values", m, reference.state["exp_avg"], real, BOUND, scale=2 * gain1)
        trial.close(f"v of {length} values", v, reference.state["exp_avg_sq"], real, BOUND, scale=4 * gain2)
        if has_master:
            trial.close(f"master of {length} values", master, reference.p, real, BOUND, scale=2)

    # The first step from zero is the update alone, with no weight to hide its error.
    g = np.array([1, -3, 2.0**-10, 0], dtype_named(dtype))
    p, reference = trial.put(np.zeros_like(g), writable=True), formulas.Reference(formulas.adam, np.zeros_like(g))
    m, v, master = (trial.put(np.zeros(g.size, real), writable=True) for _ in range(3))
    kernel(p, trial.put(g), m, v, step=1, master=master if has_master else None, **_OPTIONS[0])
    reference.step(g, _OPTIONS[0])
    trial.close("the first step from zero", p, reference.p, dtype, BOUND, scale=0)


def cases() -> Iterator[Case]:
    for dtype in FLOATS:
        is_half = dtype != computed_in(dtype)
        check = partial(_steps, dtype=dtype, has_master=False)
        yield Case("adam_kernel", dtype, check, quick=not is_half, float64=dtype == "float64")
        if is_half:
            check = partial(_steps, dtype=dtype, has_master=True)
            yield Case("adam_kernel", f"{dtype}-master", check, quick=dtype == "float16")
