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
    """One parameter, flattened, and its state, which goes by PyTorch's names."""

    def __init__(self, formula: Callable[[Reference, Array, Options], Array], start: Array) -> None:
        self._formula = formula
        self.p = widened(start).reshape(-1)
        self.state: dict[str, Array] = defaultdict(lambda: np.zeros_like(self.p))
        self.steps = 0

    def step(self, gradient: Array, options: Options) -> None:
        g, lr, decay = widened(gradient).reshape(-1), WIDE(options["lr"]), options.get("weight_decay", 0)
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


def sgd(it: Reference, g: Array, options: Options) -> Array:
    momentum = options.get("momentum", 0)
    if not momentum:
        return g
    damped = momentum * it.state["momentum_buffer"] + (1 - WIDE(options.get("dampening", 0))) * g
    it.state["momentum_buffer"] = buffer = g if it.steps == 1 else damped
    return np.asarray(g + momentum * buffer if options.get("nesterov") else buffer)


def rmsprop(it: Reference, g: Array, options: Options) -> Array:
    variance = it.average("square_avg", g * g, options["alpha"])
    if options.get("centered"):
        variance = variance - it.average("grad_avg", g, options["alpha"]) ** 2
    direction = g / (np.sqrt(variance) + options["eps"])
    if options.get("momentum"):
        direction = it.state["momentum_buffer"] = options["momentum"] * it.state["momentum_buffer"] + direction
    return np.asarray(direction)


def adagrad(it: Reference, g: Array, options: Options) -> Array:
    it.state["sum"] = (options["initial_accumulator_value"] if it.steps == 1 else it.state["sum"]) + g * g
    return np.asarray(
        g / (np.sqrt(it.state["sum"]) + options["eps"]) / (1 + (it.steps - 1) * WIDE(options["lr_decay"]))
    )


def lion(it: Reference, g: Array, options: Options) -> Array:
    beta1, beta2 = options["betas"]
    direction = np.sign(beta1 * it.state["exp_avg"] + (1 - beta1) * g)
    it.average("exp_avg", g, beta2)
    return np.asarray(direction)
