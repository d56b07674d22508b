"""Models with a loop. Each is written once, for an array library `np` and its `scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

Library = Any
Scan = Callable[..., Any]


class Model(NamedTuple):
    #: Gives the loss, as a function of the parameters and the data. A model may be written in several forms.
    forms: dict[str, Callable[[Library, Scan], Callable[..., Any]]]
    #: Gives those arguments for a length.
    arguments: Callable[[int], tuple[Any, ...]]
    length: int


def _lotka_volterra(np: Library, scan: Scan) -> Callable[..., Any]:
    def loss(rates: Any, seen: Any) -> Any:
        def slope(y: Any) -> Any:
            return np.stack([rates[0] * y[0] - rates[1] * y[0] * y[1], rates[2] * y[0] * y[1] - rates[3] * y[1]])

        def step(y: Any, _: None, h: float = 0.01) -> Any:
            k1 = slope(y)
            k2 = slope(y + h / 2 * k1)
            k3 = slope(y + h / 2 * k2)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))
            return y, y

        return np.mean((scan(step, seen[0], None, length=len(seen))[1] - seen) ** 2)

    return loss


def _lotka_volterra_in_numbers(np: Library, scan: Scan) -> Callable[..., Any]:
    def loss(rates: Any, seen: Any) -> Any:
        a, b, c, d = rates

        def slope(x: Any, y: Any) -> Any:
            return a * x - b * x * y, c * x * y - d * y

        def step(state: Any, _: None, h: float = 0.01) -> Any:
            x, y = state
            k1 = slope(x, y)
            k2 = slope(x + h / 2 * k1[0], y + h / 2 * k1[1])
            k3 = slope(x + h / 2 * k2[0], y + h / 2 * k2[1])
            k4 = slope(x + h * k3[0], y + h * k3[1])
            state = tuple(old + h / 6 * (p + 2 * q + 2 * r + s) for old, p, q, r, s in zip(state, k1, k2, k3, k4))
            return state, state

        path = scan(step, (seen[0, 0], seen[0, 1]), None, length=len(seen))[1]
        return np.mean((np.stack(path, 1) - seen) ** 2)

    return loss


def _four_bodies(np: Library, scan: Scan, *, with_power: bool = False) -> Callable[..., Any]:
    def loss(start: Any, masses: Any, steps: Any) -> Any:
        def step(state: Any, _: Any, h: float = 0.001) -> Any:
            q, v = state
            q = q + h / 2 * v
            d = q[None] - q[:, None]
            r2 = (d * d).sum(-1) + 0.01
            pull = masses * r2**-1.5 if with_power else masses / (r2 * np.sqrt(r2))
            v = v + h * (d * pull[..., None]).sum(1)
            return (q + h / 2 * v, v), None

        return (scan(step, (start[0], start[1]), None, length=len(steps))[0][0] ** 2).sum()

    return loss


def _garch(np: Library, scan: Scan) -> Callable[..., Any]:
    def loss(theta: Any, returns: Any) -> Any:
        def step(variance: Any, r: Any) -> Any:
            return theta[0] + theta[1] * r * r + theta[2] * variance, variance

        variances = scan(step, np.mean(returns * returns), returns)[1]
        return 0.5 * np.sum(np.log(variances) + returns * returns / variances)

    return loss


def _garch_in_one_loop(np: Library, scan: Scan) -> Callable[..., Any]:
    def loss(theta: Any, returns: Any) -> Any:
        def step(variance: Any, r: Any) -> Any:
            return theta[0] + theta[1] * r * r + theta[2] * variance, np.log(variance) + r * r / variance

        return 0.5 * np.sum(scan(step, np.mean(returns * returns), returns)[1])

    return loss


def _gru(np: Library, scan: Scan, *, projects_first: bool = False) -> Callable[..., Any]:
    def loss(w: Any, xs: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            a, b = x if projects_first else x @ w["x"] + w["b"], h @ w["h"]
            reset, update = (1 / (1 + np.exp(-(a[:, n : n + 32] + b[:, n : n + 32]))) for n in (0, 32))
            h = update * h + (1 - update) * np.tanh(a[:, 64:] + reset * b[:, 64:])
            return h, h

        rows = xs @ w["x"] + w["b"] if projects_first else xs
        return np.mean(scan(step, np.zeros_like(xs[0]), rows)[1] ** 2)

    return loss


def _normal(seed: int, *shape: int, dtype: str = "float64") -> Any:
    return numpy.random.default_rng(seed).normal(size=shape).astype(dtype)


def _gru_arguments(length: int) -> tuple[Any, ...]:
    shapes = {"x": (32, 96), "h": (32, 96), "b": (96,)}
    weights = {name: _normal(n, *shape, dtype="float32") / 6 for n, (name, shape) in enumerate(shapes.items())}
    return weights, _normal(9, length, 16, 32, dtype="float32")


MODELS = {
    "lotka-volterra": Model(
        {"arrays": _lotka_volterra, "numbers": _lotka_volterra_in_numbers},
        lambda length: (numpy.array([1.1, 0.4, 0.1, 0.4]), 5 + _normal(0, length, 2) / 2),
        1000,
    ),
    "four-bodies": Model(
        {"square root": _four_bodies, "power": lambda np, scan: _four_bodies(np, scan, with_power=True)},
        lambda length: (_normal(0, 2, 4, 3), 1 + _normal(1, 4) / 9, numpy.zeros(length, "int8")),
        1000,
    ),
    "garch": Model(
        {"terms after": _garch, "terms inside": _garch_in_one_loop},
        lambda length: (numpy.array([0.1, 0.1, 0.8]), _normal(0, length)),
        10_000,
    ),
    "gru": Model(
        {"plain": _gru, "projected": lambda np, scan: _gru(np, scan, projects_first=True)}, _gru_arguments, 100
    ),
}
