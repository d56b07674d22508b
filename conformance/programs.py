"""`jit` against the plain call, and `scan` against the Python loop. Both must give the device's own bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..matrix.functions import maximum
from ..matrix.namespace.joining import stack
from ..transforms.gradients.calls import value_and_grad
from ..transforms.jit.function import jit
from ..transforms.scan.call import scan
from .case import Case
from .floats import ulp, widened
from .samples import FLOATS, ordinary
from .trial import Bound, Trial

#: A loop's gradient adds its terms in another order than the Python loop's. In units at its largest element.
_BOUND = Bound(16, 32)
_QUICK = {"float32-jit", "float32-small-loop", "float32-large-loop"}


def _model(w: Any, x: Any, total: Any) -> Any:
    hidden = maximum(x @ w + w[0], 0)
    # Each sum is rounded, and the write overlaps what it reads.
    hidden = (hidden + x[:, :1]) - hidden * 0.5
    hidden[1:] += hidden[:-1]
    return (hidden.astype("float32") ** 2).sum(1).mean() / 64 + total.sum()


def _jit(trial: Trial, dtype: str) -> None:
    def step(w: Any, x: Any, total: Any) -> Any:
        value, gradient = value_and_grad(_model)(w, x, total)
        total[::2] += gradient[0, :3]
        return value, gradient

    start, compiled = ordinary(trial, dtype, (5,)), jit(step)
    totals = [trial.put(start, writable=True) for _ in range(2)]
    for call in range(3):
        w, x = (trial.put(ordinary(trial, dtype, shape), call) for shape in ((19, 7), (21, 19)))
        results = (*compiled(w, x, totals[0]), totals[0]), (*step(w, x, totals[1]), totals[1])
        for name, got, expected in zip(("value", "gradient", "written argument"), *results):
            trial.equal(f"the {name} of call {call}", got, expected.numpy())


def _python_loop(body: Callable[..., Any], carry: Any, xs: Any) -> Any:
    outputs = []
    for x in xs:
        carry, y = body(carry, x)
        outputs.append(y)
    return carry, stack(outputs)


def _loop(trial: Trial, dtype: str, width: int) -> None:
    def run(loop: Callable[..., Any], rate: Any, xs: Any) -> Any:
        last, ys = loop(lambda c, x: (c := c * rate / 4 + x[::-1] / (1 + c * c), c.sum()), xs[0], xs)
        return (ys[-1] + last[0]).astype("float32"), (last, ys)

    rate, xs = (trial.put(ordinary(trial, dtype, shape) / 2) for shape in ((width,), (5, width)))
    found = [value_and_grad(partial(run, loop), (0, 1), True)(rate, xs) for loop in (scan, _python_loop)]
    ((_, values), gradients), ((_, expected_values), expected_gradients) = found
    for name, got, expected in zip(("the last carry", "the outputs"), values, expected_values):
        trial.equal(name, got, expected.numpy())
    for name, got, expected in zip(("rate", "xs"), gradients, expected_gradients):
        wide, label = widened(expected.numpy()), f"the gradient of {name}"
        unit = ulp(np.abs(wide).max(), str(expected.dtype))
        trial.within(
            label, trial.fetch(label, got, str(expected.dtype), wide.shape), wide, trial.limit(_BOUND) * unit, unit
        )


def cases() -> Iterator[Case]:
    checks: dict[str, Any] = {
        "jit": _jit,
        "small-loop": partial(_loop, width=3),
        "large-loop": partial(_loop, width=701),
    }
    for dtype in FLOATS:
        for title, check in checks.items():
            name = f"{dtype}-{title}"
            yield Case("programs", name, partial(check, dtype=dtype), quick=name in _QUICK, float64=dtype == "float64")
