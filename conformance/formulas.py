"""The optimizers as their papers and PyTorch's manual state them, in wide arithmetic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..kernels.dtypes import Array
from .floats import WIDE, widened

Options = Mapping[str, Any]


class Reference:
    """One parameter and its state, which goes by PyTorch's names."""

    def __init__(self, formula: Callable[[Reference, Array, Options], Array], start: Array) -> None:
        self._formula = formula
        self.p = widened(start)
        self.state: dict[str, Array] = defaultdict(lambda: np.zeros_like(self.p))
        self.steps = 0
        #: How near the formula has come to a jump, where any rounding may change the outcome.
        self.margin = np.full(start.shape, np.inf)

    def step(self, gradient: Array, options: Options) -> None:
        g, lr, decay = widened(gradient), WIDE(options["lr"]), options.get("weight_decay", 0)
        g = (-g if options.get("maximize") else g) + options.get("l1_penalty", 0) * np.sign(self.p)
        if options.get("decoupled_weight_decay"):
            self.p = self.p * (1 - lr * decay)
        else:
            g = g + decay * self.p
        self.steps += 1
        self.p = self.p - lr * self._formula(self, g, options)

    def average(self, name: str, value: Array, decay: float) -> Array:
        self.state[name] = decay * self.state[name] + (1 - WIDE(decay)) * value
        return self.state[name]


def adam(it: Reference, g: Array, options: Options) -> Array:
    beta1, beta2 = map(WIDE, options["betas"])
    m, v = it.average("exp_avg", g, options["betas"][0]), it.average("exp_avg_sq", g * g, options["betas"][1])
    if options.get("amsgrad"):
        v = it.state["max_exp_avg_sq"] = np.maximum(it.state["max_exp_avg_sq"], v)
    return np.asarray(m / (1 - beta1**it.steps) / (np.sqrt(v / (1 - beta2**it.steps)) + options["eps"]))
